"""What the systems' modules share."""

import os

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"

NO_TBB = "MKL_THREADING_LAYER asks for TBB, which is not installed"


def is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def openmp_binds() -> bool:
    """Whether OpenMP is told to tie threads to processors. It ties the thread that starts it, too."""
    values = (os.environ.get(name, "").strip().lower() for name in _BINDING_VARIABLES)
    return any(value not in ("", "false", "none", "disabled") for value in values)


def asks_for(variable: str, layer: str) -> bool:
    """Whether one of MKL's environment variables names that layer."""
    return layer in os.environ.get(variable, "").upper()


def places_of(package: str, library: str) -> list[str]:
    """Where pip put a package's library, and its bare name: under conda it is on the loader's path."""
    from importlib import metadata

    try:
        files = metadata.files(package) or []
    except metadata.PackageNotFoundError:
        files = []
    return [*(os.path.abspath(str(file.locate())) for file in files if file.name == library), library]


def named(paths: set[str], names: tuple[str, ...]) -> list[str]:
    """The libraries with one of these names. A wheel's copy has a hash after it."""
    starts = tuple(name + end for name in names for end in (".", "-"))
    return sorted(path for path in paths if os.path.basename(path).startswith(starts))
