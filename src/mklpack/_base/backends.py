"""Chooses between MKL and the native kernels, and loads MKL when it is first wanted."""

import functools
import os
import threading
from types import ModuleType
from typing import Any

from .._bindings.numpy import engine as core
from . import checks, system
from .arrays import DType
from .threads import get_num_threads

CODES = {"native": core.NATIVE, "mkl": core.MKL}

# From the least to the most demanding. The emulated builds exist only in a test build.
_ISA_LEVELS = ("generic", "avx2", "avx512")
# A level allows the dot products at its width, as in "avx2+vnni", unless it is plain.
_ISA_CAPS = (*_ISA_LEVELS, *(f"{level}-plain" for level in _ISA_LEVELS))

_default = "auto"


# A fork waits while MKL is being loaded, or the child would inherit the locks of Python's imports, held.
_loading = threading.RLock()
system.at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


@functools.cache
def _mkl() -> ModuleType | str:
    """The module that links MKL, or the reason that it cannot be had."""
    with _loading, system.keeping_affinity():
        return _import_mkl()


def _import_mkl() -> ModuleType | str:
    from importlib import import_module, util

    name = "mklpack._bindings.numpy.mkl"
    if util.find_spec(name) is None:
        return "this mklpack was built without MKL"
    if obstacle := system.load_mkl():
        return obstacle
    try:
        module = import_module(name)
    except ImportError as error:
        return f"MKL's libraries could not be loaded ({error}); install the mkl package, without --target"
    core.install_mkl(module.kernels)
    return module


def load_mkl() -> ModuleType:
    """The module that links MKL. Raises RuntimeError with the reason if there is none."""
    module = _mkl()
    if isinstance(module, str):
        raise RuntimeError(f"the mkl backend is not available: {module}")
    return module


def _checked(name: str, backend: Any) -> str:
    """The backend's name, or "auto"."""
    choice = checks.choice(name, backend, ("auto", *CODES))
    if choice == "mkl":
        load_mkl()
    return choice


def set_backend(backend: str) -> None:
    """Set the default backend, for activations and for layers and sessions that are made from now on.

    Parameters
    ----------
    backend : {"auto", "native", "mkl"}
        `"auto"` means `"native"`. The environment variable `MKLPACK_BACKEND` gives the first value.

    Raises
    ------
    RuntimeError
        If `"mkl"` is not available. The message says why.
    """
    global _default
    _default = _checked("backend", backend)
    core.set_default_backend(CODES[get_backend()])


def get_backend() -> str:
    """Return the default backend: `"native"` or `"mkl"`."""
    return "mkl" if _default == "mkl" else "native"


def resolve(backend: str | None) -> str:
    """The backend that a `backend=` argument stands for."""
    if backend is None:
        return get_backend()
    return "mkl" if _checked("backend", backend) == "mkl" else "native"


def surviving(backend: str) -> str | None:
    """For unpickling: the same backend if this process has it, else the default."""
    return None if backend == "mkl" and isinstance(_mkl(), str) else backend


def find(backend: str, dtype: DType, precision: str | None = None) -> core.Backend:
    """The kernels for a resolved backend, on the current instruction set."""
    return core.Backend(CODES[backend], dtype.itemsize, core.PRECISIONS[precision or "float32"])


@system.keeping_affinity()
def info() -> dict[str, Any]:
    """Describe what mklpack runs on here, as the command `mklpack info` does.

    Returns
    -------
    dict
        - `cpu`: the processor's name.
        - `isa`: the instruction set of the native kernels.
        - `backend`, `reason`: the default backend, and why it is that one.
        - `mkl_version`, `mkl_error`: MKL's version, or why it is missing. The other one is None.
        - `threads`: the value of `get_num_threads()`.
    """
    module = _mkl()
    reason = (
        "the default on every processor" if _default == "auto" else "chosen by set_backend or MKLPACK_BACKEND"
    )
    return {
        "cpu": system.processor_name(),
        "isa": core.get_instruction_set().partition("+")[0],
        "backend": get_backend(),
        "reason": reason,
        "mkl_version": None if isinstance(module, str) else module.version(),
        "mkl_error": module if isinstance(module, str) else None,
        "threads": get_num_threads(),
    }


def _read_environment() -> None:
    if cap := os.environ.get("MKLPACK_MAX_ISA"):
        cap = checks.choice("MKLPACK_MAX_ISA", cap, _ISA_CAPS)
        allowed = _ISA_LEVELS[: _ISA_LEVELS.index(cap.removesuffix("-plain")) + 1]
        plain = cap.endswith("-plain")
        core.set_instruction_set(
            next(
                isa for isa in core.instruction_sets() if (isa if plain else isa.partition("+")[0]) in allowed
            )
        )
    if backend := os.environ.get("MKLPACK_BACKEND"):
        set_backend(_checked("MKLPACK_BACKEND", backend))


_read_environment()
