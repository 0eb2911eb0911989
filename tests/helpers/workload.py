"""A little of everything that mklpack computes, and a way to run it in a process of its own.

The work is large enough for several threads. Other tests hold these results to references, so tests of
processes only need to show that they do not change.
"""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from probes import SANITIZED as SANITIZED
from probes import count_threads as count_threads
from support import assert_close

import mklpack as mp


def backends():
    return ["native", "mkl"] if mp.info()["mkl_version"] else ["native"]


def results(backend):
    x = np.random.default_rng(0).standard_normal((6, 4, 320), np.float32)
    wide = np.tile(x, (1, 40, 1))
    lstm = mp.LSTM(320, 160, rng=0, backend=backend)
    linear = mp.Linear(320, 600, rng=0, backend=backend)
    (y, _), tape = lstm.forward(x)
    g = lstm.backward(tape, y)
    return {
        "lstm": y,
        "dx": g.input,
        **g.params,
        "gru": mp.GRU(320, 64, bidirectional=True, rng=0, dtype="float64", backend=backend)(x)[0],
        "step": lstm.stream(32).step(wide[0, :32]),
        "bfloat16": linear.quantize("bfloat16")(x),
        "int8": linear.quantize("int8")(x),
        "batch norm": mp.BatchNorm(160, activation="gelu", backend=backend).forward(wide)[0],
    }


def assert_results(got, want):
    """MKL's last bits depend on alignment and on the split between threads."""
    assert got.keys() == want.keys()
    for name, array in want.items():
        assert_close(got[name], array, 1e-5)


@functools.cache
def expected(backend):
    return results(backend)


def save_expected(path):
    np.savez(path, **{f"{b}/{name}": array for b in backends() for name, array in expected(b).items()})


def assert_as_saved(path):
    """Also fails if a backend that was there has gone missing."""
    got = {f"{backend}/{name}": array for backend in backends() for name, array in results(backend).items()}
    with np.load(path) as want:
        assert_results(got, dict(want))


def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(120)  # a deadlock must not outlive the test
        try:
            work()
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def also_in_child(work):
    """For a test of something else, where there is fork."""
    if hasattr(os, "fork"):
        in_child(work)


def run(script, *arguments, **variables):
    """What a script prints in a fresh interpreter. It must succeed. Only `variables` steer its threads."""
    steering = "MKL", "OMP_", "KMP_", "GOMP_"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(steering)}
    if os.environ.get("KMP_AFFINITY") == "disabled":  # as Wine needs
        environment["KMP_AFFINITY"] = "disabled"
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
    environment["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's pool would be counted among ours
    process = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=environment | variables,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
        check=False,
    )
    assert process.returncode == 0, f"status {process.returncode}\n{process.stdout}\n{process.stderr}"
    return process.stdout.strip()
