"""Tells meson where pip put MKL: its include folder, then the library named.

It prints nothing if either is missing.
pkg-config cannot see into an isolated build environment, and the wheel has no unversioned library link.
"""

import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path


def locate(package: str, name: str) -> Path:
    return next(Path(file.locate()).resolve() for file in metadata.files(package) or () if file.name == name)


with suppress(metadata.PackageNotFoundError, StopIteration):
    print(locate("mkl-include", "mkl.h").parent, locate("mkl", sys.argv[1]), sep="\n")
