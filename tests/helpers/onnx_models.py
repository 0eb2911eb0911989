"""Small ONNX models for the tests of load_layers, and a layer's results in ONNX's shapes."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
INPUTS = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]
T, N, FEATURES, H = 4, 3, 2, 5


def random_weights(op, names="WRB", directions=1, seed=0):
    rng = np.random.default_rng(seed)
    rows = GATES[op] * H
    shapes = {"W": (rows, FEATURES), "R": (rows, H), "B": (2 * rows,), "P": (3 * H,)}
    return {name: rng.uniform(-0.7, 0.7, (directions, *shapes[name])).astype(np.float32) for name in names}


def random_feeds(op, directions=1, layout=0):
    rng = np.random.default_rng(1)
    shapes = {"X": (T, N, FEATURES), "initial_h": (directions, N, H)}
    if op == "LSTM":
        shapes["initial_c"] = shapes["initial_h"]
    feeds = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    return {name: array.swapaxes(0, layout).copy() for name, array in feeds.items()}


def recurrent_node(op, present, name="cell", **attributes):
    inputs = [key if key in present else "" for key in INPUTS[: 8 if op == "LSTM" else 6]]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if op == "LSTM" else 2]
    return helper.make_node(op, inputs, outputs, name, **{"hidden_size": H, **attributes})


def make_graph(nodes, stored=(), feeds=()):
    """A graph whose outputs are its last node's."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in dict(feeds).items()
    ]
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in nodes[-1].output if name
    ]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in dict(stored).items()]
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


def make_model(nodes, stored=(), feeds=(), opset=17):
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(make_graph(nodes, stored, feeds), opset_imports=opsets, ir_version=9)


def runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def run_layer(layer, feeds):
    """Return Y, Y_h and, for an LSTM, Y_c."""
    layout = int(layer.batch_first)
    h, c = (feeds[name].swapaxes(0, layout) if name in feeds else None for name in INPUTS[5:7])
    lstm = type(layer).__name__ == "LSTM"
    y, state = layer(feeds["X"], (h, c) if lstm else h, lengths=feeds.get("sequence_lens"))
    y = y.reshape(*y.shape[:2], -1, layer.hidden_size)
    return [y if layout else y.swapaxes(1, 2), *(s.swapaxes(0, layout) for s in (state if lstm else [state]))]
