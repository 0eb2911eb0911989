"""The ways that a caller lays out a batch of sequences, checked and put in the engine's terms."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base.arrays import Array, as_array, as_integers, as_real, check_shape, contiguous, copy_of
from .._bindings.numpy.engine import ArrayLayout, empty
from .options import CallOptions
from .sizes import StackSizes


class Batch:
    """`shape` is that of x without its features, `count` is N, and `batched` is whether states have N."""

    __slots__ = "_dtype", "_offsets", "_step_axis", "batched", "count", "layout", "shape"
    count: int
    _offsets: Array | None

    def __init__(self, x: Array, sizes: StackSizes, batch_first: bool, lengths: Any, offsets: Any) -> None:
        ndim, features, self._dtype = x.ndim, sizes.inputs, sizes.dtype
        self.shape: tuple[int, ...] = x.shape[:-1]
        self.batched = ndim == 3 or offsets is not None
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
        step_axis, sequence_axis = (0, -1) if ndim == 2 else (1, 0) if batch_first else (0, 1)
        steps, self.count = self.shape[step_axis], 1 if ndim == 2 else self.shape[sequence_axis]
        if lengths is not None:
            lengths = as_integers("lengths", lengths)  # the layout checks their range
            if len(lengths) != self.count:
                raise ValueError(
                    f"lengths must have one entry for each of {self.count} sequences, got {len(lengths)}"
                )
        self._step_axis, self._offsets = step_axis, None
        self.layout = ArrayLayout(self.count, steps, step_axis, sequence_axis, lengths)

    def _end_to_end(self, offsets: Array, rows: int) -> None:
        lengths = np.diff(offsets)
        if not len(offsets) or offsets[0] != 0 or offsets[-1] != rows or (lengths < 0).any():
            raise ValueError(
                f"offsets must rise, never falling, from 0 to the {rows} rows of x, got {offsets}"
            )
        self.count, self._offsets = len(lengths), offsets
        self.layout = ArrayLayout(self.count, int(lengths.max(initial=0)), 0, 0, lengths, offsets)

    def new(self, features: int) -> Array:
        """A result, laid out as x, for the engine to fill."""
        return empty((*self.shape, features), self._dtype)

    def like_x(self, name: str, value: Any, features: int) -> Array:
        """An argument that is laid out as x, as the engine reads it."""
        return contiguous(check_shape(name, as_real(name, value), (*self.shape, features)), self._dtype)

    def flipped(self, series: Array) -> Array:
        """A copy with the last step first. Padding is turned round with the rest."""
        if self._offsets is None:
            return copy_of(np.flip(series, self._step_axis), self._dtype)
        first_plus_last = np.repeat(self._offsets[:-1] + self._offsets[1:] - 1, np.diff(self._offsets))
        return np.asarray(series.take(first_plus_last - np.arange(len(series)), axis=0))

    def resets(self, value: Any, options: CallOptions) -> Array | None:
        """A checked copy of that argument."""
        if value is None:
            return None
        if options.bidirectional or options.reverse:
            raise ValueError("resets cannot be combined with bidirectional or reverse")
        if options.initial_states:
            raise ValueError(
                "resets cannot be combined with initial_states, since they restart a sequence from zeros; "
                "split the sequence there, or use a stream's reset()"
            )
        given = check_shape("resets", as_array("resets", value), self.shape)
        if given.dtype.kind not in "biuf":
            raise TypeError(f"resets must hold booleans, got dtype {given.dtype}")
        resets: Array = given.astype(bool)
        if given.dtype.kind != "b" and (resets != given).any():
            raise ValueError(f"resets must hold booleans, or only 0 and 1, got {given[resets != given][0]}")
        return resets
