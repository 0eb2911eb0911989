"""The precision of a stack's first input product."""

import copy
import pickle

import numpy as np
import pytest
from reference import CELLS, Problem, assert_all_close, outputs_of
from support import assert_close

import mklpack as mp

PRECISIONS = ["int16", "bfloat16", "int8"]
X = np.random.default_rng(0).standard_normal((5, 3, 21), np.float32)
each_precision = pytest.mark.parametrize("precision", PRECISIONS)
each_input_precision = pytest.mark.parametrize("first", ["float32", *PRECISIONS])


@pytest.mark.parametrize(
    ("precision", "default"), [("int16", "float32"), ("bfloat16", "bfloat16"), ("int8", "int16")]
)
def test_the_defaults(precision, default):
    layer = mp.GRU(21, 9, rng=0)
    quantized = layer.quantize(precision)
    assert (layer.input_precision, quantized.input_precision) == (None, default)
    assert repr(quantized).endswith(f"precision={precision!r}, input_precision={default!r})")
    np.testing.assert_array_equal(quantized(X)[0], layer.quantize(precision, input_precision=default)(X)[0])


@each_precision
@each_input_precision
def test_it_is_that_of_the_first_product_alone(engine, precision, first):
    """The same as a Linear in that precision, in front of a stack that takes its input projected."""
    layer = mp.LSTM(21, 19, num_layers=2, rng=0)
    weights = layer.state_dict()
    front, rest = mp.Linear(21, 4 * 19, bias=False), mp.LSTM(None, 19, num_layers=2)
    front.load_state_dict({"weight": weights.pop("weight_ih_l0")})
    rest.load_state_dict(weights)
    want = rest.quantize(precision)((front if first == "float32" else front.quantize(first))(X))[0]
    quantized = layer.quantize(precision, input_precision=first)
    stream = quantized.stream(3)
    assert_close(quantized(X)[0], want, 1e-6)
    assert_close(np.stack([stream.step(X[0]), *stream.run(X[1:])]), want, 1e-6)


@pytest.mark.parametrize("cell", CELLS)
@each_input_precision
def test_ragged_batches_in_both_directions(engine, cell, first):
    problem = Problem.of(cell, inputs=37, hidden=19, num_layers=2, bidirectional=True)
    layer = problem.layer().quantize("int16", input_precision=first)
    got = outputs_of(layer(problem.x, problem.state, lengths=problem.lengths))
    assert_all_close(got, problem.expected, {"bfloat16": 1e-2, "int8": 3e-2}.get(first, 3e-4))


@pytest.mark.parametrize(("precision", "loudness"), [("int16", 1e6), ("int8", 100)])
def test_by_default_a_loud_feature_does_not_drown_the_rest_in_either_direction(engine, precision, loudness):
    layer, x = mp.GRU(21, 19, bidirectional=True, rng=0), X.copy()
    x[..., 0] = loudness
    with layer.edit() as weights:
        weights["weight_ih_l0"][:, 0] = weights["weight_ih_l0_reverse"][:, 0] = 0
    default, throughout = (layer.quantize(precision, input_precision=first) for first in (None, precision))
    assert_close(default(x)[0], layer(x)[0], 1e-2)
    assert np.abs(throughout(x)[0] - layer(x)[0]).max() > 5e-2


@each_precision
@each_input_precision
def test_copies_and_files_carry_it(tmp_path, precision, first):
    layer = mp.LSTM(21, 9, rng=0).quantize(precision, input_precision=first)
    mp.save(tmp_path / "layer", layer)
    for twin in (mp.load(tmp_path / "layer"), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert (twin.precision, twin.input_precision) == (precision, first)
        np.testing.assert_array_equal(twin(X)[0], layer(X)[0])


def test_a_projected_input_has_none():
    assert mp.RNN(None, 4).quantize("int8", input_precision="float32").input_precision is None


@pytest.mark.parametrize("inputs", [3, None])
@pytest.mark.parametrize("first", ["int4", "float64", "", 16, False])
def test_a_bad_one_is_refused(inputs, first):
    with pytest.raises(ValueError, match="input_precision must be one of"):
        mp.GRU(inputs, 3).quantize("int8", input_precision=first)


def test_it_cannot_be_set_or_stand_alone():
    layer = mp.GRU(3, 3)
    with pytest.raises(AttributeError, match="fixed"):
        layer.quantize("int8").input_precision = "int8"
    state = layer.__getstate__()
    state["config"]["input_precision"] = "int8"
    with pytest.raises(ValueError, match="input_precision must be float32 or None"):
        mp.GRU.__new__(mp.GRU).__setstate__(state)


def test_an_int8_input_product_has_int8s_limit():
    assert mp.RNN(2**17 + 1, 1).quantize("int16", input_precision="int8").input_precision == "int16"
