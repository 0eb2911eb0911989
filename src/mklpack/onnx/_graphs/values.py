"""Reads nodes and values, and follows the links between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import onnx_ir as ir

Item = TypeVar("Item", ir.Node, ir.Value)


def name_of(node: ir.Node) -> str:
    """Return a node's name, or its first output's where it has none."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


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


def reachable(starts: Iterable[Item], neighbours: Callable[[Item], Iterable[Item | None]]) -> list[Item]:
    """Return some nodes or values, and then all others that can be reached from them, each once."""
    found = dict.fromkeys(starts)
    waiting = list(found)
    while waiting:
        new = [each for each in neighbours(waiting.pop()) if each is not None and each not in found]
        found.update(dict.fromkeys(new))
        waiting += new
    return list(found)
