"""Whatever a model says, load_layers returns layers that run, or raises ValueError."""

import contextlib

import numpy as np
import onnx
from fuzzing import load_or_refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from onnx_models import GATES, make_model, random_weights, recurrent_node

from mklpack.onnx import load_layers
from mklpack.onnx._constants import _EVALUATED
from mklpack.onnx._nodes import _ATTRIBUTE_TYPES

quick = settings(max_examples=200, derandomize=True, database=None, deadline=None)

integers = st.integers(-2, 6) | st.sampled_from([2**31, 2**40, 2**63 - 1, -(2**63)])
floats = st.floats(width=32)
words = st.sampled_from(["Tanh", "elu", "HardSigmoid", "Affine", "reverse", "bidirectional", "", b"\xff"])
values = st.one_of(*(s | st.lists(s, min_size=1, max_size=4) for s in (integers, floats)), words)
values |= st.lists(words.filter(lambda word: isinstance(word, str)), min_size=1, max_size=6)


def load_and_run(model):
    layers = load_or_refusal(load_layers, model)
    if isinstance(layers, ValueError):
        return
    assert layers
    for layer in layers.values():
        y, _ = layer(np.ones((2, 2, layer.input_size)))
        assert y.shape == (2, 2, layer.hidden_size * (1 + layer.bidirectional))


@quick
@given(
    st.sampled_from(list(GATES)), st.dictionaries(st.sampled_from(list(_ATTRIBUTE_TYPES)), values, max_size=2)
)
def test_attributes(op, attributes):
    weights = random_weights(op, "WRBP")
    load_and_run(make_model([recurrent_node(op, weights, **attributes)], weights))


@quick
@given(st.integers(0, 3), st.none() | st.lists(integers, max_size=4), st.none() | st.integers(-1, 30))
def test_tensor_headers(index, dims, data_type):
    weights = random_weights("LSTM", "WRBP")
    model = make_model([recurrent_node("LSTM", weights)], weights)
    tensor = model.graph.initializer[index]
    if dims is not None:
        tensor.dims[:] = dims
    if data_type is not None:
        tensor.data_type = data_type
    load_and_run(model)


@quick
@given(
    st.sampled_from(sorted(_EVALUATED)),
    st.lists(st.sampled_from(["V", "ints", "empty", "W", ""]), max_size=3),
    st.lists(integers, max_size=3),
    st.dictionaries(
        st.sampled_from(["axis", "axes", "to", "perm", "value", "num_outputs"]), values, max_size=1
    ),
    st.sampled_from([-1, 1, 11, 18, 2**40]),
)
def test_expressions(op, inputs, ints, attributes, opset):
    weights = random_weights("GRU")
    nodes = [helper.make_node(op, inputs, ["W"], **attributes), recurrent_node("GRU", weights)]
    weights |= {"V": weights["W"], "ints": np.array(ints, np.int64)}
    weights["empty"] = np.zeros((2**20, 0, 2**20), np.float32)
    del weights["W"]
    load_and_run(make_model(nodes, weights, opset=opset))


@quick
@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 255)), min_size=1, max_size=3))
def test_changed_bytes(changes):
    weights = random_weights("RNN", "WR")
    data = bytearray(
        make_model([recurrent_node("RNN", weights, activations=["Elu"])], weights).SerializeToString()
    )
    for position, byte in changes:
        data[position % len(data)] = byte
    model = onnx.ModelProto()
    with contextlib.suppress(Exception):  # what was parsed up to the fault is a model too
        model.ParseFromString(bytes(data))
    load_and_run(model)
