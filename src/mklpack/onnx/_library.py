"""The shared library that holds our operators, and the two functions that Python calls in it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base import backends


def library_path() -> str:
    """Return the path of the library that runs the nodes of a converted file.

    Give it to `SessionOptions.register_custom_ops_library`, or to that function in any other language. It
    needs neither Python nor MKL, and this function needs neither `onnx` nor `onnx-ir`.

    Returns
    -------
    str
        The path of a file that you may copy and rename. Keep `libmklpack.so` (on Windows, `libmklpack.dll`)
        from the same folder beside it. The two are built for one system and architecture, and choose their
        instruction set as they load.

    Examples
    --------
    ```python
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(mklpack.onnx.library_path())
    session = onnxruntime.InferenceSession("fast.onnx", options)
    ```
    """
    spec = find_spec("mklpack._engine.onnx_operators")
    assert spec and spec.origin
    return spec.origin


# These two are as in _bindings/onnxruntime/host.h.
class _LentWeights(ctypes.Structure):
    _fields_ = (("values", ctypes.c_void_p), ("count", ctypes.c_int64))


class _Host(ctypes.Structure):
    _fields_ = (
        ("backend", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("trusted", ctypes.c_int64),
        ("lent_count", ctypes.c_int64),
        ("lent", ctypes.POINTER(_LentWeights)),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(library_path())
    library.mklpack_checksum.argtypes = ctypes.c_void_p, ctypes.c_size_t
    library.mklpack_checksum.restype = ctypes.c_int64
    library.mklpack_set_host.argtypes = (ctypes.POINTER(_Host),)
    library.mklpack_set_host.restype = None
    return library


def checksum(data: bytes | NDArray[Any]) -> int:
    """Return the library's checksum of bytes or of a contiguous array, as a signed 64-bit number."""
    array = np.frombuffer(data, np.uint8)
    return int(_library().mklpack_checksum(array.ctypes.data, array.size))


@contextlib.contextmanager
def hosting(backend: str, threads: int, lent: Sequence[NDArray[np.float32]] | None) -> Iterator[None]:
    """Tell the nodes of a session that this thread makes in the block what their graph does not.

    `threads` is the size of its pool, or 0 if that is not known. `lent` has the weights that were taken out
    of the graph; it is None for a graph that holds its own, with their checksums.
    """
    weights = [_LentWeights(array.ctypes.data, array.size) for array in lent or ()]
    table = (_LentWeights * len(weights))(*weights)
    host = _Host(backends.CODES[backend], threads, lent is not None, len(table), table)
    try:
        _library().mklpack_set_host(host)
        yield
    finally:
        _library().mklpack_set_host(None)
