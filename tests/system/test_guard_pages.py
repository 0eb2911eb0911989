"""Kernels on buffers that touch an unreadable page, so that one byte too far ends the test run.

The layers' own arrays (weights, states, tapes, results) are put there too. The packed and scratch buffers
inside the core are left to `make sanitize`.
"""

import sys

import numpy as np
import pytest
from guard_pages import Guarded
from hostile import values
from probes import is_readable
from reference import CELLS, Problem, assert_all_close, named
from support import assert_close

import mklpack as mp
from mklpack._bindings.numpy import engine as core

# Around the ends of vectors of 2 to 16 lanes, and of panels.
SIZES = 1, 3, 7, 16, 17, 33
TOLERANCE = 1e-5  # MKL's last bits depend on alignment
DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(params=["end", "start"])
def check(request, monkeypatch):
    """check(work) runs work(place) on ordinary arrays, then on guarded ones, and compares what it yields."""
    guarded, ordinary = Guarded(request.param), core.empty
    users = [
        m
        for name, m in sys.modules.items()
        if name.startswith("mklpack.") and vars(m).get("empty") is ordinary
    ]

    def run(work):
        want = list(work(np.array))
        with monkeypatch.context() as patch:
            for module in users:
                patch.setattr(module, "empty", guarded.empty)
            got = list(work(guarded))
        for a, b in zip(got, want, strict=True):
            (assert_all_close if isinstance(a, dict) else assert_close)(a, b, TOLERANCE)

    return run


@pytest.mark.parametrize(("side", "inside", "outside"), [("end", 11, 12), ("start", 0, -1)])
def test_the_guard_is_really_there(side, inside, outside):
    array = Guarded(side).empty((3,), np.float32)
    assert is_readable(array.ctypes.data + inside)
    assert not is_readable(array.ctypes.data + outside)


def test_the_layers_own_arrays_are_guarded_too(check):
    def work(place):
        y, _ = mp.Linear(3, 3, rng=0).forward(values((2, 3)))
        assert y.flags.owndata == (place is np.array)
        return [y]

    check(work)


@DTYPES
def test_packed_weight(engine, check, dtype):
    def work(place):
        for k in SIZES:
            for rows, m in zip((1, 2, 5, 7, 13, 3, 1), (*SIZES, 130), strict=True):
                b, a = values((k, m)).astype(dtype), place(values((rows, k)), dtype)
                yield mp.PackedWeight(b).matmul(a, out=place(values((rows, m)), dtype))
                out = place(values((rows, m)), dtype)
                yield mp.PackedWeight(b.T, transpose=True).matmul(a, out=out, accumulate=True)

    check(work)


@DTYPES
def test_linear(engine, check, dtype):
    def work(place):
        for rows, inputs, outputs in zip(SIZES, SIZES[::-1], SIZES[2:] + SIZES[:2], strict=True):
            for activation in None, "gelu":
                layer = mp.Linear(inputs, outputs, activation=activation, dtype=dtype, rng=0)
                x = place(values((rows, inputs)), dtype)
                y, tape = layer.forward(x)
                g = layer.backward(tape, place(y))
                yield from (layer(x, out=place(y)), y, g.input, g.params)

    check(work)


@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
def test_narrow_weights(every_build, check, precision):
    def work(place):
        for rows, inputs, outputs in zip(SIZES, SIZES[::-1], SIZES[2:] + SIZES[:2], strict=True):
            x = place(values((rows, inputs)))
            out = place(values((len(x), outputs)), "float32")
            yield mp.Linear(inputs, outputs, rng=0).quantize(precision)(x, out=out)
            yield mp.GRU(inputs, outputs, rng=0).quantize(precision, input_precision=precision)(x[:1])[0]

    check(work)


@DTYPES
@pytest.mark.parametrize("cell", CELLS)
def test_recurrent(engine, check, cell, dtype):
    def work(place):
        for inputs, hidden, both in (3, 7, True), (None, 17, False), (17, 16, False):
            problem = Problem.of(cell, inputs, hidden, lengths=[2, 2, 2], num_layers=2, bidirectional=both)
            layer, x, dy = problem.layer(dtype), place(problem.x, dtype), place(problem.dy, dtype)
            for lengths in None, [2, 0, 1]:
                (y, state), tape = layer.forward(x, problem.state, lengths=lengths)
                g = layer.backward(tape, dy, problem.dstate)
                yield from (layer(x, lengths=lengths)[0], y, named(state), g.input, named(g.state), g.params)
            if not both:
                stream = layer.stream(3, problem.state)
                yield stream.step(place(x[0]), place(dy[0]))
                yield stream.step(place(x[0, :1]), rows=[2])
                yield stream.run(x)

    check(work)


@DTYPES
@pytest.mark.parametrize("cell", ["rnn", "lstm-projection", "gru"])
def test_layer_norm_recurrent_dropout_and_resets(engine, check, cell, dtype):
    def work(place):
        for inputs, hidden in (3, 7), (None, 17), (17, 16):
            problem = Problem.of(cell, inputs, hidden, [2, 2, 2], layer_norm=True, recurrent_dropout=0.3)
            layer, x, resets = problem.layer(dtype), place(problem.x, dtype), place(np.eye(2, 3, dtype=bool))
            (y, state), tape = layer.forward(x, problem.state, resets=resets, rng=0)
            g = layer.backward(tape, place(problem.dy, dtype), problem.dstate)
            yield from (y, named(state), g.input, named(g.state), g.params)
            yield layer.stream(3, problem.state).run(x, resets=resets)

    check(work)


@DTYPES
def test_activations(engine, check, dtype):
    def work(place):
        for name in (name for name in mp.__all__ if f"{name}_backward" in mp.__all__):
            axes = [{"axis": 0}, {"axis": 1}] if "softmax" in name else [{}]
            for shape, options in (
                ((rows, n), options) for rows in (1, 3) for n in SIZES for options in axes
            ):
                x, dy = place(np.abs(values(shape)) + 0.5, dtype), place(values(shape, 1), dtype)
                yield getattr(mp, name)(x, place(x), **options)
                yield getattr(mp, f"{name}_backward")(x, dy, place(x), **options)

    check(work)


@DTYPES
@pytest.mark.parametrize("activation", [None, "tanh"])
def test_batch_norm(engine, check, activation, dtype):
    def work(place):
        for shape in [(5, size, *inner) for size in SIZES for inner in [(), (3,), (49,)]] + [
            (67, 3),
            (3, 131),
        ]:
            layer = mp.BatchNorm(shape[1], activation=activation, dtype=dtype)
            x, dy = place(values(shape), dtype), place(values(shape, 1), dtype)
            for use_global_stats in False, True:
                y, tape = layer.forward(x, use_global_stats=use_global_stats)
                g = layer.backward(tape, dy)
                yield from (layer(x), y, g.input, g.params)

    check(work)
