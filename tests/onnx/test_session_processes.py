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
options.intra_op_num_threads = 1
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

# The run makes many small tensors, so it often holds the lock of ONNX Runtime's memory arena.
BUSY = """
import os, signal, sys, threading
import numpy as np, mklpack.onnx as mo, onnxruntime

options, feeds = onnxruntime.SessionOptions(), {"X": np.ones((3, 1, 16), np.float32)}
options.intra_op_num_threads, options.enable_mem_pattern, options.enable_mem_reuse = 1, False, False
session = mo.accelerate(sys.argv[1], options)
want = session.run(None, feeds)[0]
values = {"X": onnxruntime.OrtValue.ortvalue_from_numpy(feeds["X"])}

def run_with_iobinding():
    binding = session.io_binding()
    binding.bind_cpu_input("X", feeds["X"])
    binding.bind_output("Y")
    session.run_with_iobinding(binding)

def keep_busy(way):
    while not done.is_set():
        way()

for way in (
    lambda: session.run(None, feeds),
    lambda: session.run_with_ort_values(None, values),
    run_with_iobinding,
    lambda: mo.accelerate(sys.argv[1], options),
):
    done = threading.Event()
    (thread := threading.Thread(target=keep_busy, args=[way], daemon=True)).start()
    for _ in range(10):
        done.wait(0.002)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(not np.array_equal(session.run(None, feeds)[0], want))
        assert os.waitpid(child, 0)[1] == 0
    assert thread.is_alive()
    done.set()
    thread.join()
"""

KILLED = """
import os, signal, sys
import mklpack.onnx as mo
from mklpack.onnx._sessions import maker

def die(*arguments, **keywords):
    os.kill(os.getpid(), signal.SIGTERM)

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


def test_a_fork_while_another_thread_keeps_running(tmp_path):
    stored = {"W": weights(1, 64, 16), "R": weights(1, 64, 16, seed=1)}
    nodes = [make_node("LSTM", ["X", *stored], ["y0"], hidden_size=16)]
    nodes += [make_node("Softmax", [f"y{i}"], [f"y{i + 1}"]) for i in range(300)]
    nodes += [make_node("Neg", ["y300"], ["Y"])]
    onnx.save(model_of(nodes, stored, {"X": floats(3, 1, 16)}), tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-c", BUSY, tmp_path / "model.onnx"], check=True, timeout=120)


def test_a_killed_process_leaves_nothing_of_a_session_that_it_has_or_is_making(path):
    folder = path.parent
    environment = os.environ | dict.fromkeys(["TMPDIR", "TEMP"], str(folder))
    killed = subprocess.run([sys.executable, "-c", KILLED, path], cwd=folder, env=environment, timeout=120)
    assert abs(killed.returncode) == signal.SIGTERM
    assert list(folder.iterdir()) == [path]
