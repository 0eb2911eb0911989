"""Safetensors files on disk: replacing one atomically, and saying what is wrong with one."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._base.arrays import Array
from .._base.extras import require

# The types that safetensors and NumPy share.
DTYPES = {
    "BOOL": "bool",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def write(path: Path, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    """Write beside `path`, flush to the disk, and only then take its place."""
    safetensors = require("safetensors", extra="storage")
    try:
        data = require("safetensors.numpy", extra="storage").save(tensors, metadata)
    except (safetensors.SafetensorError, UnicodeEncodeError) as error:
        raise ValueError(
            f"obj does not fit a safetensors header, which takes 100 MB of JSON and UTF-8 names: {error}"
        ) from error
    path = path.resolve()  # through a symbolic link, as open() would write
    if path.exists() and not path.is_file():
        raise (IsADirectoryError if path.is_dir() else OSError)(f"{path} is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: its folder does not exist")
    temporary = path.with_name(f".mklpack-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """Open a file, which safetensors does only if the sizes in its header add up to its length."""
    safetensors = require("safetensors", extra="storage")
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
