"""Which RNN, LSTM and GRU nodes we take, and as what."""

from __future__ import annotations

import math
from typing import Any

import onnx
from onnx import TensorProto

from ._graph import Graph
from ._nodes import activations_of
from ._protos import attributes_of, input_of
from ._swap import Left, Settings, Swap, activation_attributes, precisions, weight

_WEIGHTS = (1, 2, 3, 7, 8, 9, 10, 11)  # W, R, B and P, then a quantised node's scales and zero points
_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8)
# What each entry of a node's `activations` is to our cell.
_ROLES = {"RNN": ["candidate"], "GRU": ["gate", "candidate"], "LSTM": ["gate", "candidate", "output"]}


def swap_recurrent(node: onnx.NodeProto, graph: Graph, settings: Settings) -> Swap:
    """Return our node for one of ONNX's three, or for ONNX Runtime's DynamicQuantizeLSTM, or raise `Left`."""
    given = attributes_of(node)
    quantized = node.op_type == "DynamicQuantizeLSTM"
    kind = "LSTM" if quantized else node.op_type
    tensors = [weight(graph, name, _TYPES) if (name := input_of(node, i)) else None for i in _WEIGHTS]
    if given.get("layout", 0) != 0:
        raise Left("its layout is not 0")
    if not given.get("clip", math.inf) > 0:
        raise Left("its clip is not positive")

    direction = given.get("direction", b"forward")
    precision, input_precision = precisions(
        "int8" if quantized else settings.precision,
        graph.is_raw(node.input[0]) and not quantized,  # which rounds its input to int8 as it is
        longest_sum=max(length for tensor in tensors[:2] if tensor for length in tensor.dims),
    )
    attributes = {
        "kind": kind.lower(),
        "hidden_size": given["hidden_size"],
        "bidirectional": direction == b"bidirectional",
        "reverse": direction == b"reverse",
        "reset_first": kind == "GRU" and not given.get("linear_before_reset"),
        "input_forget": bool(given.get("input_forget")),
        "clip": 0.0 if given.get("clip", math.inf) == math.inf else given["clip"],
        "precision": precision,
        "input_precision": input_precision,
        **_activations(kind, given, 1 + (direction == b"bidirectional")),
    }
    shared = tuple(attributes.values()), tuple(map(id, tensors))

    outputs = [name if graph.uses(name) else "" for name in node.output]
    order, absorbed = [0, 1, 2, 3], []
    reader = graph.only_reader(outputs[0]) if outputs else None
    if reader and reader.op_type == "Transpose" and attributes_of(reader).get("perm", [])[3:] == [3]:
        order, absorbed, outputs[0] = attributes_of(reader)["perm"], [reader], reader.output[0]
    if not any(outputs):
        raise Left("its outputs are not used")
    attributes |= {"y_step_axis": order.index(0), "y_sequence_axis": order.index(2)}
    return Swap("Recurrent", node.input, outputs, attributes, shared, absorbed)


def _activations(kind: str, given: dict[str, Any], directions: int) -> dict[str, Any]:
    try:
        listed = activations_of(kind, given, directions)
    except ValueError as error:
        raise Left(str(error)) from error
    supplied = min(len(given.get(name, ())) for name in ("activation_alpha", "activation_beta"))
    if "identity" in listed and supplied < len(listed) * directions:
        raise Left("ONNX Runtime has its own defaults for Affine")
    if given.get("input_forget") and listed[0] != "sigmoid":
        raise Left("it has input_forget with a gate that is not Sigmoid")
    chosen = {"gate": "sigmoid", "candidate": "tanh", "output": "tanh"}
    chosen.update(zip(_ROLES[kind], listed, strict=True))
    return {k: v for role, each in chosen.items() for k, v in activation_attributes(role, each).items()}
