"""The functions that mklpack.cython_api exports, called through their pointers as a consumer calls them.

The argument types come from the exported signatures, and the constants from the installed .pxd file. An array
stands for its address, and None for NULL. A call releases the GIL, unless it takes a Python object.
"""

import contextlib
import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import mklpack as mp
from mklpack import cython_api

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TYPES = {
    "void": None,
    "int": ctypes.c_int,
    "unsigned PY_LONG_LONG": ctypes.c_ulonglong,
    "double": ctypes.c_double,
    "Py_ssize_t": ctypes.c_ssize_t,
    "char const *": ctypes.c_char_p,
    "PyObject *": ctypes.py_object,
}

PXD = re.sub("#.*", "", Path(mp.get_include(), "mklpack/cython_api.pxd").read_text())
CONSTANTS = {name: int(value) for name, value in re.findall(r"(\w+) = (\d+)", PXD)}
SIGNATURES = {name: _capsule_name(capsule).decode() for name, capsule in cython_api.__pyx_capi__.items()}
PARAMETERS = {
    name: [re.search(r"\w+$", parameter)[0] for parameter in parameters.split(",")]
    for name, parameters in re.findall(r"(\w+)\(([^)]*)\)", PXD)
}


def address(name):
    return _capsule_pointer(cython_api.__pyx_capi__[name], SIGNATURES[name].encode())


def _bind(name):
    words = [word.strip() for word in re.split("[(,]", SIGNATURES[name].removesuffix(")"))]
    types = [_TYPES.get(word, ctypes.c_void_p) for word in words]
    function = (ctypes.PYFUNCTYPE if ctypes.py_object in types else ctypes.CFUNCTYPE)(*types)(address(name))
    return lambda *values: function(*(v.ctypes.data if isinstance(v, np.ndarray) else v for v in values))


api = SimpleNamespace(**CONSTANTS, **{name: _bind(name) for name in SIGNATURES})


def suffix(dtype):
    return f"_f{8 * np.dtype(dtype).itemsize}"


def call(name, dtype, *values):
    """Calls the function for that dtype, which must succeed."""
    status = getattr(api, name + suffix(dtype))(*values)
    assert status == api.STATUS_OK, api.status_message(status)


def ld(matrix):
    return matrix.strides[-2] // matrix.itemsize


def padded(values, dtype):
    """A copy whose rows have NaN between them, in its `base`."""
    values = np.asarray(values)
    view = np.full((*values.shape[:-1], values.shape[-1] + 3), np.nan, dtype)[..., :-3]
    view[...] = values
    return view


@contextlib.contextmanager
def weight(b, transpose=False, backend=api.BACKEND_DEFAULT):
    k, m = b.shape[::-1] if transpose else b.shape
    handle = getattr(api, "weight_pack" + suffix(b.dtype))(b, k, m, ld(b), transpose, backend)
    assert handle
    yield handle
    api.weight_free(handle)


@contextlib.contextmanager
def stream(layer, batch):
    handle = api.stream_new(layer, batch)
    del layer
    yield handle
    api.stream_free(handle)
