"""Where MKL would end the process for lack of a library or a function, mklpack gives a reason instead."""

import json
import os
import subprocess
import sys

import pytest

import mklpack as mp

pytestmark = pytest.mark.skipif(not mp.info()["mkl_version"], reason="there is no MKL")

MULTIPLY = """
import json, numpy as np, mklpack as mp
error = mp.info()["mkl_error"]
mp.set_backend("auto" if error else "mkl")
a = np.arange(12, dtype=np.float32).reshape(3, 4)
assert np.array_equal(a @ mp.PackedWeight(a.T), a @ a.T)
assert np.allclose(mp.tanh(a), np.tanh(a))
print(json.dumps(error))
"""


def mkl_error(prelude, **variables):
    """What info() says in a fresh process, which must also compute correctly, on MKL if it can."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MKL")}
    command = [sys.executable, "-c", prelude + MULTIPLY]
    return json.loads(subprocess.check_output(command, env=inherited | variables))


def test_a_missing_threading_library():
    without_tbb = """
import ctypes
class WithoutTbb(ctypes.CDLL):
    def __init__(self, name, *more, **options):
        super().__init__(name and name.replace("tbb", "absent"), *more, **options)
ctypes.CDLL = WithoutTbb
"""
    assert "TBB" in mkl_error(without_tbb, MKL_THREADING_LAYER="TBB")


def test_the_gnu_interface_loaded_globally_by_another_library():
    loaded_globally = """
import ctypes, importlib.metadata
library = next(file for file in importlib.metadata.files("mkl") if file.name == "libmkl_rt.so.3")
ctypes.CDLL(str(library.locate()), ctypes.RTLD_GLOBAL)
"""
    assert "set that to LP64" in mkl_error(loaded_globally, MKL_INTERFACE_LAYER="LP64,GNU")
