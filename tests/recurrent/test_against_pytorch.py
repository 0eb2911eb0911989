"""Outputs, final states and every gradient against PyTorch in float64."""

import functools

import numpy as np
import pytest
from reference import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, Problem, assert_all_close, named, state_of

import mklpack as mp

torch = pytest.importorskip("torch")

RAGGED = [3, 6, 1, 6, 2, 4, 3]
VARIANTS = {
    "tanh": ("rnn", {}),
    "relu": ("rnn", {"nonlinearity": "relu"}),
    "lstm": ("lstm", {}),
    "projection": ("lstm-projection", {}),
    "gru": ("gru", {}),
}
# (inputs, hidden, lengths), options. 17, 65 and 333 are just past, or far from, a whole number of vectors.
SHAPES = {
    "one-step": ((1, 4, [1]), {}),
    "whole-tiles": ((32, 64, [3] * 12), {}),
    "17": ((65, 17, [2] * 17), {}),
    "65": ((17, 65, RAGGED), {}),
    "333-units": ((1, 333, [2, 3]), {}),
    "333-inputs": ((333, 5, [2, 3]), {}),
    "333-sequences": ((3, 5, [1, 2, 3] * 111), {}),
    "333-steps": ((3, 5, [333, 65]), {}),
    "no-bias": ((5, 9, RAGGED), {"bias": False, "num_layers": 2}),
    "bidirectional": ((5, 17, [4] * 3), {"bidirectional": True}),
    "deep": ((6, 19, RAGGED), {"num_layers": 3, "bidirectional": True}),
}
PROBLEMS = {
    f"{variant}-{shape}": Problem.of(cell, *sizes, **cell_options, **options)
    for variant, (cell, cell_options) in VARIANTS.items()
    for shape, (sizes, options) in SHAPES.items()
}
PROBLEMS |= {f"{cell}-one-unit": Problem.of(cell, 1, 1, RAGGED) for cell in ("rnn", "lstm", "gru")}
PROBLEMS |= {f"projection-to-{p}": Problem.of("lstm", 9, 70, RAGGED, proj_size=p) for p in (1, 17, 65)}
each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


@functools.cache
def pytorch(problem):
    """The outputs and the gradients, named as `Problem.train` names them."""
    module = getattr(torch.nn, problem.kind)(**problem.options, dtype=torch.float64)
    module.load_state_dict({name: torch.tensor(a) for name, a in problem.weights.items()})
    data = {name: torch.tensor(a, requires_grad=True) for name, a in problem.data.items()}
    packed = torch.nn.utils.rnn.pack_padded_sequence(data["x"], problem.lengths, enforce_sorted=False)
    y, state = module(packed, state_of(data))
    outputs = {"y": torch.nn.utils.rnn.pad_packed_sequence(y)[0], **named(state)}
    sum((outputs[name] * torch.tensor(d)).sum() for name, d in problem.cotangents.items()).backward()
    leaves = data | dict(module.named_parameters())
    return (
        {name: t.detach().numpy() for name, t in outputs.items()},
        {name: t.grad.numpy() for name, t in leaves.items()},
    )


@each_problem
def test_layer_agrees_with_pytorch(engine, problem):
    want_outputs, want_gradients = pytorch(problem)
    for dtype in ("float32", "float64"):
        layer = problem.layer(dtype)
        outputs, gradients = problem.train(layer)
        assert_all_close(problem.infer(layer), want_outputs, OUTPUT_TOLERANCE[dtype])
        assert_all_close(outputs, want_outputs, OUTPUT_TOLERANCE[dtype])
        assert_all_close(gradients, want_gradients, GRADIENT_TOLERANCE[dtype])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_itself_agrees_with_pytorch(variant):
    problem = PROBLEMS[f"{variant}-deep"]
    assert_all_close(problem.expected, pytorch(problem)[0], 1e-13)


@pytest.mark.parametrize("variant", VARIANTS)
def test_state_dict_has_the_names_order_and_shapes_of_pytorch(variant):
    problem = PROBLEMS[f"{variant}-deep"]
    ours, theirs = (getattr(home, problem.kind)(**problem.options).state_dict() for home in (mp, torch.nn))
    assert [(name, a.shape) for name, a in ours.items()] == [(name, t.shape) for name, t in theirs.items()]


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_a_pytorch_state_dict_loads_as_it_is(engine, kind):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"encoder": getattr(torch.nn, kind)(4, 6, 2, batch_first=True)})
    layer = getattr(mp, kind)(4, 6, 2, batch_first=True)
    layer.load_state_dict(model.state_dict(), prefix="encoder.")
    x = torch.randn(3, 5, 4)
    with torch.no_grad():
        want = model["encoder"].double()(x.double())[0].numpy()
    assert_all_close({"y": layer(x)[0]}, {"y": want}, 1e-5)


def test_parameters_that_require_gradients_load_too():
    module, layer = torch.nn.GRU(3, 4), mp.GRU(3, 4)
    layer.load_state_dict(dict(module.named_parameters()))
    np.testing.assert_array_equal(layer.state_dict()["weight_hh_l0"], module.weight_hh_l0.detach().numpy())
