"""The options that PyTorch lacks, against the reference and its finite differences."""

import functools

import numpy as np
import pytest
from reference import (
    ACTIVATIONS,
    CELLS,
    DIFFERENCE_TOLERANCE,
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Problem,
    assert_all_close,
    assert_all_equal,
    assert_slopes,
    central_difference,
    outputs_of,
    random_slopes,
    run,
    sigmoid,
    state_of,
)
from support import assert_close

import mklpack as mp

OPTIONS = {
    "plain": {},
    "reverse": {"reverse": True, "num_layers": 2},
    "no-bias": {"bias": False},
    "clip": {"clip": 0.4},
    "projected-input": {"inputs": None},
    "projected-input-stacked": {"inputs": None, "num_layers": 2, "bidirectional": True, "lengths": [2, 3]},
    "projected-input-no-bias": {"inputs": None, "bias": False, "reverse": True},
    "17": {"inputs": 65, "hidden": 17, "lengths": [1, 2] * 7, "clip": 0.9},
    "65": {"inputs": 1, "hidden": 65, "lengths": [2, 3], "bidirectional": True},
}
PROBLEMS = {
    f"{cell}-{name}": Problem.of(cell, **options) for cell in CELLS for name, options in OPTIONS.items()
}
for cell in ("lstm-peepholes", "gru-reset-first"):
    PROBLEMS[f"{cell}-1"] = Problem.of(cell, 1, 1)
    PROBLEMS[f"{cell}-333"] = Problem.of(cell, 3, 333, [2, 1])
    PROBLEMS[f"{cell}-long"] = Problem.of(cell, 3, 5, [130, 70])
PROBLEMS["lstm-everything"] = Problem.of(
    "lstm-peepholes",
    None,
    19,
    [2, 0, 3],
    num_layers=2,
    bidirectional=True,
    proj_size=17,
    clip=0.8,
    activations=(("hard_sigmoid", {"alpha": 0.9}), "elu", "softplus"),
)


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_option(engine, problem):
    problem.check()


SPECS = {name: name for name in ACTIVATIONS} | {
    "leaky_relu-alpha": ("leaky_relu", {"alpha": 0.3}),
    # With a negative alpha the output's sign no longer tells which side the input was on.
    "leaky_relu-negative": ("leaky_relu", {"alpha": -0.5}),
    "elu-alpha": ("elu", {"alpha": 0.6}),
    "hard_sigmoid-steep": ("hard_sigmoid", {"alpha": 0.8, "beta": 0.4}),
    "gelu-tanh": ("gelu", {"approximate": "tanh"}),
}


@functools.cache
def problems_with(name):
    """The activation in each place where a cell has one."""
    spec = SPECS[name]
    make = functools.partial(Problem.of, inputs=2, hidden=9, lengths=[1, 3], positive=name == "sqrt")
    return [
        make("rnn", nonlinearity=spec),
        make("rnn", nonlinearity=spec, clip=0.5),
        make("lstm", activations=(spec, "tanh", "tanh")),
        make("lstm", activations=("sigmoid", spec, "tanh")),
        make("lstm", activations=("sigmoid", "tanh", spec)),
        make("lstm-peepholes", activations=(spec, spec, spec), clip=0.5),
        make("gru", activations=(spec, "tanh")),
        make("gru", activations=("sigmoid", spec)),
        make("gru-reset-first", activations=(spec, spec)),
    ]


@pytest.mark.parametrize("name", SPECS)
def test_activation_in_every_place(engine, name):
    for problem in problems_with(name):
        problem.check()


@functools.cache
def every_difference(cell):
    problem = Problem.of(cell, 3, 2, [1, 2], num_layers=3, bidirectional=True)
    gradients = {}
    for name, array in problem.arrays.items():
        slope = functools.partial(
            central_difference, problem.reference, problem.arrays, problem.cotangents, name
        )
        units = np.eye(array.size).reshape(-1, *array.shape)
        gradients[name] = np.reshape([slope(unit) for unit in units], array.shape)
    return problem, gradients


@pytest.mark.parametrize("cell", ["rnn", "lstm", "gru"])
def test_every_gradient_element_of_three_bidirectional_layers(engine, cell):
    problem, want = every_difference(cell)
    assert_all_close(problem.train(problem.layer("float64"))[1], want, DIFFERENCE_TOLERANCE)


def test_bidirectional_relu_rnn_by_hand(engine):
    layer = mp.RNN(1, 1, nonlinearity="relu", bias=False, bidirectional=True)
    layer.load_state_dict({name: [[1]] for name in layer.state_dict()})
    y, h = layer([[0], [0], [1], [1]])
    assert y.T.tolist() == [[0, 0, 1, 2], [2, 2, 2, 1]]
    assert h.tolist() == [[2], [2]]


def test_peephole_order_by_hand(engine):
    layer = mp.LSTM(1, 1, peepholes=True, dtype="float64")
    with layer.edit() as p:
        for array in p.values():
            array[...] = 0
        p["bias_ih_l0"][2] = 1
        p["weight_peephole_l0"][:, 0] = [1, 3, 2]
    _, (h, c) = layer([[0.0]], (None, [[1.0]]))
    want = sigmoid(3.0) + sigmoid(1.0) * np.tanh(1.0)
    assert c.item() == pytest.approx(want, abs=1e-12)
    assert h.item() == pytest.approx(sigmoid(2 * want) * np.tanh(want), abs=1e-12)


def test_clip_leaves_the_cell_state_alone(engine):
    layer = mp.LSTM(None, 1, bias=False, clip=1.0, activations=("identity",) * 3)
    layer.load_state_dict({"weight_hh_l0": np.zeros((4, 1))})
    y, (_, c) = layer(np.full((3, 4), 9.0), (None, [[50.0]]))
    assert y.ravel().tolist() == [51, 52, 53]
    assert c.item() == 53


@pytest.mark.parametrize("cell", CELLS)
def test_clip_keeps_nan(engine, cell):
    y, _ = Problem.of(cell, clip=1.0).layer()(np.full((1, 5), np.nan))
    assert np.isnan(y).all()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("hidden", "lengths"),
    [
        (32, [1]),
        (32, [120, 7, 300, 73]),
        (64, [5] * 20),
        (128, [1] * 31 + [9, 30]),
        (256, [4, 1, 11]),
        (512, [1]),
        (512, [10, 40] * 10),
    ],
    ids=lambda value: f"{sum(value)}rows" if isinstance(value, list) else str(value),
)
def test_relu_rnn_on_projected_input_with_changing_weights(engine, hidden, lengths, reverse):
    options = {"input_size": None, "hidden_size": hidden, "nonlinearity": "relu", "reverse": reverse}
    layer = mp.RNN(**options, rng=0)
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *lengths])
    for _ in range(2):
        with layer.edit() as p:
            p["weight_hh_l0"] = rng.uniform(-1, 1, (hidden, hidden)) / np.sqrt(hidden)
        x = rng.standard_normal((offsets[-1], hidden), dtype=np.float32)
        arrays = {name: a.astype(np.float64) for name, a in layer.state_dict().items()}
        arrays["h"] = np.zeros((1, 1, hidden))
        want = [run("RNN", options, arrays | {"x": s[:, None]}, [len(s)]) for s in np.split(x, offsets[1:-1])]
        y, h = layer(x, offsets=offsets)
        assert_close(y, np.concatenate([one["y"][:, 0] for one in want]), 1e-5)
        assert_close(h, np.concatenate([one["h"] for one in want], axis=1), 1e-5)


@pytest.mark.parametrize("dtype", OUTPUT_TOLERANCE)
@pytest.mark.parametrize(
    "options",
    [{}, {"reverse": True}, {"num_layers": 2, "bidirectional": True, "proj_size": 3, "peepholes": True}],
    ids=["plain", "reverse", "everything"],
)
def test_return_cells(engine, options, dtype):
    problem = Problem.of("lstm", hidden=19, **options)
    *result, cells = problem.layer(dtype)(
        problem.x, problem.state, lengths=problem.lengths, return_cells=True
    )
    assert_all_close(outputs_of(result) | {"cells": cells}, problem.reference(), OUTPUT_TOLERANCE[dtype])
    assert not cells[~problem.live].any()


def test_cells_are_laid_out_as_the_output(engine):
    problem = Problem.of("lstm", lengths=[3, 3], bidirectional=True)
    want, by_sequence = problem.reference()["cells"].swapaxes(0, 1), problem.x.swapaxes(0, 1)
    layer = problem.layer(batch_first=True)
    first = state_of({name: problem.data[name][:, 0] for name in "hc"})
    assert_close(layer(by_sequence, problem.state, return_cells=True)[2], want, 1e-5)
    assert_close(layer(by_sequence[0], first, return_cells=True)[2], want[0], 1e-5)
    cells = layer(np.vstack(by_sequence), problem.state, offsets=[0, 3, 6], return_cells=True)[2]
    assert_close(cells, np.vstack(want), 1e-5)


def dropout_mask(steps, lengths, width, dropout, seed, dtype="float64"):
    """The mask between two bidirectional layers, read off a network that makes ones and copies them."""
    probe = mp.RNN(1, width, 2, nonlinearity="identity", bidirectional=True, dropout=dropout, dtype=dtype)
    with probe.edit() as p:
        for array in p.values():
            array[...] = 0
        p["bias_ih_l0"][:] = p["bias_ih_l0_reverse"][:] = 1
        p["weight_ih_l1"], p["weight_ih_l1_reverse"] = np.split(np.eye(2 * width), 2)
    (mask, _), _ = probe.forward(np.zeros((steps, len(lengths), 1)), lengths=lengths, rng=seed)
    return mask


@pytest.mark.parametrize("dropout", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_scales_the_rest(engine, dropout):
    mask = dropout_mask(25, [25] * 20, 20, dropout, seed=0)
    dropped = mask == 0
    assert_close(mask[~dropped], np.full((~dropped).sum(), 1 / (1 - dropout)), 1e-10)
    five_sigma = 5 * 0.5 / np.sqrt(mask.size)
    assert dropped.mean() == pytest.approx(dropout, abs=five_sigma)
    for axis in range(3):
        assert (dropped & np.roll(dropped, 1, axis)).mean() == pytest.approx(dropout**2, abs=2 * five_sigma)


@pytest.mark.parametrize("dropout", [0.4, 1.0])
@pytest.mark.parametrize("cell", CELLS)
def test_dropout_agrees_with_the_reference_given_the_mask(engine, cell, dropout):
    problem = Problem.of(cell, lengths=[2, 0, 3], num_layers=2, bidirectional=True, dropout=dropout)
    for dtype, tolerance in OUTPUT_TOLERANCE.items():
        mask = dropout_mask(3, problem.lengths, problem.data["h"].shape[2], dropout, 7, dtype)
        want = problem.reference(mask=mask)
        want.pop("cells", None)
        assert_all_close(problem.train(problem.layer(dtype), rng=7)[0], want, tolerance)
    assert mask.any() == (dropout < 1)


@pytest.mark.parametrize("cell", CELLS)
def test_backward_uses_the_dropout_masks_of_forward(engine, cell):
    problem = Problem.of(cell, num_layers=3, bidirectional=True, dropout=0.4)
    layer = problem.layer("float64")
    gradients = problem.train(layer, rng=7)[1]

    def forward(arrays):
        layer.load_state_dict({name: arrays[name] for name in problem.weights})
        return outputs_of(layer.forward(arrays["x"], state_of(arrays), lengths=problem.lengths, rng=7)[0])

    assert_slopes(gradients, random_slopes(forward, problem.arrays, problem.cotangents))
    assert_all_close(problem.train(problem.layer(), rng=7)[1], gradients, GRADIENT_TOLERANCE["float32"])


def test_dropout_spares_inference_and_the_last_layer(engine):
    stacked, single = Problem.of("gru", num_layers=2, dropout=0.5), Problem.of("gru", dropout=0.5)
    assert_all_close(stacked.infer(stacked.layer()), stacked.expected, 1e-5)
    assert_all_close(single.train(single.layer())[0], single.expected, 1e-5)


def test_dropout_draws_from_the_given_generator_or_else_the_layers(engine):
    problem = Problem.of("gru", num_layers=2, dropout=0.5)
    layer, twin = problem.layer(rng=1), problem.layer(rng=1)
    seeded = problem.train(layer, rng=5)[0]
    assert_all_equal(problem.train(layer, rng=np.random.default_rng(5))[0], seeded)
    assert not np.array_equal(problem.train(layer, rng=6)[0]["y"], seeded["y"])
    problem.infer(layer)

    first = problem.train(layer)[0]
    assert_all_equal(problem.train(twin)[0], first)
    assert not np.array_equal(problem.train(layer)[0]["y"], first["y"])
