"""Finds the nodes whose results a model goes on to round to whole numbers, as the durations of speech are."""

from __future__ import annotations

import onnx_ir as ir

from .._graphs.values import inputs_of, name_of, reachable, subgraphs

# A cast of what these give rounds nothing.
_GIVE_NO_FRACTION = {
    *("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"),
    *("IsNaN", "IsInf", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
}


def before_rounding(model: ir.Model) -> set[str]:
    """Return the names of the nodes whose values, and not only their shapes, reach one that rounds."""
    owners = {graph: node for node in model.graph.all_nodes() for graph in subgraphs(node)}

    def maker_of_fractions(value: ir.Value) -> ir.Node | None:
        node = (
            owners.get(value.graph)
            if value.is_graph_input() and value.graph is not None
            else value.producer()
        )
        return None if node is None or _is_whole(value, node) else node

    def earlier(value: ir.Value) -> list[ir.Value]:
        if (node := maker_of_fractions(value)) is None:
            return []
        return [*inputs_of(node), *(each for graph in subgraphs(node) for each in graph.outputs)]

    rounded = [value for node in model.graph.all_nodes() if _rounds(node) for value in inputs_of(node)]
    return {name_of(node) for value in reachable(rounded, earlier) if (node := maker_of_fractions(value))}


def _is_whole(value: ir.Value, node: ir.Node) -> bool:
    return node.op_type in _GIVE_NO_FRACTION or (node.op_type in ("TopK", "MaxPool") and value.index() == 1)


def _rounds(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return ir.DataType(node.attributes.get_int("to", 0)).is_integer()
    return node.op_type in ("Ceil", "Floor", "Round")
