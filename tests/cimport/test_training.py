"""Whole sequences and training through mklpack.cython_api, against the reference and against Python."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import capi
import numpy as np
import pytest
from capi import api, ld, padded
from reference import (
    CELLS,
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Problem,
    assert_all_close,
    assert_all_equal,
    assert_slopes,
)

import mklpack as mp

PROBLEM = Problem.of("lstm", num_layers=2)


@contextlib.contextmanager
def handle_of(layer):
    handle = api.layer_new(layer)
    yield handle
    api.layer_free(handle)


def flat(arrays, dtype):
    return np.concatenate([array.ravel() for array in arrays.values()], dtype=dtype)


class Pass:
    """Good arguments for a forward call on a problem and the backward one after it, by their names."""

    def __init__(self, problem, dtype):
        self.problem, self.dtype, self.slot = problem, dtype, ctypes.c_void_p()
        x, dy = padded(problem.x, dtype), padded(problem.dy, dtype)
        y, dx = padded(np.full(dy.shape, np.nan), dtype), padded(np.full(x.shape, np.nan), dtype)
        self.good = {"x": x, "y": y, "dx": dx, "dy": dy, "steps": len(x), "batch": x.shape[1], "seed": 0}
        self.good |= {f"ld{name}": ld(self.good[name]) for name in ("x", "y", "dx", "dy")}
        for name in "hc":
            for key, arrays in (name, problem.data), (f"d{name}", problem.cotangents):
                self.good[key] = arrays[name].astype(dtype) if name in arrays else None
        self.good |= {"lengths": np.array(problem.lengths, np.intp), "resets": None}
        self.good["dweights"] = np.full_like(flat(problem.weights, dtype), np.nan)

    def call(self, function, **changes):
        name = function + capi.suffix(changes.pop("dtype", self.dtype))
        return getattr(api, name)(*((self.good | changes)[key] for key in capi.PARAMETERS[name]))

    def forward(self, layer, **changes):
        return self.call("layer_forward", **{"layer": layer, "tape": ctypes.addressof(self.slot)} | changes)

    def backward(self, **changes):
        return self.call("tape_backward", **{"tape": self.slot.value} | changes)

    def outputs(self):
        return {name: self.good[name] for name in "yhc" if self.good[name] is not None}

    def gradients(self):
        found = {name: self.good[f"d{name}"] for name in "xhc" if self.good[f"d{name}"] is not None}
        ends = np.cumsum([array.size for array in self.problem.weights.values()])
        parts = zip(self.problem.weights.items(), np.split(self.good["dweights"], ends[:-1]), strict=True)
        return found | {name: part.reshape(array.shape) for (name, array), part in parts}

    def memory(self):
        return [self.slot.value, *(a.tobytes() for a in self.good.values() if isinstance(a, np.ndarray))]

    def train(self, layer, **changes):
        assert self.forward(layer, **changes) == self.backward() == api.STATUS_OK
        api.tape_free(self.slot.value)
        return self


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    "options", [{"num_layers": 2, "bidirectional": True}, {"inputs": None, "bias": False}]
)
def test_a_ragged_batch_gives_the_reference_and_pythons_gradients(engine, cell, options):
    problem = Problem.of(cell, **options)
    for dtype, tolerance in OUTPUT_TOLERANCE.items():
        layer = problem.layer(dtype)
        with handle_of(layer) as handle:
            trained, inferred = Pass(problem, dtype).train(handle), Pass(problem, dtype)
            assert inferred.forward(handle, tape=None) == api.STATUS_OK
        assert_all_close(trained.outputs(), problem.expected, tolerance)
        assert_all_close(inferred.outputs(), problem.expected, tolerance)
        assert_all_close(trained.gradients(), problem.train(layer)[1], GRADIENT_TOLERANCE[dtype])
        assert np.isnan(trained.good["y"].base[..., -3:]).all()
        assert np.isnan(trained.good["dx"].base[..., -3:]).all()
    assert_slopes(trained.gradients(), problem.slopes)


def test_resets_and_arrays_that_are_left_out(engine):
    layer, run = PROBLEM.layer("float64"), Pass(PROBLEM, "float64")
    resets = np.random.default_rng(0).random(PROBLEM.x.shape[:2]) < 0.4
    (y, _), tape = layer.forward(PROBLEM.x, resets=resets)
    with handle_of(layer) as handle:
        assert run.forward(handle, h=None, c=None, lengths=None, resets=resets) == api.STATUS_OK
    assert run.backward(dx=None, dh=None, dc=None) == api.STATUS_OK  # the tape outlives its layer
    assert run.backward(dy=None, dweights=None) == api.STATUS_OK
    api.tape_free(run.slot.value)
    want = layer.backward(tape, PROBLEM.dy).params | {
        "y": y,
        "x": layer.backward(tape, None, PROBLEM.dstate).input,
    }
    got = run.gradients() | run.outputs()
    assert_all_close({name: got[name] for name in want}, want, 1e-10)


def test_new_weights_serve_later_calls_and_not_earlier_tapes(engine):
    other = mp.LSTM(**PROBLEM.options, rng=1)
    weights, early = flat(other.state_dict(), "float32"), Pass(PROBLEM, "float32")
    with handle_of(PROBLEM.layer()) as handle:
        assert early.forward(handle) == api.layer_set_weights_f32(handle, weights) == api.STATUS_OK
        kept, weights[:] = weights.copy(), np.nan
        late = Pass(PROBLEM, "float32").train(handle)
        assert api.layer_get_weights_f32(handle, weights) == api.STATUS_OK
    assert early.backward() == api.STATUS_OK
    api.tape_free(early.slot.value)
    assert np.array_equal(weights, kept)
    assert_all_close(early.gradients(), PROBLEM.train(PROBLEM.layer())[1], 1e-5)
    assert_all_close(late.gradients(), PROBLEM.train(other)[1], 1e-5)


def test_dropout_follows_the_seed_and_needs_a_tape():
    with handle_of(PROBLEM.layer(dropout=0.5, recurrent_dropout=0.5)) as handle:
        first, again, other = (Pass(PROBLEM, "float32").train(handle, seed=seed) for seed in (1, 1, 2**63))
        inferred = Pass(PROBLEM, "float32")
        assert inferred.forward(handle, tape=None, seed=1) == api.STATUS_OK
    assert_all_equal(first.gradients(), again.gradients())
    assert not np.allclose(first.good["y"], other.good["y"])
    assert_all_close(inferred.outputs(), PROBLEM.expected, 1e-5)


def test_threads_share_a_layer_whose_weights_change():
    layers = [PROBLEM.layer(backend="native"), mp.LSTM(**PROBLEM.options, rng=1, backend="native")]
    answers = [PROBLEM.infer(layer)["y"] for layer in layers]
    with handle_of(layers[0]) as handle, ThreadPoolExecutor(3) as pool:

        def work(turn):
            assert api.layer_set_weights_f32(handle, flat(layers[turn % 2].state_dict(), "float32")) == 0
            return Pass(PROBLEM, "float32").train(handle).good["y"]

        for y in pool.map(work, range(100)):
            assert any(np.array_equal(y, answer) for answer in answers)


def test_shape_and_what_a_layer_cannot_do():
    sizes = np.zeros(6, np.intp)
    problem = Problem.of("lstm-projection", num_layers=3, bidirectional=True)
    layer, run = problem.layer().quantize("int8"), Pass(problem, "float32")
    with handle_of(layer) as handle:
        assert api.layer_shape(handle, *(sizes[i:] for i in range(6))) == api.STATUS_OK
        assert run.forward(handle) == api.STATUS_BAD_ARGUMENT
        assert (
            run.forward(handle, tape=None, resets=np.ones(problem.x.shape[:2], bool))
            == api.STATUS_BAD_ARGUMENT
        )
        assert run.forward(handle, tape=None) == api.STATUS_OK
    assert list(sizes) == [3, 2, 5, 3, 7, len(run.good["dweights"])]
    assert_all_close(run.outputs(), problem.infer(layer), 1e-5)
    with pytest.raises(TypeError, match="layer must be"):
        api.layer_new(mp.Linear(2, 2))
    assert api.layer_shape(*[None] * 7) == api.layer_set_weights_f32(None, sizes) == api.STATUS_NULL_POINTER
    api.layer_free(None)
    api.tape_free(None)


def test_a_bad_argument_gets_its_status_and_changes_nothing():
    run = Pass(PROBLEM, "float32")
    good, lengths = run.good, run.good["lengths"]

    def refuses(call, status, **changes):
        before = run.memory()
        assert call(**changes) == getattr(api, f"STATUS_{status}"), changes
        assert run.memory() == before, changes

    with handle_of(PROBLEM.layer()) as handle:

        def forward(**changes):
            return run.forward(**{"layer": handle} | changes)

        for name in "layer", "x", "y":
            refuses(forward, "NULL_POINTER", **{name: None})
        for name in "steps", "batch":
            for size in -1, 2**62:
                refuses(forward, "BAD_SIZE", **{name: size})
        for wrong in lengths + 1, lengths - 1:
            refuses(forward, "BAD_ARGUMENT", lengths=wrong)
        for changes in {"y": good["x"]}, {"h": good["c"]}, {"c": good["x"]}:
            refuses(forward, "OVERLAP", **changes)
        assert api.layer_set_weights_f64(handle, good["dweights"]) == api.STATUS_WRONG_DTYPE
        assert forward() == api.STATUS_OK
        for call, strides in (forward, ("ldx", "ldy")), (run.backward, ("lddx", "lddy")):
            refuses(call, "WRONG_DTYPE", dtype="float64")
            for name in strides:
                refuses(call, "BAD_STRIDE", **{name: 1})
    refuses(run.backward, "NULL_POINTER", tape=None)
    for changes in {"dx": good["dy"]}, {"dh": good["dc"]}, {"dc": good["dweights"]}:
        refuses(run.backward, "OVERLAP", **changes)
    api.tape_free(run.slot.value)
