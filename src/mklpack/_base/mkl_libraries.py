"""Loads the shared libraries that the mkl backend needs, before the module that links them is imported.

pip puts them where the dynamic loader does not look. Once one is loaded, its name is enough. MKL picks its
layers from environment variables, and ends the process if the pick lacks a library or a function.
"""

import contextlib
import ctypes
import os
from importlib import metadata

from . import system

_INTERFACE_GNU = 2  # MKL_INTERFACE_GNU in mkl_service.h
_THREADING_GNU = 3  # MKL_THREADING_GNU


def _load(package: str, library: str, *, for_all: bool = False) -> ctypes.CDLL | None:
    paths = []
    with contextlib.suppress(metadata.PackageNotFoundError):
        paths = [str(file.locate()) for file in metadata.files(package) or () if file.name == library]
    for path in *paths, library:  # it may be on the loader's path instead, as under conda
        if loaded := system.load_library(path, for_all=for_all):
            return loaded
    return None


def _asks_for(variable: str, layer: str) -> bool:
    return layer in os.environ.get(variable, "").upper()


def preload() -> str | None:
    """Returns the reason if MKL is there, but calling it would end the process."""
    runtime = _load("mkl", system.MKL_RUNTIME)
    if runtime is None:
        return None
    _choose_openmp(runtime)
    if _asks_for("MKL_THREADING_LAYER", "TBB") and not _load("tbb", system.TBB):
        return "MKL_THREADING_LAYER asks for TBB, which is not installed"
    if _asks_for("MKL_INTERFACE_LAYER", "GNU"):
        return _complete_gnu_layer(runtime)
    return None


def _choose_openmp(runtime: ctypes.CDLL) -> None:
    """MKL would start Intel's OpenMP, and a second of that family, such as LLVM's, ends the process.

    So MKL gets the one that is there, or else GNU's, which any other may join later. Its sequential layer
    would do for us, but the choice holds for all in the process who use MKL.
    """
    if family := system.loaded_libraries("libomp", "libiomp5"):
        system.load_library(family[0], for_all=True)
    elif not os.environ.get("MKL_THREADING_LAYER") and system.load_library(system.GNU_OPENMP, for_all=True):
        runtime.MKL_Set_Threading_Layer(_THREADING_GNU)  # does nothing if MKL has started


def _complete_gnu_layer(runtime: ctypes.CDLL) -> str | None:
    """GNU's interface layer, which conda selects, has no cblas _64 functions; Intel's supplies them."""
    runtime.MKL_Get_Max_Threads()  # the first call loads the layer, which so stays ahead for everybody else
    if not runtime.MKL_Set_Interface_Layer(0) & _INTERFACE_GNU:  # too late to set anything: this only asks
        return None
    if system.is_global_symbol("cblas_sgemm_64"):  # the global scope would win over Intel's layer
        return "another library has loaded MKL globally with MKL_INTERFACE_LAYER=GNU; set that to LP64"
    if not _load("mkl", system.MKL_INTERFACE, for_all=True):
        return "MKL_INTERFACE_LAYER asks for GNU, and libmkl_intel_lp64 is not installed"
    return None
