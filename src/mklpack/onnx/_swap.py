"""What the rules for each kind of node share. _bindings/onnxruntime/ has the other side of each attribute."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import TensorProto

from .._base import activation_spec, backends
from .._base.activation_spec import ActivationLike
from .._base.quantizable import MOST_INT8_INPUTS, default_input_precision
from .._bindings.numpy import engine as core
from ._graph import Graph


class Settings(NamedTuple):
    backend: str
    precision: str
    threads: int


class Swap(NamedTuple):
    """One of our nodes, before it is given the attributes that all of them have."""

    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]
    weights: Hashable  # equal for nodes that can share what they pack
    absorbed: Sequence[onnx.NodeProto]  # the other nodes whose work it does too


class Left(Exception):
    """A node stays as it is. The text completes "it is left because"."""


def weight(graph: Graph, name: str, types: Sequence[int] = (TensorProto.FLOAT,)) -> TensorProto:
    """Return a constant that an operator can pack, or raise `Left`."""
    if graph.in_shapeless_scan:
        raise Left("it is in a Scan whose body does not declare the shapes of its outputs")
    tensor = graph.constant(name)
    if tensor is None and name in graph.overridable:
        raise Left("the weights are also inputs of the model, which a caller may feed")
    if tensor is None:
        raise Left("the weights are not constant")
    if tensor.data_type not in types:
        raise Left("the weights are not float32")
    if 0 in tensor.dims:
        raise Left("the weights are empty")
    return tensor


def precisions(precision: str, raw: bool, longest_sum: int) -> tuple[int, int]:
    """Return the codes of a node's products, and of its input's, which is wider if that is `raw`."""
    if precision == "float32":
        return core.FULL, core.FULL
    if precision == "int8" and longest_sum > MOST_INT8_INPUTS:
        precision = "int16"
    first = default_input_precision(precision) if raw else precision
    return backends.PRECISIONS[precision], backends.PRECISIONS.get(first, core.FULL)


def activation_attributes(name: str, activation: ActivationLike) -> dict[str, Any]:
    try:
        kind, alpha, beta = activation_spec.parse(name, activation).code
    except ValueError as error:
        raise Left(str(error)) from error
    return {name: kind, f"{name}_alpha": float(alpha), f"{name}_beta": float(beta)}
