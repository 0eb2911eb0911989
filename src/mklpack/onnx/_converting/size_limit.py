"""Keeps an int8 file small, at the least cost in accuracy.

Some weights are multiplied in more than int8: those of many convolutions, and all that ONNX Runtime keeps.
They are stored as int16, whose error is lost in that of the int8 nodes. Where the file would then be too
large, the largest of them are stored as int8.
"""

from __future__ import annotations

import math
import os

import onnx_ir as ir

from .._graphs import tensors
from .._graphs.reading import Source, read_original

MOST_SHARE = 0.4  # of the original's size


class SizeLimit:
    """Chooses the precision of each such tensor. A model is made again for as long as `tighten` says."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        self._most_bytes = most_bytes
        self._sizes: list[int] = []  # of the tensors, which come in the same order each time
        self._in_int8: set[int] = set()  # their places in that order

    @classmethod
    def for_int8(cls, source: Source) -> SizeLimit:
        size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
        if original := read_original(source):
            size += tensors.external_bytes(original)
        return cls(MOST_SHARE * size)

    def precision_for(self, weights: int) -> str:
        """Return how to store a tensor of so many weights."""
        place = len(self._sizes)
        self._sizes.append(weights)
        return "int8" if place in self._in_int8 else "int16"

    def tighten(self, model: ir.Model) -> bool:
        """Return whether a model is too large, and would be smaller if it were made again."""
        sizes, self._sizes = self._sizes, []
        in_int16 = sorted((size, place) for place, size in enumerate(sizes) if place not in self._in_int8)
        if not in_int16 or self._most_bytes == math.inf:
            return False
        excess = _file_bytes(model) - self._most_bytes
        if excess <= 0:
            return False
        while in_int16 and excess > 0:
            weights, place = in_int16.pop()
            self._in_int8.add(place)
            excess -= weights  # a byte for each
        return True


def _file_bytes(model: ir.Model) -> float:
    size = tensors.total_bytes(model)
    if size > tensors.MOST_MESSAGE_BYTES:
        return 1.02 * size  # with the graph, and the gaps in the data file
    return len(tensors.message_of(model))
