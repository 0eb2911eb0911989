"""Our library beside ONNX Runtime's real C header, which its wheel lacks.

Set ONNXRUNTIME_PREFIX to where conda-forge's onnxruntime-cpp, or a release from its makers, is unpacked.
"""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import workload
from onnx_samples import FEEDS, answer, tagger
from onnx_sessions import plain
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
    subprocess.run(["c++", *flags, ROOT / "tools/check_ort_api.cpp"], check=True)


@pytest.mark.skipif(workload.SANITIZED, reason="the libraries need the sanitizer's own")
def test_a_c_program_runs_a_converted_file_with_two_files_of_ours(include, tmp_path):
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.1*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    shutil.copy(mo.library_path(), tmp_path / "operators.so")
    shutil.copy(*system.loaded_libraries("libmklpack"), tmp_path)
    program = tmp_path / "run_converted"
    flags = "-Wall", "-Werror", "-isystem", include, runtime, "-Wl,-rpath,$ORIGIN"
    subprocess.run(["cc", ROOT / "examples/run_converted.c", *flags, "-o", program], check=True)

    def run(model):
        command = [program, tmp_path / "operators.so", model, *map(str, FEEDS["X"].shape)]
        environment = {"LD_DEBUG": "files", "ORT_DISABLE_TELEMETRY": "1"}
        return subprocess.run(command, input=FEEDS["X"].tobytes(), env=environment, capture_output=True)

    want, model = answer(plain(tagger())), tmp_path / "fast.onnx"
    for precision, tolerance in ("float32", 1e-5), ("int8", 3e-2):
        mo.convert(tagger(), model, precision=precision)
        result = run(model)
        assert result.returncode == 0, result.stderr
        assert_close(np.frombuffer(result.stdout, np.float32).reshape(want.shape), want, tolerance)
        assert b"libmklpack" in result.stderr
        assert b"libpython" not in result.stderr and b"libmkl_" not in result.stderr

    damaged = bytearray(model.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    model.write_bytes(damaged)
    result = run(model)
    assert result.returncode == 1
    assert b"is damaged" in result.stderr
