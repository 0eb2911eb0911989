"""Whatever a model says, load_layers returns layers with ONNX Runtime's numbers, or raises ValueError."""

import contextlib

import numpy as np
import onnx
from fuzzing import fuzz, load_or_refusal
from hypothesis import strategies as st
from onnx import helper
from onnx_models import GATES, make_model, random_feeds, random_weights, recurrent_node, run_layer, runtime
from onnx_sessions import RECENT
from support import assert_close

from mklpack.onnx import load_layers
from mklpack.onnx._loading.constants import _EVALUATED
from mklpack.onnx._loading.nodes import _ATTRIBUTE_TYPES

FEEDS = {"X": random_feeds("RNN")["X"]}

integers = st.integers(-2, 6) | st.sampled_from([2**31, 2**40, 2**63 - 1, -(2**63)])
floats = st.floats(width=32)
words = st.sampled_from(["Tanh", "elu", "HardSigmoid", "Affine", "reverse", "bidirectional", "", b"\xff"])
values = st.one_of(*(s | st.lists(s, min_size=1, max_size=4) for s in (integers, floats)), words)
values |= st.lists(words.filter(lambda word: isinstance(word, str)), min_size=1, max_size=6)

# Values that are right for some operator, which chance alone would seldom find.
PLAUSIBLE = {
    "activations": st.lists(
        st.sampled_from(["Tanh", "Sigmoid", "Relu", "HardSigmoid"]), min_size=1, max_size=3
    ),
    "clip": st.floats(0.125, width=32),
    "direction": st.sampled_from(["forward", "reverse"]),
    "linear_before_reset": st.integers(0, 1),
}


def model_of(op, weights, *before, opset=17, **attributes):
    cell = recurrent_node(
        op, ["X", *weights, *(name for node in before for name in node.output)], **attributes
    )
    return make_model([*before, cell], weights, FEEDS, opset)


def outcome(model):
    """Only a model that has loaded goes to ONNX Runtime, which takes sizes on trust."""
    layers = load_or_refusal(load_layers, model)
    if isinstance(layers, ValueError):
        return "refused"
    (layer,) = layers.values()
    y, _ = layer(np.ones((2, 2, layer.input_size)))
    assert y.shape == (2, 2, layer.hidden_size * (1 + layer.bidirectional))
    try:
        want = runtime(model, FEEDS)[0]
    except Exception:  # its errors share no other base
        return "only ours runs it"
    if not all(np.abs(weight).max() < 10 for weight in layer.state_dict().values()):
        return "too large to compare"
    assert_close(run_layer(layer, FEEDS)[0], want, 1e-4)
    return "agreed"


def assert_both_happen(attempt):
    outcomes = fuzz(attempt, 200)
    assert min(outcomes["agreed"], outcomes["refused"]) >= 5, outcomes


def test_attributes():
    def attempt(draw):
        op = draw(st.sampled_from(list(GATES)))
        names = draw(st.lists(st.sampled_from(list(_ATTRIBUTE_TYPES)), max_size=2))
        attributes = {
            name: draw(PLAUSIBLE[name] if name in PLAUSIBLE and draw(st.booleans()) else values)
            for name in names
        }
        return outcome(model_of(op, random_weights(op, "WRBP"), **attributes))

    assert_both_happen(attempt)


def test_tensor_headers():
    def attempt(draw):
        model = model_of("LSTM", random_weights("LSTM", "WRBP", seed=draw(st.integers(0, 99))))
        tensor = model.graph.initializer[draw(st.integers(0, 3))]
        tensor.dims[:] = draw(st.permutations(list(tensor.dims)) | st.lists(integers, max_size=4))
        if draw(st.booleans()):
            tensor.data_type = draw(st.integers(-1, 30))
        return outcome(model)

    assert_both_happen(attempt)


def test_expressions():
    operands = st.sampled_from(["V", "ints", "empty", "W", ""])
    keys = st.sampled_from(["axis", "axes", "to", "perm", "value", "num_outputs"])

    def attempt(draw):
        weights = random_weights("GRU")
        weights["V"] = weights.pop("W")
        weights["ints"] = np.array(draw(st.lists(integers, max_size=3)), np.int64)
        weights["empty"] = np.zeros((2**20, 0, 2**20), np.float32)
        op = draw(st.sampled_from(sorted(_EVALUATED)))
        if draw(st.booleans()):
            return outcome(
                model_of("GRU", weights, helper.make_node(op, ["V"] * draw(st.integers(1, 2)), ["W"]))
            )
        inputs, attributes = (
            draw(st.lists(operands, max_size=3)),
            draw(st.dictionaries(keys, values, max_size=1)),
        )
        opset = draw(st.sampled_from([-1, 1, 11, 18, 2**40]))
        return outcome(
            model_of("GRU", weights, helper.make_node(op, inputs, ["W"], **attributes), opset=opset)
        )

    assert_both_happen(attempt)


@RECENT
def test_changed_bytes():
    whole = model_of(
        "RNN", random_weights("RNN", "WR"), activations=["Elu"], activation_alpha=[0.5]
    ).SerializeToString()
    changes = st.lists(st.tuples(st.integers(0, len(whole) - 1), st.integers(0, 255)), min_size=1, max_size=3)

    def attempt(draw):
        data, model = bytearray(whole), onnx.ModelProto()
        for position, byte in draw(changes):
            data[position] = byte
        with contextlib.suppress(Exception):  # what was parsed up to the fault is a model too
            model.ParseFromString(bytes(data))
        return outcome(model)

    assert_both_happen(attempt)
