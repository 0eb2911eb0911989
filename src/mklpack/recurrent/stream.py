"""A recurrent layer with its state, fed a step or a chunk at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .._base import checks
from .._base.arrays import Array, as_array, as_integers, as_real, compute_into, contiguous
from .._bindings.numpy.engine import InUse, StreamBase
from . import initial_state
from .batch import Batch
from .sizes import public_state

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
    count, sizes = checks.integer("batch", batch, 0), layer._sizes
    size = count * sizes.layers * (sizes.outputs + sizes.cells) * sizes.dtype.itemsize
    checks.fits_memory(f"batch={count}", 2 * size)  # a chunk of steps makes the next state beside it
    return count


class Stream(StreamBase):
    """A recurrent layer's state between calls, for input that arrives a step or a chunk at a time.

    `layer.stream()` makes one. It holds only the state, and each call uses the layer's current weights, with
    no dropout. A call that is refused leaves the state as it was. Give each thread its own stream: using one
    from two threads at once raises `RuntimeError`. Shapes have the letters of `LSTM`.

    Parameters
    ----------
    layer : RNN, LSTM or GRU
        A layer that runs only forward in time.
    batch : int
        N, the number of sequences, which are also called rows.
    state : array_like or tuple, optional
        `h`, or `(h, c)` for an LSTM, each (L, N, size). The default is the layer's initial state.
    """

    # `step`, `run`, `reset` and `select` are compiled, and come here with all but their plainest arguments.

    _layer: Recurrent

    def __init__(self, layer: Recurrent, batch: int = 1, state: Any = None) -> None:
        self._open(layer, check_streamable(layer, batch))
        if state is not None or layer.initial_states:
            self._checked_reset(None, state)

    def _new_state(self, state: Any, count: int) -> tuple[Array, Array | None]:
        # One sequence's state may come without its N axis, as an unbatched call returns it.
        sizes = self._layer._sizes
        parts = state if sizes.cells and isinstance(state, (tuple, list)) else [state]
        unbatched = count == 1 and any(
            part is not None and as_real("state", part).ndim == 2 for part in parts
        )
        h, c = sizes.new_state("state", state, count, not unbatched)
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

    def _rows(self, rows: Any, *, distinct: bool) -> tuple[Array | None, int]:
        """The indices, or None for all, and how many they are."""
        if rows is None:
            return None, self.batch
        index = self._index(rows, distinct=distinct)
        return index, len(index)

    @property
    def state(self) -> Any:
        """A copy of the state: `h`, or `(h, c)` for an LSTM, each (L, N, size)."""
        with InUse(self):
            h, c = self._layer._sizes.new_state("state", None, self.batch)
            self._read(h, c)
            return public_state(h, c)

    def resize(self, batch: int) -> None:
        """Change the number of sequences, keeping the first ones.

        Parameters
        ----------
        batch : int
            The new N, which may be 0. New sequences start from the layer's initial state.
        """
        with InUse(self):
            index = np.arange(check_streamable(self._layer, batch), dtype=np.intp)
            added = index[self.batch :]
            h, c = self._new_state(None, len(added))
            self._select(np.where(index < self.batch, index, -1))
            self._write(added, h, c)

    def _checked_step(self, x: ArrayLike, out: Array | None, rows: Any) -> Array:
        with InUse(self):
            weights, sizes = self._layer._current().packed, self._layer._sizes
            index, count = self._rows(rows, distinct=True)
            x = as_real("x", x)
            if x.shape != (count, sizes.inputs) and (count != 1 or x.shape != (sizes.inputs,)):
                raise ValueError(f"x must have shape ({count}, {sizes.inputs}), got {x.shape}")
            source, shape = contiguous(x, sizes.dtype), (*x.shape[:-1], sizes.outputs)
            return compute_into(
                out, shape, sizes.dtype, (source,), lambda y: self._step(weights, source, y, index)
            )

    def _checked_run(self, x: ArrayLike, lengths: Any, rows: Any, resets: Any) -> Array:
        with InUse(self):
            weights, sizes = self._layer._current().packed, self._layer._sizes
            index, count = self._rows(rows, distinct=True)
            x = as_real("x", x)
            batch = Batch(x, sizes, self._layer.batch_first, lengths, None)
            if batch.count != count:
                whose = "the stream's" if rows is None else "rows'"
                raise ValueError(f"x must hold {whose} {count} sequences, got shape {x.shape}")
            resets, y = batch.resets(resets, self._layer._options), batch.new(sizes.outputs)
            self._run(weights, batch.layout, contiguous(x, sizes.dtype), y, resets, index)
            return y

    def _checked_reset(self, rows: Any, state: Any) -> None:
        with InUse(self, replaces_all=rows is None):
            index, count = self._rows(rows, distinct=state is not None)
            self._write(index, *self._new_state(state, count))

    def _checked_select(self, rows: Any) -> None:
        with InUse(self):
            self._layer._current()
            self._select(self._index(rows, distinct=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return _revived, (type(self), self._layer, self.batch, self.state), dict(vars(self))


def _revived(cls: type[Stream], layer: Recurrent, batch: int, state: Any) -> Stream:
    """A subclass's constructor may take other arguments."""
    stream = cls.__new__(cls)
    Stream.__init__(stream, layer, batch, state)
    return stream
