"""The same answers whatever else is in the process, and whatever has happened to it."""

import numpy as np
import pytest
import workload
from onnx_samples import FEEDS, tagger
from workload import SANITIZED, run

import mklpack.onnx as mo

needs_mkl = pytest.mark.skipif("mkl" not in workload.backends(), reason="MKL is not available")

CHECK = """
import os, signal, sys, threading
import numpy as np
import mklpack as mp
import workload
from workload import also_in_child, in_child

def check():
    workload.assert_as_saved(sys.argv[1])

mp.set_num_threads(3)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("workload") / "expected.npz"
    workload.save_expected(path)
    return path


def test_children_and_grandchildren_forked_after_threaded_work(saved):
    script = """
layers = [mp.LSTM(256, 256, backend=backend) for backend in workload.backends()]
x = np.ones((4, 4, 256))
tapes = [layer.forward(x) for layer in layers]

def use_what_was_inherited():
    assert workload.count_threads() == 1
    for layer, ((y, _), tape) in zip(layers, tapes):
        np.testing.assert_allclose(layer(x)[0], y, atol=1e-6)
        assert layer.backward(tape, y).input.any()
    assert workload.count_threads() >= 3
    check()

def child():
    use_what_was_inherited()
    in_child(use_what_was_inherited)

check()
assert workload.count_threads() >= 3
in_child(child)
check()
"""
    run(CHECK + script, saved)


@pytest.mark.skipif(SANITIZED, reason="a fork can inherit the sanitizer's allocator locked")
def test_a_fork_while_other_threads_compute_and_edit(saved):
    script = """
layers = [mp.LSTM(128, 128, 2, dropout=0.5, backend=backend) for backend in workload.backends()]
x = np.ones((8, 16, 128))
wanted = [layer(x)[0] for layer in layers]

def train_and_edit(layer):
    (y, _), tape = layer.forward(x)
    layer.backward(tape, y)
    with layer.edit():
        pass

def keep_busy(layer):
    while not done.is_set():
        train_and_edit(layer)

def child():
    for layer, want in zip(layers, wanted):
        train_and_edit(layer)
        np.testing.assert_allclose(layer(x)[0], want, atol=1e-6)

child()
done = threading.Event()
others = [threading.Thread(target=keep_busy, args=[layer]) for layer in layers]
for thread in others:
    thread.start()
try:
    for _ in range(12):
        in_child(child)
    assert all(thread.is_alive() for thread in others)
finally:
    done.set()
"""
    run(CHECK + script, saved)


@needs_mkl
@pytest.mark.skipif(SANITIZED, reason="a fork can inherit the sanitizer's allocator locked")
def test_a_fork_while_a_thread_that_used_mkl_is_ending(saved):
    script = """
layer, x = mp.LSTM(256, 256, backend="mkl").quantize("int16"), np.ones((2, 1, 256))

def fork_after_a_thread():
    thread = threading.Thread(target=layer, args=[x])
    thread.start()
    thread.join()  # returns before MKL has freed the thread's buffers
    in_child(lambda: layer(x))

mp.set_num_threads(1)
for _ in range(30):
    in_child(fork_after_a_thread)
"""
    run(CHECK + script, saved)


def test_exit_while_daemon_threads_compute(saved):
    script = """
def keep_busy(layer, started):
    x = np.ones((50, 16, 256), np.float32)
    while True:
        (y, _), tape = layer.forward(x)
        started.set()
        layer.backward(tape, y)

for backend in workload.backends():
    started = threading.Event()
    layer = mp.LSTM(256, 256, backend=backend)
    threading.Thread(target=keep_busy, args=[layer, started], daemon=True).start()
    started.wait()
print("leaving")
"""
    assert run(CHECK + script, saved) == "leaving"


# Each library also works, so that it has started its threads before the next one comes.
NEIGHBOURS = {
    "mklpack": CHECK + "check()",
    "torch": """
import torch
torch.set_num_threads(2)
assert (torch.ones(300, 300) @ torch.ones(300, 300)).tanh().sum() == 90000
""",
    "mkl": """
import mkl
mkl.set_dynamic(False)
mkl.set_num_threads(2)
""",
}
UNDISTURBED = {
    "mklpack": "check(); also_in_child(check); assert mp.get_num_threads() == 3",
    "torch": "assert torch.get_num_threads() == 2; assert (torch.ones(300, 300) @ torch.ones(300))[7] == 300",
    "mkl": "assert mkl.get_max_threads() == 2",
}


@needs_mkl
@pytest.mark.parametrize("order", ["torch mkl mklpack", "mklpack torch mkl", "mkl mklpack"])
def test_import_order(saved, order):
    names = order.split()
    after = [UNDISTURBED[name] for name in UNDISTURBED if name in names]
    run("\n".join([NEIGHBOURS[name] for name in names] + after), saved)


@needs_mkl
@pytest.mark.parametrize(
    ("interface", "threading"),
    [("ILP64", "INTEL"), ("LP64", "GNU"), ("LP64,GNU", "SEQUENTIAL"), ("ILP64,GNU", "TBB")],
)
def test_mkl_layers(saved, interface, threading):
    layers = {"MKL_INTERFACE_LAYER": interface, "MKL_THREADING_LAYER": threading}
    script = "check(); also_in_child(check); print(workload.count_threads())"
    count = run(CHECK + script, saved, **layers, MKL_NUM_THREADS="8", MKL_DYNAMIC="false")
    # MKL starts no threads of its own, except that VML on TBB ignores MKL's thread count.
    assert count == "3" or threading == "TBB"


def test_fewer_threads_granted_than_asked_for(saved):
    script = """
import ctypes
libc = ctypes.CDLL(None)

def set_stack_size(size):
    attributes = ctypes.create_string_buffer(256)
    assert libc.pthread_attr_init(attributes) == 0
    assert libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size)) == 0
    assert libc.pthread_setattr_default_np(attributes) == 0

def check_with(asked, stack, granted):
    mp.set_num_threads(asked)
    set_stack_size(stack)
    check()
    assert workload.count_threads() == granted, workload.count_threads()

# Unlike a limit on processes, an impossible stack also stops the superuser's threads.
usual, impossible = 2**23, 2**60
check_with(8, impossible, 1)
check_with(2, usual, 2)
check_with(8, impossible, 2)
check_with(4, usual, 4)
"""
    run(CHECK + script, saved)


def test_many_threads_on_one_processor(saved):
    script = "import probes; probes.use_one_processor(); mp.set_num_threads(1000); check()"
    run(CHECK + script, saved, OMP_THREAD_LIMIT="1", OMP_DYNAMIC="true")


def test_a_program_may_unload_the_operators_while_a_session_has_them(tmp_path):
    """It has no other part of mklpack, as a program in another language has none."""
    mo.convert(tagger(), tmp_path / "fast.onnx")
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    script = """
import ctypes, sys
import numpy as np, onnxruntime, probes

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(sys.argv[1])
session = onnxruntime.InferenceSession(sys.argv[2], options)
feeds = dict(np.load(sys.argv[3]))
want = session.run(None, feeds)
library = ctypes.CDLL(sys.argv[1])
probes.unload(library), probes.unload(library)  # the second is the options' own hold on it
np.testing.assert_equal(session.run(None, feeds), want)
"""
    run(script, mo.library_path(), tmp_path / "fast.onnx", tmp_path / "feeds.npz")
