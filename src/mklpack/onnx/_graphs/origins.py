"""Traces the nodes of an optimised model to those of the user's file, whose names plans and reports use.

ONNX Runtime's optimiser renames what it fuses, but the values between the results keep their names. So a node
stands for the original ones that lie between its outputs and the nearest values that are still there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from .operators import PRODUCTS
from .values import inputs_of, name_of, nested, reachable, subgraphs


def paths_of(model: ir.Model) -> dict[ir.Node, list[str]]:
    """Return each node's name, and then those of the Ifs, Loops and Scans around it."""
    paths = {node: [name_of(node)] for node in model.graph.all_nodes()}
    for node, path in paths.items():
        for graph in subgraphs(node):
            for inner in graph:
                paths[inner] += path
    return paths


def trace(model: ir.Model, original: ir.Model) -> dict[ir.Node, list[ir.Node]]:
    """Return, for each node of `model`, those of `original` whose work it does, the chief one first."""
    nodes = list(model.graph.all_nodes())
    if model is original:
        return {node: [node] for node in nodes}
    surviving = {value.name for node in nodes for value in (*inputs_of(node), *node.outputs)}
    by_name, by_output = defaultdict(list), defaultdict(list)  # sibling subgraphs may use the same names
    for node in original.graph.all_nodes():
        by_name[node.name].append(node)
        for value in node.outputs:
            by_output[value.name].append(node)
    by_name[""], by_output[""] = [], []

    reached: dict[ir.Node, list[ir.Node]] = {}
    for node in reversed(nodes):
        makers = [maker for value in node.outputs for maker in by_output[value.name]]
        namesakes = by_name[node.name]
        if last := [each for each in namesakes if each in makers] or namesakes + makers:
            reached[node] = _reach(last, surviving, node)
        else:  # a new node, amid what some later one stands for
            readers = [reader for value in node.outputs for reader in value.consumers()]
            reached[node] = list({each: None for reader in readers for each in reached.get(reader, ())})
    return {node: sorted(reached[node], key=lambda each: _remoteness(node, each)) for node in nodes}


def _reach(makers: list[ir.Node], surviving: set[str | None], node: ir.Node) -> list[ir.Node]:
    """Return `makers`, and the nodes before them whose results are gone."""

    def earlier(maker: ir.Node) -> Iterator[ir.Node | None]:
        yield from (value.producer() for value in inputs_of(maker) if value.name not in surviving)
        if maker.op_type == "If" != node.op_type:  # its condition was constant, and a branch took its place
            yield from nested(maker)

    return reachable(makers, earlier)


def _remoteness(node: ir.Node, origin: ir.Node) -> tuple[bool, bool, bool, int]:
    """The namesake comes first, then products and calls of functions, then those whose names are echoed."""
    name = name_of(origin)
    echoed = any(name in (text or "") for text in (node.name, *(value.name for value in node.outputs)))
    has_weights = origin.op_type in PRODUCTS or origin.domain != ""
    return not node.name or origin.name != node.name, not has_weights, not echoed, -len(name)
