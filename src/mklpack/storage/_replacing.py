"""Replaces a file atomically, with no more rights than writing into it would take."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .._base import system


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a file beside `path`, which takes its place only once it is whole and on the disk."""
    path = path.resolve()  # through a symbolic link, as open() would write
    if exists := path.exists():
        _check_writable(path)
    elif not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: its folder does not exist")
    temporary = system.unlimited_path(path.with_name(f".mklpack-{secrets.token_hex(8)}.tmp"))
    try:
        with temporary.open("xb") as file:
            if exists:
                system.copy_permissions(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        system.replace_file(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _check_writable(path: Path) -> None:
    """A rename asks only whether the folder may be written."""
    if not path.is_file():
        raise (IsADirectoryError if path.is_dir() else OSError)(f"{path} is not a regular file")
    if not path.stat().st_mode & 0o222:  # which would not stop root
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    os.close(os.open(path, os.O_WRONLY))
