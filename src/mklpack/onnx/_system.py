"""What making a session asks of Linux."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def anonymous_file() -> Iterator[tuple[BinaryIO, str]]:
    """Give a file in memory, and a path that opens it. It goes with the process, however that ends."""
    with open(os.memfd_create("mklpack"), "r+b") as file:
        yield file, f"/proc/self/fd/{file.fileno()}"


def libraries_that_export(symbol: str) -> set[str]:
    """Return the paths of those in this process that have such a function."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    found = set()
    for path in {line[line.find("/") :] for line in maps if " r-xp " in line and "/" in line}:
        with contextlib.suppress(OSError):
            if hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), symbol):
                found.add(path)
    return found
