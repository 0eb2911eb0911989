"""A recurrent layer with its state, fed a step or a chunk at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .._base import checks
from .._base.arrays import Array, as_integers, as_real, compute_into, contiguous
from .._core.stepper import Stepper, StreamBase, Use
from .batch import Batch
from .design import Design, public_state
from .inference import infer

if TYPE_CHECKING:
    from .base import Recurrent


class Stream(StreamBase):
    """Made by `layer.stream()`. Each call runs on the layer's current weights. For one thread at a time."""

    _layer: Recurrent
    _design: Design

    def __init__(self, layer: Recurrent, batch: int = 1, state: Any = None) -> None:
        if self._stepper is not None:
            raise RuntimeError("this Stream is already initialised")
        layer._current()
        if layer.bidirectional or layer.reverse:
            raise ValueError(
                "a stream needs a layer that only runs forward in time, not bidirectional or reverse"
            )
        self._design = design = layer._design
        batch = checks.integer("batch", batch, 0)
        checks.fits_memory(
            f"batch={batch}", batch * design.hidden * (2 * design.layers + 4) * design.dtype.itemsize
        )
        self._layer = layer
        self._bind(*self._new_state(state, batch))

    def _bind(self, h: Array, c: Array | None) -> Stepper:
        self._stepper = Stepper(self._layer._current(), self._design.features, h, c)
        return self._stepper

    def _fresh(self) -> Stepper:
        """The stepper, moved to the layer's current weights."""
        stepper = self._stepper
        return stepper if stepper.weights is self._layer._current() else self._bind(stepper.h, stepper.c)

    def _new_state(self, state: Any, count: int) -> tuple[Array, Array | None]:
        # One sequence's state may come without its N axis, as an unbatched call returns it.
        parts = state if self._design.has_c and isinstance(state, (tuple, list)) else [state]
        unbatched = count == 1 and any(
            part is not None and as_real("state", part).ndim == 2 for part in parts
        )
        return self._design.new_state("state", state, count, not unbatched)

    def _rows(self, rows: Any, *, distinct: bool) -> Array:
        index = as_integers("rows", rows, 0, self.batch - 1)
        if distinct and len(set(index.tolist())) != len(index):
            raise ValueError(f"rows must not repeat, got {index}")
        return index

    @property
    def batch(self) -> int:
        """N, the number of sequences."""
        return int(self._stepper.h.shape[1])

    @property
    def state(self) -> Any:
        """A copy: h, or (h, c) for an LSTM, each (L, N, size)."""
        with Use(self):
            stepper = self._stepper
            return public_state(stepper.h.copy(), None if stepper.c is None else stepper.c.copy())

    def _checked_step(self, x: ArrayLike, out: Array | None, rows: Any) -> Array:
        with Use(self):
            self._fresh()
            design = self._design
            index = None if rows is None else self._rows(rows, distinct=True)
            count = self.batch if index is None else len(index)
            x = as_real("x", x)
            if x.shape != (count, design.features) and (count != 1 or x.shape != (design.features,)):
                raise ValueError(f"x must have shape ({count}, {design.features}), got {x.shape}")
            source = contiguous(x, design.dtype).reshape(count, design.features)

            def compute(y: Array) -> None:
                self._step(source, y.reshape(count, design.outputs), index)

            return compute_into(out, (*x.shape[:-1], design.outputs), design.dtype, (source,), compute)

    def run(self, x: ArrayLike, *, lengths: ArrayLike | None = None) -> Array:
        """Advances by a chunk of steps, laid out as the layer's input; each sequence by its `lengths`."""
        with Use(self):
            stepper, design = self._fresh(), self._design
            x = as_real("x", x)
            batch = Batch(x, design.features, self._layer.batch_first, lengths, None)
            if batch.count != self.batch:
                raise ValueError(f"x must hold the stream's {self.batch} sequences, got shape {x.shape}")
            # On copies, so that an interrupted call leaves the state as it was.
            h, c = stepper.h.copy(), None if stepper.c is None else stepper.c.copy()
            y = infer(design, stepper.weights.packed, batch, x, h, c)
            self._store(slice(None), h, c)
            return y

    def _store(self, rows: Any, h: Array, c: Array | None) -> None:
        self._stepper.h[:, rows] = h
        if self._stepper.c is not None:
            self._stepper.c[:, rows] = c

    def reset(self, rows: ArrayLike | None = None, state: Any = None) -> None:
        """Sets those rows, or all, to zeros or to `state`, which holds only them."""
        with Use(self):
            self._layer._current()
            index = np.arange(self.batch) if rows is None else self._rows(rows, distinct=state is not None)
            self._store(index, *self._new_state(state, len(index)))

    def select(self, rows: ArrayLike) -> None:
        """Keeps these rows, in this order. They may repeat, and their number becomes the batch."""
        with Use(self):
            stepper, index = self._stepper, self._rows(rows, distinct=False)
            self._bind(
                stepper.h.take(index, axis=1), None if stepper.c is None else stepper.c.take(index, axis=1)
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._layer, self.batch, self.state)
