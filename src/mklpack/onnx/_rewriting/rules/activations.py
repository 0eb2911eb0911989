"""ONNX's activations as ours."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ...._base import activation_spec
from ...._base.activation_spec import ActivationLike
from ..._graphs.operators import ACTIVATIONS, is_built_in
from ..._graphs.values import attributes_of, input_of
from ..swap import Left

ACTIVATION_NODES = (*ACTIVATIONS, "QuickGelu")


def activation_of(node: ir.Node | None) -> ActivationLike | None:
    """Return the activation that `node` is, if it is one of ours."""
    if node is None or not is_built_in(node) or input_of(node, 1):
        return None
    given = attributes_of(node)
    if node.op_type == "QuickGelu" and given.get("alpha") == 1:  # as ONNX Runtime fuses x sigmoid(x)
        return "silu"
    return _translate(node.op_type, given) if node.op_type in ACTIVATIONS else None


def fused_activation(node: ir.Node) -> ActivationLike | None:
    """Return the activation that ONNX Runtime has fused into a Gemm or Conv, if any, or raise `Left`."""
    given = attributes_of(node)
    if not (name := given.get("activation")):
        return None
    if name not in ACTIVATIONS:
        raise Left(f"ONNX Runtime has fused {name} into it")
    parameters = {
        key.removeprefix("activation_"): given[key] for key in given if key.startswith("activation_")
    }
    parameters.update(zip(("alpha", "beta"), given.get("activation_params", ()), strict=False))
    return _translate(name, parameters)


def activation_attributes(name: str, activation: ActivationLike | None) -> dict[str, Any]:
    """Return the three attributes that give an activation to one of our nodes, or raise `Left`."""
    try:
        kind, alpha, beta = activation_spec.parse(name, activation or "identity").code
    except ValueError as error:
        raise Left(str(error)) from error
    return {name: kind, f"{name}_alpha": float(alpha), f"{name}_beta": float(beta)}


def cell_activation_attributes(by_role: dict[str, ActivationLike]) -> dict[str, Any]:
    """As `activation_attributes`, for the three roles in a recurrent cell. Those not given are the usual."""
    attributes = {}
    for role, activation in ({"gate": "sigmoid", "candidate": "tanh", "output": "tanh"} | by_role).items():
        attributes.update(activation_attributes(role, activation))
    return attributes


def _translate(name: str, given: dict[str, Any]) -> ActivationLike:
    ours, defaults = ACTIVATIONS[name]
    return (ours, {key: given.get(key, default) for key, default in defaults.items()}) if defaults else ours
