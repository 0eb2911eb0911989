"""Bad arguments to a recurrent layer raise an error that names them."""

import numpy as np
import pytest
from reference import Problem, assert_all_equal

import mklpack as mp

KINDS = [mp.RNN, mp.LSTM, mp.GRU]
PROBLEM = Problem.of("lstm-projection", lengths=[4, 2], num_layers=2)
X, (H, C), DY = PROBLEM.x, PROBLEM.state, PROBLEM.dy
ROWS = X.reshape(8, 5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"input_size": 0}, ValueError),
        ({"input_size": -1}, ValueError),
        ({"input_size": 2.5}, TypeError),
        ({"hidden_size": 0}, ValueError),
        ({"hidden_size": None}, TypeError),
        ({"hidden_size": "4"}, TypeError),
        ({"num_layers": 0}, ValueError),
        ({"dropout": -0.1}, ValueError),
        ({"dropout": 1.1}, ValueError),
        ({"dropout": np.nan}, ValueError),
        ({"clip": 0}, ValueError),
        ({"clip": -1.0}, ValueError),
        ({"clip": np.nan}, ValueError),
        ({"reverse": True, "bidirectional": True}, ValueError),
    ],
    ids=str,
)
def test_bad_option(kind, options, error):
    with pytest.raises(error, match=next(iter(options))):
        kind(**{"input_size": 3, "hidden_size": 4, **options})


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (mp.LSTM, {"proj_size": -1}, "proj_size"),
        (mp.LSTM, {"proj_size": 4}, "proj_size"),
        (mp.LSTM, {"activations": ("sigmoid", "tanh")}, "activations"),
        (mp.LSTM, {"activations": ("sigmoid", "tanh", "swoosh")}, "swoosh"),
        (mp.GRU, {"activations": ("sigmoid", "tanh", "tanh")}, "activations"),
        (mp.GRU, {"activations": "tanh"}, "activations"),
        (mp.GRU, {"activations": ("softmax", "tanh")}, "softmax"),
        (mp.RNN, {"nonlinearity": "swoosh"}, "nonlinearity"),
        (mp.RNN, {"nonlinearity": "log_softmax"}, "log_softmax"),
        (mp.RNN, {"nonlinearity": ("elu", {"gamma": 1.0})}, "gamma"),
        (mp.RNN, {"nonlinearity": ("gelu", {"approximate": "roughly"})}, "approximate"),
    ],
    ids=str,
)
def test_bad_option_of_one_kind(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(3, 4, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", [(4, 2**40), (2**62, 4), (4, 2**70)], ids=str)
def test_impossible_size(kind, sizes):
    with pytest.raises((ValueError, MemoryError)):
        kind(*sizes)


BAD_CALLS = {
    "x-features": ({"x": X[..., :4]}, ValueError, r"\bx\b.*5.*4"),
    "x-scalar": ({"x": 1.0}, ValueError, r"\bx\b"),
    "x-one-axis": ({"x": X[0, 0]}, ValueError, r"\bx\b"),
    "x-four-axes": ({"x": X[None]}, ValueError, r"\bx\b"),
    "x-complex": ({"x": X + 0j}, TypeError, r"\bx\b"),
    "x-text": ({"x": X.astype(str)}, TypeError, r"\bx\b"),
    "x-objects": ({"x": X.astype(object)}, TypeError, r"\bx\b"),
    "state-layers": ({"state": (H[:1], C)}, ValueError, r"state.*\(2, 2, 3\).*\(1, 2, 3\)"),
    "state-batch": ({"state": (H, C[:, :1])}, ValueError, r"state.*\(2, 2, 7\).*\(2, 1, 7\)"),
    "state-swapped": ({"state": (C, H)}, ValueError, "state"),
    "state-without-batch": ({"state": (H[:, 0], C[:, 0])}, ValueError, "state"),
    "state-with-batch": ({"x": X[:, 0], "state": (H[:, :1], C[:, :1])}, ValueError, "state"),
    "state-not-a-pair": ({"state": H}, (ValueError, TypeError), "state"),
    "state-of-three": ({"state": (H, C, C)}, (ValueError, TypeError), "state"),
    "state-complex": ({"state": (H + 0j, C)}, TypeError, "state"),
    "lengths-count": ({"lengths": [4]}, ValueError, "lengths"),
    "lengths-long": ({"lengths": [5, 1]}, ValueError, "lengths"),
    "lengths-negative": ({"lengths": [-1, 1]}, ValueError, "lengths"),
    "lengths-wrap-32": ({"lengths": [2**32 + 1, 1]}, ValueError, "lengths"),
    "lengths-wrap-64": ({"lengths": np.array([2**64 - 1, 1], np.uint64)}, ValueError, "lengths"),
    "lengths-two-axes": ({"lengths": [[4, 2]]}, ValueError, "lengths"),
    "lengths-fractions": ({"lengths": [1.5, 2]}, ValueError, "lengths"),
    "lengths-and-offsets": ({"x": ROWS, "lengths": [4, 4], "offsets": [0, 4, 8]}, ValueError, "offsets"),
    "offsets-first": ({"x": ROWS, "offsets": [1, 4, 8]}, ValueError, "offsets"),
    "offsets-short": ({"x": ROWS, "offsets": [0, 4, 7]}, ValueError, "offsets"),
    "offsets-long": ({"x": ROWS, "offsets": [0, 4, 9]}, ValueError, "offsets"),
    "offsets-decreasing": ({"x": ROWS, "offsets": [0, 9, 8]}, ValueError, "offsets"),
    "offsets-unsigned": ({"x": ROWS, "offsets": np.array([0, 9, 8], np.uint64)}, ValueError, "offsets"),
    "offsets-wrap": ({"x": ROWS, "offsets": [0, 2**63 - 1, -(2**63) + 9, 8]}, ValueError, "offsets"),
    "offsets-empty": ({"x": ROWS, "offsets": []}, ValueError, "offsets"),
    "offsets-two-axes": ({"x": ROWS, "offsets": [[0, 8]]}, ValueError, "offsets"),
    "offsets-fractions": ({"x": ROWS, "offsets": [0, 3.5, 8]}, ValueError, "offsets"),
    "offsets-padded-x": ({"offsets": [0, 2, 4]}, ValueError, r"\bx\b"),
    "offsets-state": ({"x": ROWS, "offsets": [0, 8], "state": (H, C)}, ValueError, "state"),
}


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_call_raises_and_draws_no_dropout(arguments, error, message):
    layer, untouched = (PROBLEM.layer(dropout=0.5, rng=0) for _ in range(2))
    for call in (layer, layer.forward):
        with pytest.raises(error, match=message):
            call(**{"x": X, **arguments})
    assert_all_equal(PROBLEM.train(layer)[0], PROBLEM.train(untouched)[0])


@pytest.mark.parametrize("kind", [mp.RNN, mp.GRU])
@pytest.mark.parametrize("shape", [(), (7,), (2, 7), (1, 1, 7), (1, 2, 8), (2, 1, 7), (2, 1, 2, 7)], ids=str)
def test_state_of_the_wrong_shape(kind, shape):
    with pytest.raises(ValueError, match="state"):
        kind(5, 7)(X, np.zeros(shape))


@pytest.mark.parametrize("kind", [mp.LSTM, mp.GRU])
def test_projected_input_needs_every_gate(kind):
    with pytest.raises(ValueError, match=r"\bx\b"):
        kind(None, 5)(X)


@pytest.mark.parametrize("kind", [mp.RNN, mp.GRU])
def test_only_an_lstm_has_cells(kind):
    with pytest.raises((TypeError, ValueError), match="return_cells"):
        kind(5, 7)(X, return_cells=True)


@pytest.mark.parametrize(
    ("dy", "dstate", "message"),
    [
        (DY[:3], None, "dy"),
        (DY.swapaxes(0, 1), None, "dy"),
        (DY.reshape(8, 3), None, "dy"),
        (DY, (H[:1], C), "dstate"),
        (DY, (None, H), "dstate"),
    ],
    ids=["steps", "transposed", "flattened", "h", "c"],
)
def test_bad_gradient(dy, dstate, message):
    layer = PROBLEM.layer()
    with pytest.raises(ValueError, match=message):
        layer.backward(layer.forward(X)[1], dy, dstate)
