"""The ways that a caller lays out a batch of sequences, reduced to rows and a schedule."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base.arrays import Array, DType, as_integers, contiguous, copy_of
from .._core.memory import empty
from .._core.schedule import Schedule


class Batch:
    """`shape` is that of x without its features, `count` is N, and `batched` is whether states have N."""

    __slots__ = "_first", "_lengths", "_live", "_stride", "batched", "count", "schedule", "shape"
    count: int

    def __init__(self, x: Array, features: int, batch_first: bool, lengths: Any, offsets: Any) -> None:
        ndim = x.ndim
        self.shape: tuple[int, ...] = x.shape[:-1]
        self.batched = ndim == 3 or offsets is not None
        self._lengths: Array | None = None  # only if there is padding
        self._live: Array | None = None  # only once compacted
        if offsets is not None:
            if lengths is not None:
                raise ValueError("give lengths or offsets, not both")
            if ndim != 2 or x.shape[1] != features:
                raise ValueError(f"x must have shape (rows, {features}) with offsets, got {x.shape}")
            self._end_to_end(as_integers("offsets", offsets, 0, len(x)), len(x))
            return
        if ndim not in (2, 3) or x.shape[-1] != features:
            axes = "N, T" if batch_first else "T, N"
            raise ValueError(f"x must have shape ({axes}, {features}) or (T, {features}), got {x.shape}")
        steps, self.count = (len(x), 1) if ndim == 2 else self.shape[::-1] if batch_first else self.shape
        if lengths is not None:
            lengths = as_integers("lengths", lengths, 0, steps)
            if len(lengths) != self.count:
                raise ValueError(
                    f"lengths must have one entry for each of {self.count} sequences, got {len(lengths)}"
                )
        if lengths is None or (lengths == steps).all():
            self.schedule = Schedule.regular(steps, self.count, batch_first)
            return
        self._lengths, self._stride = lengths, 1 if batch_first else self.count
        self._first = np.arange(self.count) * (steps if batch_first else 1)
        self.schedule = Schedule.ragged(self._first, lengths, self._stride)

    def _end_to_end(self, offsets: Array, rows: int) -> None:
        lengths = np.diff(offsets)
        if not len(offsets) or offsets[0] != 0 or offsets[-1] != rows or (lengths < 0).any():
            raise ValueError(
                f"offsets must rise, never falling, from 0 to the {rows} rows of x, got {offsets}"
            )
        self.count = len(lengths)
        self.schedule = Schedule.ragged(offsets[:-1], lengths, 1)

    def compact(self) -> None:
        """From now on the rows are the sequences end to end, so whole-matrix products meet no padding."""
        if self._lengths is None:
            return
        offsets = np.concatenate([[0], np.cumsum(self._lengths)])
        origins = np.repeat(self._first - offsets[:-1] * self._stride, self._lengths)
        self._live = origins + np.arange(offsets[-1]) * self._stride
        self._end_to_end(offsets, offsets[-1])

    def rows(self, array: Array, dtype: DType, *, copy: bool = False) -> Array:
        """An array in the caller's layout, as contiguous (rows, features)."""
        convert = copy_of if copy and self._live is None else contiguous
        rows = convert(array, dtype).reshape(-1, array.shape[-1])
        if self._live is None:
            return rows
        live = empty((len(self._live), rows.shape[1]), dtype)
        np.take(rows, self._live, axis=0, out=live, mode="clip")  # the default mode works through a buffer
        return live

    def new(self, features: int, dtype: DType) -> tuple[Array, Array]:
        """A result in the caller's layout with its padding zero, and the rows to compute; then see `fill`."""
        result = empty((*self.shape, features), dtype)
        if self._lengths is not None:
            result.fill(0)
        if self._live is None:
            return result, result.reshape(-1, features)
        return result, empty((len(self._live), features), dtype)

    def fill(self, result: Array, rows: Array) -> Array:
        """Completes a result of `new` once its rows are computed."""
        if self._live is not None:
            result.reshape(-1, rows.shape[1])[self._live] = rows
        return result
