"""Our library beside ONNX Runtime's real C header, which its wheel lacks.

Set ONNXRUNTIME_PREFIX to where conda-forge's onnxruntime-cpp, or a release from its makers, is unpacked.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import workload
from onnx_samples import FEEDS, answer, tagger
from onnx_sessions import plain
from probes import CC, CXX
from support import assert_close

import mklpack.onnx as mo
from mklpack._base import system

ROOT = Path(__file__).parents[2]


@pytest.fixture
def include():
    """The header's folder. Skips a test without it, or in CI fails it."""
    prefix = os.environ.get("ONNXRUNTIME_PREFIX")
    header = next(Path(prefix).rglob("onnxruntime_c_api.h"), None) if prefix else None
    if header is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "ONNXRUNTIME_PREFIX has no onnxruntime_c_api.h"
        )
    return header.parent


def test_our_declarations_are_those_of_the_header(include):
    flags = "-std=c++17", "-w", "-fsyntax-only", "-I", ROOT / "src/mklpack", "-I", include
    subprocess.run([*CXX, *flags, ROOT / "tools/check_ort_api.cpp"], check=True)


@pytest.mark.skipif(workload.SANITIZED, reason="the libraries need the sanitizer's own")
def test_a_c_program_runs_a_converted_file_with_two_files_of_ours(include, tmp_path):
    capi = Path(onnxruntime.__file__).with_name("capi")
    (runtime,) = *capi.glob("libonnxruntime.so.1*"), *capi.glob("onnxruntime.dll")
    runtime = shutil.copy(runtime, tmp_path / re.sub(r"(?<=\.so\.1).*", "", runtime.name))
    (ours := tmp_path / "Zoë").mkdir()
    library = shutil.copy(mo.library_path(), ours / "operators.library")
    shutil.copy(*system.loaded_libraries("libmklpack"), ours)
    program = tmp_path / "run_converted.exe"
    flags = "-Wall", "-Werror", "-isystem", include, runtime, "-Wl,-rpath,$ORIGIN"
    subprocess.run([*CC, ROOT / "examples/run_converted.c", *flags, "-o", program], check=True)
    FEEDS["X"].tofile(tmp_path / "input")

    def run(model):
        command = [program, library, model, "input", "output", *map(str, FEEDS["X"].shape)]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"LD_DEBUG": "files"}, capture_output=True
        )

    want, model = answer(plain(tagger())), tmp_path / "fast.onnx"
    for precision, tolerance in ("float32", 1e-5), ("int8", 3e-2):
        mo.convert(tagger(), model, precision=precision)
        result = run(model)
        assert result.returncode == 0, result.stderr
        assert_close(np.fromfile(tmp_path / "output", np.float32).reshape(want.shape), want, tolerance)
        assert b"libpython" not in result.stderr and b"libmkl_" not in result.stderr

    damaged = bytearray(model.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    model.write_bytes(damaged)
    result = run(model)
    assert result.returncode == 1
    assert b"is damaged" in result.stderr
