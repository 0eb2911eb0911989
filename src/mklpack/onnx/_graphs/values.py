"""Reads nodes and values, names them, and takes out those that nothing needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that a node has, without gaps for the optional ones that it lacks."""
    return [value for value in node.inputs if value is not None]


def input_of(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def is_standard(node: ir.Node, *operators: str) -> bool:
    """Tell whether `node` is one of these operators of ONNX itself."""
    return node.domain == "" and node.op_type in operators


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """Return the node that makes `value`, if it is one of these operators of ONNX itself."""
    node = None if value is None else value.producer()
    return node if node is not None and is_standard(node, *operators) else None


def source_of(value: ir.Value, *operators: str) -> ir.Value:
    """Return what `value` was before it passed through any number of these operators."""
    while node := made_by(value, *operators):
        value = inputs_of(node)[0]
    return value


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    """Yield the branches of an If, the body of a Loop, and the like."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def own_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield the values that a graph defines, without those of the graphs within it."""
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        yield from node.outputs


def nested(node: ir.Node) -> Iterator[ir.Node]:
    """Yield `node`, and then all the nodes within it."""
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def name_values_uniquely(model: ir.Model) -> None:
    """Rename each value of a subgraph whose name another has, anywhere. Those of the main graph stay.

    Subgraphs may reuse names. But weights move between graphs, and inferred shapes are matched by name.
    """
    values = {value: None for graph in model.graphs() for value in own_values(graph) if value.name}
    given, seen = {value.name for value in values}, set()
    for number, value in enumerate(values):
        if value.name in seen:
            name = f"{value.name}/{number}"
            while name in given:
                name += "'"
            value.name = name
        seen.add(value.name)


def remove_unused(values: Iterable[ir.Value]) -> None:
    """Take out the nodes and initializers of those values that nothing uses, and whatever served only them.

    onnx-ir's own pass leaves a subgraph's initializers, and what the body of a removed Loop read.
    """
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        node, graph = value.producer(), value.graph
        if graph is None or is_used(value) or value.is_graph_input():
            continue
        if value.is_initializer():
            del graph.initializers[str(value.name)]
        elif node is not None and not any(map(is_used, node.outputs)):
            for each in nested(node):
                waiting += inputs_of(each)
                each.resize_inputs(0)
            graph.remove(node)
