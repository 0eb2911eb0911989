"""The checksum of a file: SHA-256 over its tensors and all that gives them meaning."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping

import numpy as np

from .._base.arrays import Array

KEY = "mklpack.checksum"
PLACEHOLDER = "0" * 64  # as long as a checksum

_PIECE_BYTES = 2**20


def pieces(array: Array) -> Iterator[bytes]:
    """An array's bytes as a file has them. They are copies, which another thread cannot change."""
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
    for start in range(0, data.size, _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES].tobytes()


class Checksum:
    """Takes the bytes of each tensor in order, and the tensors in any order."""

    def __init__(self, metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> None:
        self._metadata = {
            key: text for key, text in metadata.items() if key.startswith("mklpack.") and key != KEY
        }
        self._tensors = tensors
        self._hashes = {name: hashlib.sha256() for name in tensors}

    def add(self, name: str, piece: bytes) -> None:
        self._hashes[name].update(piece)

    def text(self) -> str:
        tensors = {
            name: [array.dtype.name, array.shape, self._hashes[name].hexdigest()]
            for name, array in self._tensors.items()
        }
        summary = json.dumps([self._metadata, tensors], sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(summary.encode()).hexdigest()


def verify(metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> None:
    """Raise `ValueError` unless these are what was saved."""
    if KEY not in metadata:
        raise ValueError("its checksum is missing")
    checksum = Checksum(metadata, tensors)
    for name, array in tensors.items():
        for piece in pieces(array):
            checksum.add(name, piece)
    if checksum.text() != metadata[KEY]:
        raise ValueError("its checksum does not match its contents")
