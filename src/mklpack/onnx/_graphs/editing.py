"""Gives nodes and values names of their own, and takes out those that nothing needs."""

from __future__ import annotations

from collections.abc import Container, Iterable

import onnx_ir as ir

from .values import inputs_of, is_used, name_of, nested, own_values


def unused_name(name: str, taken: Container[str | None]) -> str:
    while name in taken:
        name += "'"
    return name


def name_nodes_uniquely(model: ir.Model) -> None:
    """ONNX Runtime's profiles, providers and errors tell nodes apart only by their names."""
    nodes = list(model.graph.all_nodes())
    taken, seen = {node.name for node in nodes}, set()
    for node in nodes:
        if not node.name or node.name in seen:
            node.name = unused_name(name_of(node), taken)
            taken.add(node.name)
        seen.add(node.name)


def name_values_uniquely(model: ir.Model) -> None:
    """Rename each value of a subgraph whose name another has, anywhere. Those of the main graph stay.

    Subgraphs may reuse names. But weights move between graphs, and inferred shapes are matched by name.
    """
    values = {value: None for graph in model.graphs() for value in own_values(graph) if value.name}
    taken, seen = {value.name for value in values}, set()
    for number, value in enumerate(values):
        if value.name in seen:
            value.name = unused_name(f"{value.name}/{number}", taken)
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
