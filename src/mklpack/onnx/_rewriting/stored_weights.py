"""Writes weights that a graph does not hold as float32. _bindings/onnxruntime/stored_weights.h reads them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_ENCODINGS = {"lent": 0, "bfloat16": 1, "int8": 2, "int16": 3, "outside": 4}
_MOST_AXES = 4
LEAST_UNIT_WEIGHTS = 8  # with fewer, a unit's scale costs what rounding saves


class Rounding(NamedTuple):
    """How to store a tensor. A unit is the weights that share a scale."""

    precision: str
    unit_axes: int  # the axes that tell the units apart: so many at the start, or if negative at the end


def _stored(encoding: str, shape: Sequence[int], units: int, run: int, *parts: Any) -> NDArray[np.uint8]:
    padded_shape = [*shape, *[0] * (_MOST_AXES - len(shape))]
    header = struct.pack("<8q", _ENCODINGS[encoding], len(shape), *padded_shape, units, run)
    return np.concatenate([np.frombuffer(header, np.uint8), *(part.ravel().view(np.uint8) for part in parts)])


def lent(shape: Sequence[int], index: int) -> NDArray[np.uint8]:
    """Return what stands in a graph for the weights that its host lends under this index."""
    return _stored("lent", shape, index, 0)


def outside(shape: Sequence[int], checksum: int) -> NDArray[np.uint8]:
    """Return what stands in a graph for the weights with this checksum in a graph around it."""
    return _stored("outside", shape, checksum, 0)


def rounded(weights: NDArray[np.float32], rounding: Rounding) -> NDArray[np.uint8] | None:
    """Return the weights in a narrow precision, or None if they are better kept as they are."""
    by_row = rounding.unit_axes > 0
    matrix = weights.reshape(int(np.prod(weights.shape[: rounding.unit_axes])), -1)
    units = matrix if by_row else matrix.T
    peaks = np.abs(units).max(axis=1)
    # The engine has its own answers for values near the ends of float32's range, and beyond.
    if units.shape[1] < LEAST_UNIT_WEIGHTS or not np.all((peaks == 0) | (peaks > 1e-30) & (peaks < 1e30)):
        return None

    if rounding.precision == "bfloat16":
        bits = weights.view(np.uint32)
        nearest_even = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16
        return _stored("bfloat16", weights.shape, 0, 0, nearest_even.astype(np.uint16))
    if rounding.precision == "int8":
        # The engine's own levels, so that it does not round a second time. kernels/gemm/rounding.h has them.
        peaks, top = np.maximum(peaks, np.abs(units[:, 1:] + units[:, :-1]).max(axis=1)), np.float32(126)
    else:
        top = np.float32(32767)
    factors = top / np.where(peaks > 0, peaks, top)
    values = np.rint(matrix * (factors[:, None] if by_row else factors)).astype(rounding.precision)
    run = units.shape[1] if by_row else 1
    return _stored(rounding.precision, weights.shape, len(units), run, peaks / top, values)
