"""A case as an ONNX model, with the fixed shapes and constant weights that let a runtime pack and compile."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from mklpack.bench.cases import Arrays, Case, Data, Shape

# ONNX's gates (LSTM i o f c; GRU z r h), as positions in ours (i f g o; r z n).
_GATE_ORDER = {"rnn": [0], "lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}


def state_names(case: Case) -> list[str]:
    """A streaming model's inputs after "x". Its outputs are the same states, a step later."""
    return ["h", "c"] if case.layer == "lstm" else ["h"]


def build(case: Case, data: Data) -> ModelProto:
    if case.family == "recurrent":
        return _recurrent(case, data)
    # MatMul and Add, since dynamic quantisation passes over a Gemm. The runtimes fuse the two.
    nodes = [helper.make_node("MatMul", ["x", "w"], ["xw"]), helper.make_node("Add", ["xw", "b"], ["y"])]
    constants = {"w": data.weights["weight"].T, "b": data.weights["bias"]}
    return _model(nodes, {"x": data.x.shape}, {"y": data.dy.shape}, constants)


def _recurrent(case: Case, data: Data) -> ModelProto:
    steps, batch, inputs, hidden = case.shape
    order = _GATE_ORDER[case.layer]

    def reordered(name: str) -> Any:
        gates = np.split(data.weights[name], len(order))
        return np.concatenate([gates[index] for index in order])[None]

    def weights_of(layer: int) -> Arrays:
        return {
            f"w{layer}": reordered(f"weight_ih_l{layer}"),
            f"r{layer}": reordered(f"weight_hh_l{layer}"),
            f"b{layer}": np.hstack([reordered(f"bias_ih_l{layer}"), reordered(f"bias_hh_l{layer}")]),
        }

    constants = weights_of(0)
    options: dict[str, Any] = {"hidden_size": hidden} | (
        {"linear_before_reset": 1} if case.layer == "gru" else {}
    )
    if case.mode == "streaming":
        states: dict[str, Shape] = dict.fromkeys(state_names(case), (1, batch, hidden))
        outputs = {f"next_{name}": shape for name, shape in states.items()}
        node = helper.make_node(case.layer.upper(), ["x", *constants, "", *states], ["", *outputs], **options)
        return _model([node], {"x": (1, batch, inputs), **states}, outputs, constants)
    if case.spread:
        constants["lengths"] = case.lengths().astype(np.int32)
    results = [*(f"y{layer}" for layer in range(case.depth - 1)), "y"]
    nodes = [helper.make_node(case.layer.upper(), ["x", *constants], results[:1], **options)]
    for layer in range(1, case.depth):
        weights = weights_of(layer)
        constants |= weights | {"direction_axis": np.array([1], np.int64)}
        nodes += [
            helper.make_node("Squeeze", [results[layer - 1], "direction_axis"], [f"x{layer}"]),
            helper.make_node(case.layer.upper(), [f"x{layer}", *weights], [results[layer]], **options),
        ]
    return _model(nodes, {"x": data.x.shape}, {"y": (steps, 1, batch, hidden)}, constants)


def _model(
    nodes: list[NodeProto], inputs: dict[str, Shape], outputs: dict[str, Shape], constants: Arrays
) -> ModelProto:
    def declared(shapes: dict[str, Shape]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()
        ]

    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "case", declared(inputs), declared(outputs), initializers)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
