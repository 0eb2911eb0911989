"""Layer norm in recurrent layers: its parameters, the rows on which it is easily wrong, and storage."""

import copy
import pickle

import capi
import numpy as np
import pytest
from reference import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Problem,
    assert_all_close,
    assert_all_equal,
    weight_shapes,
)
from support import assert_close

import mklpack as mp

each_cell = pytest.mark.parametrize("cell", ["rnn", "lstm", "lstm-projection", "gru"])


def check(problem):
    """Outputs against the NumPy loop, and gradients against autograd."""
    pytest.importorskip("torch")
    from autograd_reference import answers

    wanted = answers(problem)[1]
    for dtype, tolerance in OUTPUT_TOLERANCE.items():
        outputs, gradients = problem.train(problem.layer(dtype))
        assert_all_close(outputs, problem.expected, tolerance)
        assert_all_close(gradients, wanted, GRADIENT_TOLERANCE[dtype])


@each_cell
@pytest.mark.parametrize("inputs", [5, None])
@pytest.mark.parametrize("bias", [True, False])
def test_the_parameters_and_their_first_values(cell, inputs, bias):
    problem = Problem.of(cell, inputs, layer_norm=True, num_layers=2, bidirectional=True, bias=bias)
    arrays = getattr(mp, problem.kind)(**problem.options).state_dict()
    assert {name: a.shape for name, a in arrays.items()} == weight_shapes(problem.kind, problem.options)
    assert all((a == 1).all() for name, a in arrays.items() if name.startswith("gain_"))
    assert not any(a.any() for name, a in arrays.items() if name.startswith("bias_cell"))


@each_cell
def test_a_zero_state_and_a_zero_input(engine, cell):
    problem = Problem.of(cell, hidden=19, lengths=[2, 1], layer_norm=True)
    for array in problem.data.values():
        array[...] = 0
    check(problem)


@pytest.mark.parametrize("cell", ["rnn", "lstm", "gru"])
def test_one_unit(engine, cell):
    check(Problem.of(cell, hidden=1, lengths=[2, 1], layer_norm=True))


@each_cell
@pytest.mark.parametrize("spread", [0, 1], ids=["constant", "varied"])
@pytest.mark.parametrize("offset", [3, -(2**20)])
def test_products_with_an_offset(engine, cell, spread, offset):
    """Small whole numbers keep both products exact, so that any error is the norm's."""
    problem = Problem.of(cell, hidden=19, lengths=[1, 1], layer_norm=True)
    for weight, operand in ("weight_ih_l0", "x"), ("weight_hh_l0", "h"):
        w, a = problem.weights[weight], problem.data[operand]
        w[...], a[...] = spread * np.round(9 * w), np.round(2 * a)
        w[:, 0], a[..., 0] = offset, 1
    for dtype, tolerance in OUTPUT_TOLERANCE.items():
        outputs, gradients = problem.train(problem.layer(dtype))
        assert_all_close(outputs, problem.expected, tolerance)
        if not spread:
            assert not gradients["gain_ih_l0"].any() and not gradients["gain_hh_l0"].any()
    # The gradients of x and h are sums of the offset times numbers that cancel, and so have no digits.
    exact = problem.train(problem.layer("float64"))[1]
    gradients = problem.train(problem.layer())[1]
    for name in problem.weights:
        assert_close(gradients[name], exact[name], GRADIENT_TOLERANCE["float32"])


@pytest.mark.parametrize("spread", [0, 1], ids=["constant", "varied"])
def test_a_cell_state_with_an_offset(engine, spread):
    problem = Problem.of("lstm", hidden=19, lengths=[2, 2], layer_norm=True)
    problem.weights["bias_ih_l0"][:38] = np.repeat([-100, 100], 19)  # the gates keep c as it is
    problem.data["c"][...] = 2**20 + spread * np.round(9 * problem.data["c"])
    for dtype, tolerance in OUTPUT_TOLERANCE.items():
        assert_close(problem.infer(problem.layer(dtype))["y"], problem.expected["y"], tolerance)


def test_the_cells_that_are_returned_are_not_normalised(engine):
    problem = Problem.of("lstm", layer_norm=True, bidirectional=True)
    cells = problem.layer()(problem.x, problem.state, lengths=problem.lengths, return_cells=True)[2]
    assert_close(cells, problem.reference()["cells"], OUTPUT_TOLERANCE["float32"])


@each_cell
@pytest.mark.parametrize("precision", [None, "int16", "bfloat16", "int8"])
def test_files_pickles_and_copies(tmp_path, cell, precision):
    problem = Problem.of(cell, layer_norm=True, recurrent_dropout=0.25, num_layers=2)
    layer = problem.layer().quantize(precision) if precision else problem.layer()
    mp.save(tmp_path / "layer", layer)
    for twin in mp.load(tmp_path / "layer"), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert (twin.layer_norm, twin.recurrent_dropout) == (True, 0.25)
        assert_all_equal(problem.infer(twin), problem.infer(layer))


@each_cell
@pytest.mark.parametrize("dtype", OUTPUT_TOLERANCE)
def test_streams_step_by_step_from_python_and_cython(engine, cell, dtype):
    problem = Problem.of(
        cell, hidden=19, lengths=[4] * 3, layer_norm=True, recurrent_dropout=0.5, num_layers=2
    )
    for name in problem.data.keys() - {"x"}:
        problem.data[name][...] = 0
    layer, x, want = problem.layer(dtype), problem.x.astype(dtype), problem.expected["y"]
    stream, y = layer.stream(3), np.full(want.shape, np.nan, dtype)
    assert_close([stream.step(frame) for frame in x], want, OUTPUT_TOLERANCE[dtype])
    with capi.stream(layer, 3) as s:
        capi.call("stream_step", dtype, s, x[0], capi.ld(x), y[0], capi.ld(y))
        capi.call("stream_run", dtype, s, x[1:], 3, capi.ld(x), y[1:], capi.ld(y))
    assert_close(y, want, OUTPUT_TOLERANCE[dtype])


def test_it_is_refused_with_a_reset_first_gru():
    with pytest.raises(ValueError, match=r"layer_norm.*reset_after"):
        mp.GRU(3, 4, layer_norm=True, reset_after=False)
