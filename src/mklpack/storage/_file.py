"""Safetensors files on disk: writing and reading one, and saying what is wrong with one."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._base.arrays import Array
from .._base.extras import require
from . import _checksum
from ._replacing import replacing

# The types that safetensors and NumPy share.
DTYPES = {
    "BOOL": "bool",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in DTYPES.items()}
_MOST_HEADER_BYTES = 10**8  # safetensors reads no longer one


def write(path: Path, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    """Write the arrays from where they are, and a checksum. safetensors would copy them, or abort."""
    require("safetensors", extra="storage")  # now, and not when the file is needed again
    # The widest first, so that each is aligned in the file.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    header = _header(tensors, metadata | {_checksum.KEY: _checksum.PLACEHOLDER})
    checksum = _checksum.Checksum(metadata, tensors)
    with replacing(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, array in tensors.items():
            for piece in _checksum.pieces(array):
                checksum.add(name, piece)
                file.write(piece)
        file.seek(8)
        file.write(_header(tensors, metadata | {_checksum.KEY: checksum.text()}))


def _header(tensors: dict[str, Array], metadata: dict[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, array in tensors.items():
        start, end = end, end + array.nbytes
        entries[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [start, end],
        }
    try:
        header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"obj does not fit a safetensors header, which takes UTF-8 names: {error}"
        ) from error
    header += b" " * (-len(header) % 8)
    if len(header) > _MOST_HEADER_BYTES:
        raise ValueError("obj does not fit a safetensors header, which takes 100 MB of JSON")
    return header


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """Open a file, which safetensors does only if the sizes in its header add up to its length."""
    safetensors = require("safetensors", extra="storage")
    if path.is_dir():  # which Windows would call a lack of permission
        raise IsADirectoryError(f"{path} is a folder")
    with path.open("rb"):  # for Python's usual errors about a missing or unreadable file
        pass
    try:
        # Not mapped: a mapped file that someone shortens kills the process that reads it.
        with safetensors.safe_open(path, framework="np", backend="pread") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is {_fault(path)}: {error}") from error


def tensors(file: Any) -> dict[str, Array]:
    """Read every tensor of an open file."""
    names = file.keys()
    for name in names:
        if (dtype := file.get_slice(name).get_dtype()) not in DTYPES:
            raise ValueError(f"its tensor {name!r} has the type {dtype}, which mklpack never writes")
    return {name: file.get_tensor(name) for name in names}


def _fault(path: Path) -> str:
    """Tell apart the reasons for which safetensors refuses a file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        # A file starts with the length of its header, 8 bytes and under 2**32, and then that JSON object.
        start = file.read(9)
        if any(start[4:8]) or start[8:] not in (b"", b"{"):
            return "not an mklpack file, nor any safetensors file"
        length = int.from_bytes(start[:8], "little")
        if size < 8 + length:
            return "truncated"
        file.seek(8)
        try:
            header = json.loads(file.read(length))
            ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
            return "truncated" if size < 8 + length + max(ends) else "damaged"
        except (ValueError, TypeError, LookupError, RecursionError):
            return "damaged"
