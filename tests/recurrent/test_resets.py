"""Resets as a wall between episodes, and their checks. test_mixtures.py has their numbers."""

import numpy as np
import pytest
from reference import CELLS, Problem, assert_all_close, gradients_of, named, outputs_of, state_of

import mklpack as mp

STEPS, CUT = 5, 2


def problem_of(cell, plain):
    options = {} if plain else {"recurrent_dropout": 0.3, "layer_norm": cell != "gru-reset-first"}
    return Problem.of(cell, hidden=19, lengths=[STEPS] * 3, num_layers=2, **options)


def train(layer, data, cotangents, resets=None):
    result, tape = layer.forward(data["x"], state_of(data) if "h" in data else None, resets=resets, rng=0)
    dstate = state_of(cotangents) if "h" in cotangents else None
    return outputs_of(result), gradients_of(layer.backward(tape, cotangents["y"], dstate))


def at_step(step):
    return np.broadcast_to(np.arange(STEPS)[:, None] == step, (STEPS, 3))


def each_problem(test):
    test = pytest.mark.parametrize("plain", [True, False], ids=["plain", "norm+dropout"])(test)
    return pytest.mark.parametrize("cell", CELLS)(test)


@each_problem
def test_nothing_passes_forward_through_a_reset(engine, cell, plain):
    problem = problem_of(cell, plain)
    layer, x = problem.layer(), problem.x.copy()
    x[:CUT] = np.array([np.nan, np.inf, -np.inf])[:, None]
    outputs, gradients = train(layer, problem.data | {"x": x}, problem.cotangents, at_step(CUT))
    alone, wanted = train(layer, {"x": x[CUT:]}, problem.cotangents | {"y": problem.dy[CUT:]})
    assert_all_close(outputs | {"y": outputs["y"][CUT:]}, alone, 1e-5)
    assert_all_close({"x": gradients["x"][CUT:]}, {"x": wanted["x"]}, 1e-4)


@each_problem
def test_nothing_passes_back_through_a_reset(engine, cell, plain):
    problem = problem_of(cell, plain)
    layer, dy = problem.layer(), problem.dy.copy()
    dy[CUT:] = np.array([np.nan, np.inf, 1])[:, None]
    got = train(layer, problem.data, problem.cotangents | {"y": dy}, at_step(CUT))[1]
    wanted = train(layer, problem.data | {"x": problem.x[:CUT]}, {"y": dy[:CUT]})[1]
    got["x"] = got["x"][:CUT]
    assert_all_close(*({name: each[name] for name in problem.data} for each in (got, wanted)), 1e-4)


@each_problem
def test_a_reset_at_the_first_step_hides_the_initial_state(engine, cell, plain):
    problem = problem_of(cell, plain)
    layer, spoilt = problem.layer(), {name: np.nan * a for name, a in named(problem.state).items()}
    outputs, gradients = train(layer, problem.data | spoilt, problem.cotangents, at_step(0))
    fresh, wanted = train(layer, {"x": problem.x}, problem.cotangents)
    assert_all_close(outputs, fresh, 1e-5)
    assert_all_close(gradients, wanted | {name: 0 * wanted[name] for name in spoilt}, 1e-4)


def test_a_tape_keeps_its_own_resets():
    problem, resets = problem_of("lstm", True), at_step(CUT).copy()
    layer = problem.layer()
    tape = layer.forward(problem.x, resets=resets)[1]
    before = gradients_of(layer.backward(tape, problem.dy))
    resets[...] = ~resets
    assert_all_close(gradients_of(layer.backward(tape, problem.dy)), before, 0)


def test_resets_may_be_zeros_and_ones_in_any_memory_order():
    problem, resets = problem_of("gru", True), np.random.default_rng(0).random((STEPS, 3)) < 0.4
    layer = problem.layer()
    want = outputs_of(layer(problem.x, problem.state, resets=resets))
    for given in resets.tolist(), resets.astype(float), np.asfortranarray(resets), resets[::-1].copy()[::-1]:
        assert_all_close(outputs_of(layer(problem.x, problem.state, resets=given)), want, 0)
        assert_all_close(
            {"y": layer.stream(3, problem.state).run(problem.x, resets=given)}, {"y": want["y"]}, 1e-6
        )


@pytest.mark.parametrize(
    "resets",
    [
        True,
        np.ones(4, bool),
        np.ones((2, 4), bool),
        np.ones((4, 2, 1), bool),
        np.full((4, 2), 0.5),
        [["a"] * 2] * 4,
    ],
    ids=["scalar", "no-batch", "transposed", "features", "fractions", "text"],
)
def test_bad_resets_are_refused(resets):
    layer, x = mp.LSTM(3, 5), np.ones((4, 2, 3))
    stream = layer.stream(2)
    for call in layer, layer.forward, stream.run:
        with pytest.raises((TypeError, ValueError), match="resets"):
            call(x, resets=resets)
    assert not np.any(stream.state)


@pytest.mark.parametrize("option", ["reverse", "bidirectional"])
def test_resets_are_refused_backwards_in_time(option):
    layer = mp.GRU(3, 5, **{option: True})
    for call in layer, layer.forward:
        with pytest.raises(ValueError, match=f"resets.*{option}"):
            call(np.ones((4, 2, 3)), resets=np.zeros((4, 2), bool))
