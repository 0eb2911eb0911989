"""Sessions in processes that fork or are killed."""

import os
import signal
import subprocess
import sys

import onnx
import pytest
from onnx.helper import make_node
from onnx_samples import weights
from onnx_sessions import floats, model_of

FORKS = """
import os, signal, sys, threading, time
import numpy as np, mklpack as mp, mklpack.onnx as mo, onnxruntime

mp.set_backend(sys.argv[2])
options, feeds = onnxruntime.SessionOptions(), {"X": np.ones((3, 1, 512), np.float32)}
options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False  # the arena has its own lock
want = onnxruntime.InferenceSession(sys.argv[1], options).run(None, feeds)[0]

def fork_after(delay):
    session = mo.accelerate(sys.argv[1], options)
    threading.Thread(target=session.run, args=(None, feeds), daemon=True).start()
    time.sleep(delay)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        sessions = session, mo.accelerate(sys.argv[1], options, precision="int16")
        os._exit(any(np.abs(each.run(None, feeds)[0] - want).max() > 1e-3 for each in sessions))
    return os.waitpid(child, 0)[1]

for delay in 1e-4, 4e-4, 2e-3:
    if (fresh := os.fork()) == 0:  # each run is its process's first, in which MKL sets itself up
        os._exit(fork_after(delay) != 0)
    assert os.waitpid(fresh, 0)[1] == 0
"""

KILLED = """
import os, signal, sys
import mklpack.onnx as mo
from mklpack.onnx._sessions import maker

def die(*arguments, **keywords):
    os.kill(os.getpid(), signal.SIGKILL)

session = mo.accelerate(sys.argv[1])
maker.rewrite = die
mo.accelerate(sys.argv[1])
"""


@pytest.fixture
def path(tmp_path):
    stored = {"W": weights(1, 2048, 512) / 4, "R": weights(1, 2048, 512, seed=1) / 4}
    node = make_node("LSTM", ["X", *stored], ["Y"], hidden_size=512)
    onnx.save(model_of([node], stored, {"X": floats(3, 1, 512)}), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_fork_while_another_thread_makes_the_first_run(path, best_engine):
    subprocess.run([sys.executable, "-c", FORKS, path, best_engine.backend], check=True, timeout=120)


def test_a_killed_process_leaves_nothing_of_a_session_that_it_has_or_is_making(path):
    folder = path.parent
    environment = os.environ | {"TMPDIR": str(folder)}
    killed = subprocess.run([sys.executable, "-c", KILLED, path], cwd=folder, env=environment, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert list(folder.iterdir()) == [path]
