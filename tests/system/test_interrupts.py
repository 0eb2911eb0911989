"""Ctrl-C ends a long call from inside the core, and leaves the object as it was.

benchmarks/stress.py measures how soon.
"""

import contextlib
import gc
import itertools
import sys
import time
import traceback

import numpy as np
import pytest
from hostile import fingerprint, values
from probes import ctrl_c, signal_when, zero_pages
from support import assert_close
from workload import run

import mklpack as mp
from mklpack._bindings.numpy import engine as core


@pytest.fixture(autouse=True)
def slowest_kernels():
    """So that a call is long without being large."""
    isa, backend, count = core.get_instruction_set(), mp.get_backend(), mp.get_num_threads()
    core.set_instruction_set("generic")
    mp.set_backend("native")
    mp.set_num_threads(1)
    yield
    core.set_instruction_set(isa)
    mp.set_backend(backend)
    mp.set_num_threads(count)


@pytest.fixture(autouse=True)
def no_garbage_collection():
    """Its callbacks would swallow an interrupt, and its pause would pass for a long call."""
    gc.disable()
    yield
    gc.enable()


def when_held_up(action):
    """Runs `action` once, in the handler of a signal that native code kept waiting."""
    last = time.monotonic()

    def has_waited():
        nonlocal last
        waited, last = time.monotonic() - last, time.monotonic()
        return waited > 0.15

    return signal_when(has_waited, action)


def is_stopped_inside(call):
    """An exception from a handler that ran only after the core had finished would show no Cython frame."""
    try:
        with when_held_up(ctrl_c):
            call()
    except KeyboardInterrupt as error:
        return any(frame.filename.endswith(".pxi") for frame in traceback.extract_tb(error.__traceback__))
    return False


def zeros(*shape):
    """Takes no memory while it is only read."""
    return np.zeros(shape, np.float32)


def backward(layer, x, **options):
    result, tape = layer.forward(x)
    y = result[0] if isinstance(result, tuple) else result
    return lambda: layer.backward(tape, y, **options)


def lstm(**options):
    return mp.LSTM(8, 384, rng=0, **options)


def linear():
    return mp.Linear(1024, 1024, rng=0)


def gelu_norm():
    return mp.BatchNorm(1024, activation="gelu", dtype="float64")


def wide_zeros(size):
    return np.zeros((size * 4000, 1024))


# What to make, and how to prepare a call with it whose length grows with n.
CALLS = {
    "inference": (lstm, lambda layer, n: lambda: layer(zeros(n * 20000, 8))),
    "both directions": (lambda: lstm(bidirectional=True), lambda layer, n: lambda: layer(zeros(n * 9999, 8))),
    "one step of many": (lstm, lambda layer, n: lambda: layer(zeros(1, n * 10000, 8))),
    "forward": (lstm, lambda layer, n: lambda: layer.forward(zeros(n * 5000, 4, 8))),
    "backward": (lstm, lambda layer, n: backward(layer, zeros(n * 3000, 8))),
    "int8": (lambda: lstm().quantize("int8"), lambda layer, n: lambda: layer(zeros(n * 20000, 8))),
    "stream": (
        lambda: lstm().stream(1, (values((1, 384)), None)),
        lambda stream, n: lambda: stream.run(zeros(n * 20000, 8)),
    ),
    "matmul": (
        lambda: mp.PackedWeight(values((1024, 1024))),
        lambda w, n: lambda: zeros(n * 20000, 1024) @ w,
    ),
    "Linear": (linear, lambda layer, n: lambda: layer(zeros(n * 20000, 1024))),
    "Linear's gradient": (linear, lambda layer, n: backward(layer, zeros(n * 8000, 1024), input_grad=False)),
    "BatchNorm": (gelu_norm, lambda layer, n: lambda: layer.forward(wide_zeros(n))),
    "BatchNorm's gradient": (gelu_norm, lambda layer, n: backward(layer, wide_zeros(n))),
    "activation": (tuple, lambda _, n: lambda: mp.gelu(wide_zeros(2 * n))),
    "softmax": (tuple, lambda _, n: lambda: mp.softmax(wide_zeros(2 * n).reshape(-1, 2))),
}


def assert_interruptible(make, prepare):
    owner = make()
    for n in 1, 2, 4, 8:  # until the call is long enough on this machine
        call = prepare(owner, n)
        before = fingerprint(owner)
        if is_stopped_inside(call):
            assert fingerprint(owner) == before
            return
    pytest.fail("no call was stopped before its end")


@pytest.mark.parametrize("name", CALLS)
def test_every_long_call_stops(name):
    assert_interruptible(*CALLS[name])


@pytest.mark.parametrize("split", ["inference", "both directions"])
def test_threads_stop_together_and_work_again(engine, split):
    mp.set_num_threads(2)
    make, prepare = CALLS[split]
    layer, x = make(), values((5, 3, 8))
    want = layer(x)[0]
    assert_interruptible(lambda: layer, prepare)
    assert_close(layer(x)[0], want, 1e-6)
    assert np.float32(1e-38) * np.float32(0.01) > 0  # subnormals are back


def test_the_rest_of_the_work_is_really_skipped():
    weight, out = mp.PackedWeight(np.ones((2**15, 64), np.float32)), np.ones((2**17, 64), np.float32)
    with contextlib.closing(zero_pages(2**34)) as pages:
        assert is_stopped_inside(
            lambda: weight.matmul(np.ndarray((2**17, 2**15), np.float32, pages), out=out)
        )
    assert not out[0].any()
    assert out[-1].all()


def test_a_handler_that_returns_may_use_edit_and_close_the_running_layer():
    mp.set_num_threads(2)
    layer, x, inner = lstm(), values((4000, 8)), []

    def meddle():
        inner.append(layer(x[:9])[0])
        layer.load_state_dict({name: -array for name, array in layer.state_dict().items()})
        layer.close()

    while not inner:
        with when_held_up(meddle):
            got = layer(x)[0]
        x = np.concatenate([x, x])
    mp.set_num_threads(1)
    assert np.array_equal(got, lstm()(x[: len(got)])[0])
    assert np.array_equal(inner, [got[:9]])


@pytest.mark.parametrize(
    "prelude",
    [
        "from gevent import monkey; monkey.patch_all(); import mklpack",
        "import mklpack; from gevent import monkey; monkey.patch_all()",
        "import threading; t = threading.Thread(target=__import__, args=['mklpack']); t.start(); t.join()",
    ],
    ids=["gevent first", "gevent second", "imported by another thread"],
)
def test_the_main_thread_is_known(prelude):
    script = """
import probes, traceback, numpy as np, mklpack as mp
layer, x = mp.LSTM(1, 1024), np.zeros((10**5, 1), np.float32)
try:
    with probes.signal_after_working(0.1, probes.ctrl_c):
        layer(x)
except KeyboardInterrupt as error:
    print(*(frame.filename for frame in traceback.extract_tb(error.__traceback__)))
"""
    assert ".pxi" in run(prelude + script)


@pytest.mark.parametrize("make", [lambda: mp.GRU(2, 2), lambda: mp.BatchNorm(2)], ids=["GRU", "BatchNorm"])
def test_an_edit_stopped_at_any_line_is_whole_or_absent_and_can_be_repeated(make):
    def edit(layer):
        with layer.edit() as weights:
            for array in weights.values():
                array += 1

    def strike(frame, event, argument):
        if event != "exception" and next(events) == moment:
            raise KeyboardInterrupt
        return strike

    layer, tracebacks = make(), []  # which keep their frames alive, as an interactive session does
    for moment in itertools.count():
        before, events, tracer = layer.state_dict(), itertools.count(), sys.gettrace()
        sys.settrace(strike)
        try:
            edit(layer)
        except KeyboardInterrupt as error:
            tracebacks.append(error)
        finally:
            sys.settrace(tracer)
        changes = {round(float((array - before[name]).mean())) for name, array in layer.state_dict().items()}
        assert changes in ({0}, {1})
        layer.load_state_dict(before)  # which an open edit would refuse
        if next(events) <= moment:
            break
    assert len(tracebacks) > 50
