"""Tells meson where pip put MKL: its include folder, then its library. Prints nothing if either is missing.

pkg-config cannot see into an isolated build environment, and the wheel has no unversioned library link.
"""

from contextlib import suppress
from importlib import metadata
from pathlib import Path


def locate(package: str, name: str) -> Path:
    return next(Path(file.locate()).resolve() for file in metadata.files(package) or () if file.name == name)


with suppress(metadata.PackageNotFoundError, StopIteration):
    print(locate("mkl-include", "mkl.h").parent, locate("mkl", "libmkl_rt.so.3"), sep="\n")
