"""The masks of recurrent dropout. test_mixtures.py checks what the cells do with them."""

import numpy as np
import pytest
from reference import Problem, assert_all_close, assert_all_equal

import mklpack as mp

LAYERS, N, H = 2, 300, 67


def probe(p, **options):
    """Each layer and direction only multiplies its state by its mask."""
    options |= {"nonlinearity": "identity", "bias": False, "bidirectional": True}
    layer = mp.RNN(1, H, LAYERS, recurrent_dropout=p, **options)
    layer.load_state_dict(
        {name: np.eye(H) if "_hh" in name else 0 * a for name, a in layer.state_dict().items()}
    )
    return layer


def masks(layer, steps=1, **keywords):
    """(layers * directions, N, H): the product of each step's masks."""
    return layer.forward(np.zeros((steps, N, 1)), np.ones((2 * LAYERS, N, H)), **keywords)[0][1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("p", [0.1, 0.5, 0.8])
def test_masks_drop_their_share_and_are_independent(engine, p, dtype):
    drawn = masks(probe(p, dtype=dtype), rng=0)
    np.testing.assert_allclose(np.unique(drawn), [0, 1 / (1 - p)], rtol=1e-6)
    scores = ((drawn == 0) - p) / np.sqrt(p * (1 - p))  # of mean 0 and variance 1, as are their products
    for axis in range(3):
        means = np.moveaxis(scores, axis, 0).reshape(scores.shape[axis], -1).mean(axis=1)
        assert np.abs(means).max() < 5 / np.sqrt(scores.size / len(means))
        for shift in 1, 2, 16 * (axis > 0) + 1:
            assert abs(np.mean(scores * np.roll(scores, shift, axis))) < 7 / np.sqrt(scores.size)


def test_a_sequence_has_one_mask_for_all_its_steps(engine, threads):
    layer, lengths = probe(0.5), np.arange(N) % 5
    wanted = masks(layer, rng=3) ** lengths[:, None]
    np.testing.assert_array_equal(masks(layer, 4, lengths=lengths, rng=3), wanted)


def test_masks_follow_the_generator():
    layer, twin = probe(0.5, rng=1), probe(0.5, rng=1)
    first = masks(layer)
    assert np.array_equal(first, masks(twin))
    assert not np.array_equal(first, masks(layer))
    assert not np.array_equal(masks(layer, rng=1), masks(layer, rng=2))


def test_a_rate_of_one_cuts_the_state_off_from_the_weights(engine):
    problem = Problem.of("gru", recurrent_dropout=1.0)
    outputs, gradients = problem.train(problem.layer())
    want = problem.reference({"weight_hh_l0": 0 * problem.weights["weight_hh_l0"]})
    assert_all_close(outputs, want, 1e-5)
    assert not gradients["weight_hh_l0"].any()


def test_inference_has_no_masks(native):
    problem = Problem.of("lstm", num_layers=2)
    assert_all_equal(problem.infer(problem.layer(recurrent_dropout=0.5)), problem.infer(problem.layer()))


@pytest.mark.parametrize("rate", [-0.1, 1.5, float("nan"), "0.5", None])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises((TypeError, ValueError), match="recurrent_dropout"):
        mp.LSTM(3, 4, recurrent_dropout=rate)
