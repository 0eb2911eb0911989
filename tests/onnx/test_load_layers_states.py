"""A state or lengths that an ONNX file stores are never dropped in silence."""

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_models import N, make_model, random_feeds, random_weights, recurrent_node
from support import assert_close
from torch import nn
from versions import RECENT_REFERENCE

from mklpack.onnx import load_layers, load_states

STARTS = {
    "expand": lambda h, x: h.expand(-1, x.shape[1], -1).contiguous(),
    "repeat": lambda h, x: h.tanh().repeat(1, x.shape[1], 1),
    "add": lambda h, x: h + x.new_zeros(4, x.shape[1], 5),
}


class Model(nn.Module):
    def __init__(self, op, start):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.start = getattr(nn, op)(3, 5, 2, bidirectional=True), start
        self.h, self.c = nn.Parameter(torch.randn(4, 1, 5)), nn.Parameter(torch.randn(4, 1, 5))

    def forward(self, x):
        x = x.relu()  # so that the batch is not read off the input itself
        h, c = self.start(self.h, x), self.start(self.c, x)
        return self.rnn(x, (h, c) if h is not None and isinstance(self.rnn, nn.LSTM) else h)[0]


def exported(model, path, dynamic=True, dynamo=False):
    axes = (
        {"dynamic_shapes": [{1: "N"}]} if dynamo else {"dynamic_axes": {"x": {1: "N"}} if dynamic else None}
    )
    torch.onnx.export(
        model.eval(),
        (torch.ones(4, 2, 3),),
        path,
        input_names=["x"],
        dynamo=dynamo,
        verbose=False,
        **axes,
    )
    return path


@pytest.mark.parametrize(
    ("op", "start", "export"),
    [
        *[("LSTM", start, {}) for start in STARTS],
        ("GRU", "expand", {"dynamic": False}),
        ("RNN", "repeat", {}),
        ("LSTM", "expand", {"dynamo": True}),
    ],
    ids=str,
)
def test_a_learned_state_from_pytorch(op, start, export, tmp_path):
    model, x = Model(op, STARTS[start]), torch.rand(6, 7, 3)
    path = exported(model, tmp_path / "model.onnx", **export)
    y, states = x.numpy(), load_states(path, batch=7)
    for key, layer in load_layers(path).items():
        np.testing.assert_equal(layer(y, states[key]), layer(y))
        y, _ = layer(y)
    assert_close(y, model(x).detach().numpy(), 1e-5)


class Packed(Model):
    def forward(self, x):
        lengths = (x[:, :, 0] >= 0).sum(0)
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return self.rnn(packed, self.start(self.h, x))[1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_learned_state_of_a_batch_that_is_sorted_at_run_time(dynamic, tmp_path):
    model, x = Packed("GRU", STARTS["expand"]), torch.rand(6, 7, 3)
    path = exported(model, tmp_path / "model.onnx", dynamic)
    y = x.numpy()
    for layer in load_layers(path).values():
        y, h = layer(y)
    assert_close(h, model(x)[2:].detach().numpy(), 1e-5)


@pytest.mark.parametrize(
    "start",
    [lambda h, x: None, lambda h, x: x.new_zeros(4, x.shape[1], 5), lambda h, x: h * x[:, :, :1]],
    ids=["none", "zeros", "from the input"],
)
def test_other_states_are_the_callers_(start, tmp_path):
    path = exported(Model("LSTM", start), tmp_path / "model.onnx")
    assert load_states(path) == dict.fromkeys(load_layers(path))


@pytest.mark.parametrize("layout", [0, 1])
@RECENT_REFERENCE
def test_a_state_for_each_sequence_and_only_c(layout):
    feeds = random_feeds("LSTM", layout=layout)
    stored = random_weights("LSTM") | {"initial_c": feeds["initial_c"]}
    feeds = {"X": feeds["X"]}
    model = make_model([recurrent_node("LSTM", stored | feeds, layout=layout)], stored, feeds)
    layer = load_layers(model)["cell"]
    state = load_states(model, N)["cell"]
    assert state[0] is None
    want = ReferenceEvaluator(model).run(None, feeds)[0]
    assert_close(layer(feeds["X"], state)[0], want.squeeze(1 + layout), 1e-5)
    assert_close(layer(feeds["X"])[0], want.squeeze(1 + layout), 1e-5)
    with pytest.raises(ValueError, match=f"'cell'.*batch must be {N}"):
        load_states(model)


def test_a_state_that_cannot_be_evaluated():
    stored = random_weights("GRU") | {"raw": random_feeds("GRU")["initial_h"]}
    nodes = [helper.make_node("Erf", ["raw"], ["initial_h"]), recurrent_node("GRU", [*stored, "initial_h"])]
    with pytest.raises(ValueError, match=r"'cell'.*Erf"):
        load_layers(make_model(nodes, stored))
    with pytest.raises(ValueError, match=r"'cell'.*Erf"):
        load_states(make_model(nodes, stored))


def test_stored_lengths():
    stored = random_weights("GRU") | {"sequence_lens": np.int32([2, 4, 1])}
    layer = load_layers(make_model([recurrent_node("GRU", stored)], stored))["cell"]
    x = random_feeds("GRU")["X"]
    np.testing.assert_equal(layer(x), layer(x, lengths=[2, 4, 1]))
    assert not layer(x)[0][2:, 0].any()
    assert layer(x, lengths=[4, 4, 4])[0].all()
