"""Models that between them have each of our operators, for the tests of sessions and of converted files."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from onnx.helper import make_node
from onnx_sessions import floats, model_of, options_with

from mklpack.onnx import library_path

WIDTH = 128
FEEDS = {"X": floats(6, 2, WIDTH)}


def weights(*shape, seed=0):
    return floats(*shape, seed=seed, scale=WIDTH**-0.5)


def tagger():
    """An LSTM, a convolution and a product, and a scale that is left to ONNX Runtime. Y has X's shape."""
    stored = {
        "W": weights(1, 4 * WIDTH, WIDTH),
        "R": weights(1, 4 * WIDTH, WIDTH, seed=1),
        "B": weights(1, 8 * WIDTH),
        "axis": np.array([1]),
        "F": weights(WIDTH, WIDTH, 3),
        "M": weights(WIDTH, WIDTH),
        "slopes": floats(WIDTH),
    }
    nodes = [
        make_node("LSTM", ["X", "W", "R", "B"], ["states"], "lstm", hidden_size=WIDTH),
        make_node("Squeeze", ["states", "axis"], ["steps"]),
        make_node("Transpose", ["steps"], ["channels"], perm=[1, 2, 0]),
        make_node("Conv", ["channels", "F"], ["filtered"], "filter", pads=[1, 1]),
        make_node("Transpose", ["filtered"], ["rows"], perm=[2, 0, 1]),
        make_node("MatMul", ["rows", "M"], ["product"], "head"),
        make_node("Tanh", ["product"], ["tags"]),
        make_node("PRelu", ["tags", "slopes"], ["Y"]),
    ]
    return model_of(nodes, stored, FEEDS)


def product_in_both_branches():
    """The weights are those of the graph around the If."""

    def branch(activation):
        nodes = [make_node("MatMul", ["T", "M"], ["z"]), make_node(activation, ["z"], ["y"])]
        return helper.make_graph(
            nodes, activation, [], [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
        )

    nodes = [
        make_node("Tanh", ["X"], ["T"]),
        make_node("If", ["which"], ["Y"], then_branch=branch("Tanh"), else_branch=branch("Relu")),
    ]
    return model_of(nodes, {"M": weights(WIDTH, WIDTH)}, FEEDS | {"which": np.array(True)})


def load_converted(source, threads=1):
    """As a user does, with nothing of ours but the library."""
    options = options_with(threads)
    options.register_custom_ops_library(library_path())
    return onnxruntime.InferenceSession(source, options)


def answer(session, feeds=FEEDS):
    return session.run(None, feeds)[0]
