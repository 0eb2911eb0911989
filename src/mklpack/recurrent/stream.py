"""A recurrent layer with its state, fed a step or a chunk at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .._base import checks
from .._base.arrays import Array, as_array, as_integers, as_real, compute_into, contiguous
from .._bindings.numpy import engine
from .._bindings.numpy.engine import StreamBase, Use
from . import initial_state
from .batch import Batch
from .design import Design, public_state

if TYPE_CHECKING:
    from .base import Recurrent


def check_streamable(layer: Recurrent, batch: Any) -> int:
    """Returns the batch, checked."""
    layer._current()
    if layer.bidirectional or layer.reverse:
        raise ValueError(
            "a stream needs a layer that only runs forward in time, not bidirectional or reverse"
        )
    if layer.initial_states > 1 or layer.default_lengths is not None:
        raise ValueError(
            "a stream needs a layer that treats all sequences alike, with no default_lengths "
            "and at most one of initial_states"
        )
    count, design = checks.integer("batch", batch, 0), layer._design
    size = count * design.layers * (design.outputs + design.cells) * design.dtype.itemsize
    checks.fits_memory(f"batch={count}", 2 * size)  # a chunk of steps makes the next state beside it
    return count


class Stream(StreamBase):
    """Made by `layer.stream()`. Each call runs on the layer's current weights. For one thread at a time.

    `step`, `run`, `reset` and `select` are compiled, and come here with all but their plainest arguments.
    """

    _layer: Recurrent
    _design: Design

    def __init__(self, layer: Recurrent, batch: int = 1, state: Any = None) -> None:
        if self._h is not None:
            raise RuntimeError("this Stream is already initialised")
        batch = check_streamable(layer, batch)
        self._design, self._layer, self._batch_first = layer._design, layer, layer.batch_first
        h, self._c = self._new_state(state, batch)
        self._h = h  # last: with it, the compiled calls take the stream to be whole

    def _new_state(self, state: Any, count: int) -> tuple[Array, Array | None]:
        # One sequence's state may come without its N axis, as an unbatched call returns it.
        parts = state if self._design.cells and isinstance(state, (tuple, list)) else [state]
        unbatched = count == 1 and any(
            part is not None and as_real("state", part).ndim == 2 for part in parts
        )
        h, c = self._design.new_state("state", state, count, not unbatched)
        initial_state.fill(self._layer._current().arrays, state, h, c)
        return h, c

    def _index(self, rows: Any, *, distinct: bool) -> Array:
        """The indices that `rows` stands for."""
        given = as_array("rows", rows)
        if given.dtype == bool:
            if given.shape != (self.batch,):
                raise ValueError(f"rows, as a mask, must have shape ({self.batch},), got {given.shape}")
            return np.flatnonzero(given)
        index = as_integers("rows", given, 0, self.batch - 1)
        if distinct and len(set(index.tolist())) != len(index):
            raise ValueError(f"rows must not repeat, got {index}")
        return index

    def _index_or_all(self, rows: Any, *, distinct: bool) -> Array:
        return np.arange(self.batch) if rows is None else self._index(rows, distinct=distinct)

    def _store(self, index: Any, h: Array, c: Array | None) -> None:
        self._h[:, index] = h
        if self._c is not None:
            self._c[:, index] = c

    @property
    def batch(self) -> int:
        """N, the number of sequences."""
        return int(self._h.shape[1])

    @property
    def state(self) -> Any:
        """A copy: h, or (h, c) for an LSTM, each (L, N, size)."""
        with Use(self):
            return public_state(self._h.copy(), None if self._c is None else self._c.copy())

    def reset(self, rows: Any = None, state: Any = None) -> None:
        """Sets those rows, or all, to `state`, which holds only them, or to the layer's initial state."""
        if self._layer.initial_states:  # the compiled call writes zeros
            self._checked_reset(rows, state)
        else:
            super().reset(rows, state)

    def resize(self, batch: int) -> None:
        """Keeps the first `batch` rows. New ones start from the layer's initial state."""
        with Use(self):
            batch = check_streamable(self._layer, batch)
            h, c = self._new_state(None, batch)
            kept = min(batch, self.batch)
            h[:, :kept] = self._h[:, :kept]
            if c is not None and self._c is not None:
                c[:, :kept] = self._c[:, :kept]
            self._h, self._c = h, c

    def _checked_step(self, x: ArrayLike, out: Array | None, rows: Any) -> Array:
        with Use(self):
            weights, design = self._layer._current().packed, self._design
            index = None if rows is None else self._index(rows, distinct=True)
            count = self.batch if index is None else len(index)
            x = as_real("x", x)
            if x.shape != (count, design.inputs) and (count != 1 or x.shape != (design.inputs,)):
                raise ValueError(f"x must have shape ({count}, {design.inputs}), got {x.shape}")
            source, shape = contiguous(x, design.dtype), (*x.shape[:-1], design.outputs)
            return compute_into(
                out, shape, design.dtype, (source,), lambda y: self._step(weights, source, y, index)
            )

    def _checked_run(self, x: ArrayLike, lengths: Any, rows: Any, resets: Any) -> Array:
        with Use(self):
            weights, design = self._layer._current().packed, self._design
            index, x = self._index_or_all(rows, distinct=True), as_real("x", x)
            batch = Batch(x, design, self._batch_first, lengths, None)
            if batch.count != len(index):
                whose = "the stream's" if rows is None else "rows'"
                raise ValueError(f"x must hold {whose} {len(index)} sequences, got shape {x.shape}")
            resets, y = batch.resets(resets, self._layer._options), batch.new(design.outputs)
            # On copies, so that an interrupted call leaves the state as it was.
            h, c = self._h.take(index, axis=1), None if self._c is None else self._c.take(index, axis=1)
            engine.forward(weights, batch.layout, contiguous(x, design.dtype), y, h, c, resets)
            self._store(index, h, c)
            return y

    def _checked_reset(self, rows: Any, state: Any) -> None:
        with Use(self):
            self._layer._current()
            index = self._index_or_all(rows, distinct=state is not None)
            self._store(index, *self._new_state(state, len(index)))

    def _checked_select(self, rows: Any) -> None:
        with Use(self):
            self._layer._current()
            self._select(self._index(rows, distinct=False))

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name != "_design"}
        return _revived, (type(self), self._layer, self.batch, self.state), attributes


def _revived(cls: type[Stream], layer: Recurrent, batch: int, state: Any) -> Stream:
    """A subclass's constructor may take other arguments."""
    stream = cls.__new__(cls)
    Stream.__init__(stream, layer, batch, state)
    return stream
