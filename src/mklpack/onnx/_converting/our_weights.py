"""Seals a model for shipping: our nodes' weights in their precision, and a checksum over all constants."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..._bindings.numpy.engine import PRECISIONS
from .._graphs.constants import constant
from .._graphs.operators import DOMAIN
from .._graphs.values import attributes_of
from .._rewriting.outcome import Outcome
from .._rewriting.packed_inputs import Use, our_nodes, packed_inputs, place_weights
from .._rewriting.sealing import add_checksums
from .._rewriting.stored_weights import Rounding, rounded
from .size_limit import SizeLimit

_PRECISION_NAMES = {code: name for name, code in PRECISIONS.items() if name != "float32"}


def seal_for_shipping(model: ir.Model, outcome: Outcome, limit: SizeLimit) -> None:
    computed = {record.node: record.precision for record in outcome.records if record.operator}

    def is_rounded_again(node: ir.Node, precision: str) -> bool:
        """A convolution may compute in more than it is allowed, and a transposed one has other units."""
        if node.op_type != "Convolution":
            return False
        return computed.get(node.name) != precision or bool(node.attributes.get_int("transposed"))

    def narrow(weights: NDArray[np.float32], uses: list[Use]) -> NDArray[np.uint8] | None:
        rounding, *others = {_rounding(use, weights.ndim) for use in uses}
        if not rounding or others:
            return None
        if any(is_rounded_again(node, rounding.precision) for node, _ in uses):
            precision = limit.precision_for(weights.size) if rounding.precision == "int8" else "int16"
            rounding = rounding._replace(precision=precision)
        return rounded(weights, rounding)

    place_weights(model, narrow, once=True)
    if any(our_nodes(model)):
        for number, graph in enumerate(list(model.graphs())):
            _add_guard(graph, f"mklpack_guard_{number}")
    add_checksums(model)


def _rounding(use: Use, axes: int) -> Rounding | None:
    """How a node rounds one of its inputs, or None if it does not."""
    given = attributes_of(use.node)
    precision = _PRECISION_NAMES.get(given.get("precision", -1))
    input_precision = _PRECISION_NAMES.get(given.get("input_precision", -1))
    match use.node.op_type, use.position:
        case "Dense", 1:
            unit_axes = 1 if given["transposed"] else -1
        case "Convolution", 1:
            unit_axes = 1 - axes if given.get("transposed") else 1
        case "Recurrent", 1:
            precision, unit_axes = input_precision, 2
        case "Recurrent", 2:
            unit_axes = 2
        case "Cell" | "CellLoop", 3:
            precision, unit_axes = input_precision, 1 if given["input_transposed"] else -1
        case "Cell" | "CellLoop", 4:
            unit_axes = 1 if given["hidden_transposed"] else -1
        case _:
            return None
    return Rounding(precision, unit_axes) if precision else None


def _add_guard(graph: ir.Graph, name: str) -> None:
    """Add a node that has the constants of a graph which no other checksum covers."""

    def is_bare(value: ir.Value) -> bool:
        packed = any(node.domain == DOMAIN and i in packed_inputs(node) for node, i in value.uses())
        tensor = constant(value)
        # The library knows the sizes of ONNX's first types, but for strings.
        sized = tensor is not None and ir.DataType.STRING != tensor.dtype <= ir.DataType.BFLOAT16
        return sized and not packed

    if constants := list(filter(is_bare, graph.initializers.values())):
        graph.append(ir.Node(DOMAIN, "Guard", constants, outputs=[ir.Value(name=name)], name=name))
