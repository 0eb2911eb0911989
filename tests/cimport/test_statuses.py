"""A bad argument to any function of mklpack.cython_api gives its named status, and writes nothing."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import capi
import numpy as np
import pytest
from capi import PARAMETERS, api

import mklpack as mp

# test_training.py has the statuses of layers and tapes.
TYPED = sorted(
    name for name in PARAMETERS if name.endswith(("_f32", "_f64")) and not name.startswith(("layer", "tape"))
)
WIDTH = 4  # of every matrix, and the size of every axis

ARRAYS = ["a", "b", "c", "h", "x", "y", "dx", "dy", "weight", "bias", "dweight", "dbias", "mean", "var"]
SIZES = ["k", "m", "rows", "steps", "count", "outer", "length", "channels", "inner"]
STRIDES = ["lda", "ldb", "ldc", "ldx", "ldy"]
FLAGS = ["transpose", "accumulate", "logarithm", "batch_statistics"]
BAD_VALUES = {
    **{name: {None: "NULL_POINTER"} for name in [*ARRAYS, "w", "s"]},
    **{name: dict.fromkeys([-1, -(2**63), 2**62, 2**63 - 1], "BAD_SIZE") for name in SIZES},
    **{name: dict.fromkeys([WIDTH - 1, 0, -WIDTH, 2**62], "BAD_STRIDE") for name in STRIDES},
    **{name: {} for name in [*FLAGS, "weight", "bias", "dweight", "dbias"]},
    "backend": dict.fromkeys([-1, 3], "BAD_ARGUMENT"),
    "kind": dict.fromkeys([-1, api.ACTIVATION_GELU_TANH + 1], "BAD_ARGUMENT"),
    "alpha": dict.fromkeys([np.nan, np.inf], "BAD_ARGUMENT"),
    "beta": dict.fromkeys([np.nan, -np.inf], "BAD_ARGUMENT"),
    "eps": dict.fromkeys([-1e-5, np.nan, np.inf], "BAD_ARGUMENT"),
}


class Caller:
    """Has a good value for every parameter of every function of one dtype."""

    def __init__(self, dtype, w, s):
        self.dtype, self.s = dtype, s
        self.arrays = {
            name: np.full(100, 0.5, float if name in ("mean", "var") else dtype) for name in ARRAYS
        }
        self.good = self.arrays | dict.fromkeys(SIZES + STRIDES, WIDTH) | dict.fromkeys(FLAGS, True)
        self.good |= {
            "w": w,
            "s": s,
            "backend": 0,
            "kind": api.ACTIVATION_ELU,
            "alpha": 1,
            "beta": 1,
            "eps": 1,
        }

    def __call__(self, function, **changes):
        return getattr(api, function)(*((self.good | changes)[name] for name in PARAMETERS[function]))

    def memory(self):
        state = np.empty((2, WIDTH, WIDTH), self.dtype)
        capi.call("stream_get_state", self.dtype, self.s, *state)
        return [a.tobytes() for a in (state, *self.arrays.values())]

    def refuses(self, function, status, **changes):
        before = self.memory()
        want = None if function.startswith("weight_pack") else getattr(api, f"STATUS_{status}")
        assert self(function, **changes) == want, changes
        assert self.memory() == before, changes


@pytest.fixture
def caller(function):
    dtype = "float" + function[-2:]
    layer = mp.LSTM(WIDTH, WIDTH, dtype=dtype, rng=0)
    with capi.weight(np.ones((WIDTH, WIDTH), dtype)) as w, capi.stream(layer, WIDTH) as s:
        caller = Caller(dtype, w, s)
        assert caller("stream_step" + function[-4:], y=np.empty(WIDTH**2, dtype)) == api.STATUS_OK
        yield caller


@pytest.mark.parametrize("function", TYPED)
def test_each_bad_argument(engine, caller, function):
    for name in PARAMETERS[function]:
        optional = name == "dx" and function.startswith("batch_norm")
        for value, status in {} if optional else BAD_VALUES[name].items():
            caller.refuses(function, status, **{name: value})
    result = caller(function)
    if function.startswith("weight_pack"):
        assert result is not None
        api.weight_free(result)
    else:
        assert result == api.STATUS_OK


@pytest.mark.parametrize("function", [name for name in TYPED if PARAMETERS[name][0] in ("w", "s")])
def test_a_handle_of_the_other_dtype(caller, function):
    caller.refuses(function[:-2] + {"32": "64", "64": "32"}[function[-2:]], "WRONG_DTYPE")


@pytest.mark.parametrize("function", [name for name in TYPED if "outer" in PARAMETERS[name]])
def test_sizes_whose_product_wraps_around(caller, function):
    caller.refuses(function, "BAD_SIZE", outer=2**32, inner=2**32)
    caller.refuses(function, "BAD_SIZE", outer=-1, inner=-1)
    caller.refuses(function, "BAD_SIZE", outer=0, inner=-1)


@pytest.mark.parametrize("function", ["batch_norm_forward_f32", "batch_norm_backward_f64"])
def test_batch_statistics_of_one_value(caller, function):
    caller.refuses(function, "BAD_SIZE", outer=1, inner=1)


RESULTS = {
    "weight_matmul": ["c"],
    "stream_run": ["y"],
    "stream_get_state": ["h", "c"],
    "activation": ["y"],
    "activation_backward": ["dx"],
    "softmax": ["y"],
    "softmax_backward": ["dx"],
    "batch_norm": ["y"],
    "batch_norm_forward": ["y", "mean", "var"],
    "batch_norm_backward": ["dx", "dweight", "dbias"],
}


@pytest.mark.parametrize("function", [name for name in TYPED if name[:-4] in RESULTS])
def test_a_result_that_overlaps_another_array(caller, function):
    for result in RESULTS[function[:-4]]:
        for other in set(PARAMETERS[function]) & set(ARRAYS) - {result}:
            caller.refuses(function, "OVERLAP", **{result: caller.arrays[other][2:]})


def test_functions_without_a_dtype():
    assert api.stream_reset(None) == api.stream_reset_row(None, 0) == api.STATUS_NULL_POINTER
    assert api.stream_shape(*[None] * 6) == api.STATUS_NULL_POINTER
    api.stream_free(None)
    api.weight_free(None)
    with capi.stream(mp.GRU(2, 2), 3) as s:
        assert api.stream_reset_row(s, -1) == api.stream_reset_row(s, 3) == api.STATUS_BAD_ARGUMENT


def test_each_status_has_its_own_message():
    statuses = [value for name, value in capi.CONSTANTS.items() if name.startswith("STATUS_")]
    assert len({api.status_message(status) for status in [*statuses, -1]}) == len(statuses) + 1


def closed(layer):
    layer.close()
    return layer


@pytest.mark.parametrize(
    ("layer", "batch", "error", "words"),
    [
        (None, 1, TypeError, "layer must be"),
        (mp.Linear(2, 2), 1, TypeError, "got Linear"),
        (mp.GRU(2, 2, bidirectional=True), 1, ValueError, "forward in time"),
        (mp.GRU(2, 2, reverse=True), 1, ValueError, "forward in time"),
        (closed(mp.GRU(2, 2)), 1, ValueError, "closed"),
        (mp.GRU(2, 2), -1, ValueError, "batch"),
        (mp.GRU(2, 2), 2**62, (ValueError, MemoryError), "batch"),
    ],
)
def test_stream_new_raises(layer, batch, error, words):
    with pytest.raises(error, match=words):
        api.stream_new(layer, batch)


def test_a_second_thread_is_turned_away_and_changes_nothing():
    """The layer counts its steps: h' = h + x."""
    layer = mp.RNN(None, 1, nonlinearity="identity", bias=False, dtype="float64")
    layer.load_state_dict({"weight_hh_l0": [[1.0]]})
    x, turned_away, done = np.ones(10_000), threading.Event(), []

    def run():
        y = np.empty_like(x)
        for _ in range(10_000):
            y[0] = -1
            status = api.stream_run_f64(s, x, len(x), 1, y, 1)
            done.append((status, y[0] != -1))
            if status != api.STATUS_OK:
                turned_away.set()
            if turned_away.is_set():
                break

    with capi.stream(layer, 1) as s:
        other = threading.Thread(target=run)
        other.start()
        run()
        other.join()
        h = np.empty(1)
        capi.call("stream_get_state", "float64", s, h, None)
    assert set(done) == {(api.STATUS_OK, True), (api.STATUS_BUSY, False)}
    assert h[0] == len(x) * done.count((api.STATUS_OK, True))


WITHOUT_MKL = """
import sys
sys.modules["mklpack._bindings.numpy.mkl"] = None
import numpy as np
from capi import api
x = np.ones(4, np.float32)
assert api.backend_resolve(api.BACKEND_MKL) == -1
assert api.backend_resolve(api.BACKEND_DEFAULT) == api.BACKEND_NATIVE
assert api.weight_pack_f32(x, 2, 2, 2, False, api.BACKEND_MKL) is None
assert api.activation_f32(api.ACTIVATION_TANH, 0, 0, x, x, 4, api.BACKEND_MKL) == api.STATUS_NO_MKL
assert (x == 1).all()
"""


def test_asking_for_mkl_where_there_is_none():
    variables = os.environ | {"MKLPACK_BACKEND": "auto"}
    command = [sys.executable, "-c", WITHOUT_MKL]
    subprocess.run(command, cwd=Path(capi.__file__).parent, env=variables, check=True)


@pytest.mark.parametrize(
    "make", [api.layer_new, lambda layer: api.stream_new(layer, 1)], ids=["layer", "stream"]
)
def test_a_learned_initial_state_is_refused(make):
    with pytest.raises(ValueError, match="initial_states"):
        make(mp.GRU(3, 5, initial_states=1))
