"""Turns one ONNX RNN, LSTM or GRU node into a layer."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import AttributeType

from ...convert._weights import Arrays, build, reorder_gates
from ...recurrent import GRU, LSTM, RNN
from .._graphs.gates import GATES, PEEPHOLES, activations_of
from .._graphs.values import attributes_of, input_of, is_standard
from .constants import Reader

_CLASSES = {"RNN": RNN, "GRU": GRU, "LSTM": LSTM}
_WEIGHTS = {"W": 1, "R": 2, "B": 3, "P": 7}  # their positions among a node's inputs; only an LSTM has P

_ATTRIBUTE_TYPES = {
    "activation_alpha": AttributeType.FLOATS,
    "activation_beta": AttributeType.FLOATS,
    "activations": AttributeType.STRINGS,
    "clip": AttributeType.FLOAT,
    "direction": AttributeType.STRING,
    "hidden_size": AttributeType.INT,
    "input_forget": AttributeType.INT,
    "layout": AttributeType.INT,
    "linear_before_reset": AttributeType.INT,
    "output_sequence": AttributeType.INT,  # before opset 7; it changes no value
}


def is_recurrent(node: ir.Node) -> bool:
    """Tell whether `node` is recurrent. Vendors' variants count, so that they are refused, not skipped."""
    return re.search("RNN|LSTM|GRU", str(node.op_type)) is not None


class Builder:
    """Makes the layers of one model. Nodes with tied weights get layers that hold them once."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._first: dict[Hashable, Any] = {}

    def layer(self, node: ir.Node) -> Any:
        """Return the layer that computes what `node` does, or raise `ValueError` with the reason."""
        if not is_standard(node, *_CLASSES):
            raise ValueError(
                "it is a quantised or vendor's operator, not ONNX's own RNN, LSTM or GRU; "
                "load the float model, and call quantize() on its layers if you wish"
            )
        attributes, weights = _attributes(node), _weights(node, self._reader)
        key = self._reader.signature(node, [weights.get(name) for name in _WEIGHTS])
        if key not in self._first:
            self._reader.spend(sum(weight.size for weight in weights.values()))
        layer = _to_layer(node.op_type, attributes, weights)
        # A set of weights never changes, so an edit or close of one of these layers leaves the others alone.
        layer._replace(self._first.setdefault(key, layer)._current())
        return layer


def _to_layer(kind: str, attributes: dict[str, Any], weights: Arrays) -> Any:
    if attributes.get("input_forget"):
        raise ValueError("input_forget, which couples the input and forget gates, is not supported")
    direction = attributes.get("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ValueError(f"direction must be forward, reverse or bidirectional, got {direction!r}")
    if attributes.get("layout", 0) not in (0, 1):
        raise ValueError(f"layout must be 0 or 1, got {attributes['layout']}")
    directions = 2 if direction == "bidirectional" else 1

    input_size, hidden_size = weights["W"].shape[2], attributes.get("hidden_size", weights["R"].shape[2])
    rows = len(GATES[kind].ours) * hidden_size
    shapes = {"W": (rows, input_size), "R": (rows, hidden_size), "B": (2 * rows,), "P": (3 * hidden_size,)}
    for name, weight in weights.items():
        if weight.shape != (directions, *shapes[name]):
            raise ValueError(f"{name} must have shape {(directions, *shapes[name])}, got {weight.shape}")

    options = {
        "input_size": input_size,
        "hidden_size": hidden_size,
        "bias": "B" in weights,
        "batch_first": attributes.get("layout") == 1,
        "bidirectional": direction == "bidirectional",
        "reverse": direction == "reverse",
        "clip": None if attributes.get("clip") == math.inf else attributes.get("clip"),
    }
    activations = activations_of(kind, attributes, directions)
    if kind == "RNN":
        options.update(nonlinearity=activations[0])
    elif kind == "GRU":
        options.update(activations=activations, reset_after=bool(attributes.get("linear_before_reset")))
    else:
        options.update(activations=activations, peepholes="P" in weights)
    return build(_CLASSES[kind], options, _rename(weights, kind))


def _attributes(node: ir.Node) -> dict[str, Any]:
    for attribute in node.attributes.values():
        if attribute.type != _ATTRIBUTE_TYPES.get(attribute.name) or attribute.is_ref():
            raise ValueError(f"its attribute {attribute.name!r} is unknown or has the wrong type")
    return attributes_of(node)


def _weights(node: ir.Node, reader: Reader) -> Arrays:
    """Return those of W, R, B and P that the node has."""
    weights = {}
    for name, position in _WEIGHTS.items():
        if (source := input_of(node, position)) and (name != "P" or node.op_type == "LSTM"):
            weight = reader.constant(source)
            if weight.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
                raise ValueError(f"{name} must be floating-point, got {weight.dtype}; is it quantised?")
            weights[name] = weight
    for name in "WR":
        if name not in weights or weights[name].ndim != 3:
            raise ValueError(f"it needs an input {name} with three axes")
    return weights


def _rename(weights: Arrays, kind: str) -> Arrays:
    """Split ONNX's stacked directions into arrays with our names and gate order."""
    weights = {name: w if w.itemsize >= 4 else w.astype(np.float32) for name, w in weights.items()}
    arrays = {}
    for d, suffix in enumerate(("_l0", "_l0_reverse")[: len(weights["W"])]):
        parts = {"weight_ih": weights["W"][d], "weight_hh": weights["R"][d]}
        if "B" in weights:
            parts["bias_ih"], parts["bias_hh"] = np.split(weights["B"][d], 2)
        for name, part in parts.items():
            arrays[name + suffix] = reorder_gates(part, *GATES[kind])
        if "P" in weights:
            arrays["weight_peephole" + suffix] = reorder_gates(weights["P"][d], *PEEPHOLES).reshape(3, -1)
    return arrays
