"""Turns one ONNX RNN, LSTM or GRU node into a layer."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto

from .._base.layer import Layer
from ..convert._weights import Arrays, build, reorder_gates
from ..recurrent import GRU, LSTM, RNN
from ._constants import STANDARD_DOMAINS, Reader, Scope
from ._protos import attributes_of, input_of


class _Kind(NamedTuple):
    cls: type[Layer[Any]]
    onnx_gates: str
    our_gates: str
    activations: tuple[str, ...]  # the defaults, for one direction
    inputs: dict[str, int]  # the positions of the weights among the node's inputs


_KINDS = {
    "RNN": _Kind(RNN, "h", "h", ("Tanh",), {"W": 1, "R": 2, "B": 3}),
    "GRU": _Kind(GRU, "zrn", "rzn", ("Sigmoid", "Tanh"), {"W": 1, "R": 2, "B": 3}),
    "LSTM": _Kind(LSTM, "iofg", "ifgo", ("Sigmoid", "Tanh", "Tanh"), {"W": 1, "R": 2, "B": 3, "P": 7}),
}

_ATTRIBUTE_TYPES = {
    "activation_alpha": AttributeProto.FLOATS,
    "activation_beta": AttributeProto.FLOATS,
    "activations": AttributeProto.STRINGS,
    "clip": AttributeProto.FLOAT,
    "direction": AttributeProto.STRING,
    "hidden_size": AttributeProto.INT,
    "input_forget": AttributeProto.INT,
    "layout": AttributeProto.INT,
    "linear_before_reset": AttributeProto.INT,
    "output_sequence": AttributeProto.INT,  # before opset 7; it changes no value
}

# ONNX's name -> ours, and the parameters it consumes, with the defaults of the ONNX operator of that name.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "relu": ("relu", {}),
    "tanh": ("tanh", {}),
    "sigmoid": ("sigmoid", {}),
    "softplus": ("softplus", {}),
    "leakyrelu": ("leaky_relu", {"alpha": 0.01}),
    "elu": ("elu", {"alpha": 1.0}),
    "hardsigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "affine": ("identity", {"alpha": 1.0, "beta": 0.0}),
}


def is_recurrent(node: onnx.NodeProto) -> bool:
    """Tell whether `node` is recurrent. Vendors' variants count, so that they are refused, not skipped."""
    return re.search("RNN|LSTM|GRU", str(node.op_type)) is not None


class Builder:
    """Makes the layers of one model. Nodes with tied weights get layers that hold them once."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._first: dict[Hashable, Any] = {}

    def layer(self, node: onnx.NodeProto, scope: Scope) -> Any:
        """Return the layer that computes what `node` does, or raise `ValueError` with the reason."""
        if node.domain not in STANDARD_DOMAINS or node.op_type not in _KINDS:
            raise ValueError(
                "it is a quantised or vendor's operator, not ONNX's own RNN, LSTM or GRU; "
                "load the float model, and call quantize() on its layers if you wish"
            )
        kind = _KINDS[node.op_type]
        weights = _weights(node, kind, scope)
        key = self._reader.signature(node, [weights.get(name) for name in kind.inputs])
        if key not in self._first:
            self._reader.spend(sum(weight.size for weight in weights.values()))
        layer = _to_layer(kind, _attributes(node), weights)
        # A set of weights never changes, so an edit or close of one of these layers leaves the others alone.
        layer._replace(self._first.setdefault(key, layer)._current())
        return layer


def _to_layer(kind: _Kind, attributes: dict[str, Any], weights: Arrays) -> Any:
    if attributes.get("input_forget"):
        raise ValueError("input_forget, which couples the input and forget gates, is not supported")
    direction = attributes.get("direction", b"forward").decode()
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ValueError(f"direction must be forward, reverse or bidirectional, got {direction!r}")
    if attributes.get("layout", 0) not in (0, 1):
        raise ValueError(f"layout must be 0 or 1, got {attributes['layout']}")
    directions = 2 if direction == "bidirectional" else 1

    input_size, hidden_size = weights["W"].shape[2], attributes.get("hidden_size", weights["R"].shape[2])
    rows = len(kind.our_gates) * hidden_size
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
    activations = activations_of(kind.cls.__name__, attributes, directions)
    if kind.cls is RNN:
        options.update(nonlinearity=activations[0])
    elif kind.cls is GRU:
        options.update(activations=activations, reset_after=bool(attributes.get("linear_before_reset")))
    else:
        options.update(activations=activations, peepholes="P" in weights)
    return build(kind.cls, options, _rename(weights, kind))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    for attribute in node.attribute:
        if attribute.type != _ATTRIBUTE_TYPES.get(attribute.name) or attribute.ref_attr_name:
            raise ValueError(f"its attribute {attribute.name!r} is unknown or has the wrong type")
    return attributes_of(node)


def _weights(node: onnx.NodeProto, kind: _Kind, scope: Scope) -> Arrays:
    """Return those of W, R, B and P that the node has."""
    weights = {}
    for name, position in kind.inputs.items():
        if source := input_of(node, position):
            weight = scope.constant(source)
            if weight.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
                raise ValueError(f"{name} must be floating-point, got {weight.dtype}; is it quantised?")
            weights[name] = weight
    for name in "WR":
        if name not in weights or weights[name].ndim != 3:
            raise ValueError(f"it needs an input {name} with three axes")
    return weights


def _rename(weights: Arrays, kind: _Kind) -> Arrays:
    """Split ONNX's stacked directions into arrays with our names and gate order."""
    weights = {name: w if w.itemsize >= 4 else w.astype(np.float32) for name, w in weights.items()}
    arrays = {}
    for d, suffix in enumerate(("_l0", "_l0_reverse")[: len(weights["W"])]):
        parts = {"weight_ih": weights["W"][d], "weight_hh": weights["R"][d]}
        if "B" in weights:
            parts["bias_ih"], parts["bias_hh"] = np.split(weights["B"][d], 2)
        for name, part in parts.items():
            arrays[name + suffix] = reorder_gates(part, kind.onnx_gates, kind.our_gates)
        if "P" in weights:
            arrays["weight_peephole" + suffix] = reorder_gates(weights["P"][d], "iof", "ifo").reshape(3, -1)
    return arrays


def activations_of(operator: str, attributes: dict[str, Any], directions: int) -> tuple[Any, ...]:
    """Return the activations of one direction, which the other must share."""
    kind = _KINDS[operator]
    count = len(kind.activations)
    names = [name.decode() for name in attributes.get("activations", ())] or kind.activations * directions
    if kind.cls is RNN and len(names) == 2:
        names = names[:directions]  # the operator's own default has two, whatever the direction
    if len(names) != count * directions:
        raise ValueError(f"activations must have {count * directions} entries, got {len(names)}")

    # Each list is consumed in order, by the activations that take such a parameter.
    supplies = {key: iter(attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    activations: list[Any] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"the activation {name!r} is not supported")
        ours, defaults = _ACTIVATIONS[name.lower()]
        parameters = {key: next(supplies[key], default) for key, default in defaults.items()}
        if ours == "identity" and parameters != defaults:
            raise ValueError(f"the activation {name!r} is supported only with {defaults}, got {parameters}")
        activations.append((ours, parameters) if parameters and ours != "identity" else ours)
    if activations[:count] != activations[-count:]:
        raise ValueError("its two directions have different activations")
    return tuple(activations[:count])
