"""Rounds the weights that an int8 file leaves to ONNX Runtime, which widens them as it loads the file."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .._graphs.constants import constant
from .._graphs.operators import CONVOLUTIONS, MATRIX_PRODUCTS, is_built_in
from .._graphs.values import attributes_of, is_standard
from .._rewriting.changes import Changes
from .._rewriting.rules.context import Context
from .._rewriting.stored_weights import LEAST_UNIT_WEIGHTS
from .._rewriting.user_nodes import UserNodes
from .size_limit import SizeLimit

_LEAST_BYTES = 2**12  # of a tensor that is worth the nodes which widen it


def roundable_weights(model: ir.Model) -> set[str]:
    """Return the names of the weights that meet no raw features, in a model that has not been rewritten.

    The weights of raw features may be as unequal as those are, so rounding would lose the small ones.
    """
    changes = Changes()  # the rewrite meets any faults again, and reports them
    context = Context(model, UserNodes(model, "int8", lambda: None, changes), changes)
    factors = [node.inputs[:2] for node in model.graph.all_nodes() if _is_product(node)]
    raw = {weights.name for features, weights in factors if features and weights and context.is_raw(features)}
    return {name for graph in model.graphs() for name in graph.initializers} - raw


def round_left_weights(model: ir.Model, names: set[str], limit: SizeLimit) -> None:
    """Round those of these weights that only ONNX Runtime's products and look-ups read."""
    for graph in list(model.graphs()):
        for name in sorted(names.intersection(graph.initializers)):  # ONNX Runtime saves them in any order
            if _is_large_matrix(value := graph.initializers[name]):
                axes, *others = {_axes_of_a_unit(*use) for use in value.uses()} or {None}
                if axes and not others:
                    _round(value, graph, axes, limit)


def _is_product(node: ir.Node) -> bool:
    return is_built_in(node) and node.op_type in (*CONVOLUTIONS, *MATRIX_PRODUCTS)


def _is_large_matrix(value: ir.Value) -> bool:
    tensor = constant(value)
    if tensor is None or value.is_graph_output():
        return False
    return len(tensor.shape) > 1 and tensor.nbytes >= _LEAST_BYTES and tensor.dtype == ir.DataType.FLOAT


def _axes_of_a_unit(node: ir.Node, position: int) -> tuple[int, ...] | None:
    """Return the axes of the weights that make one output, or None if an input is not such weights."""
    value, given = node.inputs[position], attributes_of(node)
    assert value is not None and value.const_value is not None
    axes = tuple(range(len(value.const_value.shape)))
    if is_standard(node, "Gather") and position == 0 and given.get("axis", 0) == 0:
        return axes[1:]
    if not _is_product(node) or position != 1:
        return None
    if node.op_type in CONVOLUTIONS:
        return (0, *axes[2:]) if node.op_type == "ConvTranspose" else axes[1:]
    return (axes[-1 if given.get("transB") else -2],)


def _round(value: ir.Value, graph: ir.Graph, axes: tuple[int, ...], limit: SizeLimit) -> None:
    assert value.const_value is not None and value.name
    weights = value.const_value.numpy()
    peaks = np.abs(weights).max(axis=axes, keepdims=True)
    if weights.size < LEAST_UNIT_WEIGHTS * peaks.size or not np.all(peaks < 1e30):
        return
    precision = limit.precision_for(weights.size)
    steps = np.maximum(peaks / np.float32(np.iinfo(precision).max), np.finfo(np.float32).tiny)
    stored = {"levels": np.rint(weights / steps).astype(precision), "steps": steps}
    levels, step = (
        ir.Value(name=f"mklpack/{value.name}/{k}", const_value=ir.Tensor(v)) for k, v in stored.items()
    )
    graph.register_initializer(levels)
    graph.register_initializer(step)

    cast = ir.node(
        "Cast", [levels], {"to": int(ir.DataType.FLOAT)}, outputs=[ir.Value(name=f"{levels.name}/float")]
    )
    product = ir.node("Mul", [cast.outputs[0], step], outputs=[ir.Value(name=value.name)])
    value.replace_all_uses_with(product.outputs[0])
    del graph.initializers[value.name]
    graph.insert_before(graph[0], [cast, product])
