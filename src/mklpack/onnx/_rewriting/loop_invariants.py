"""Lets a Loop's body read from outside what the Loop hands on unchanged, as tf2onnx does with weights."""

from __future__ import annotations

import onnx_ir as ir

from .._graphs.editing import remove_unused
from .._graphs.values import is_used, own_values, source_of


def hoist_invariants(loop: ir.Node) -> None:
    """Stop carrying the values that no iteration changes. `loop` is replaced if there are any."""
    body, graph = loop.attributes["body"].as_graph(), loop.graph
    assert graph is not None
    # Both lists of inputs begin with a count and a condition, and the body's outputs with a condition.
    carried = list(zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], loop.outputs, strict=False))
    hoisted = {
        place: outside
        for place, (outside, inside, handed_on, final) in enumerate(carried)
        if outside is not None
        and source_of(handed_on, "Identity") is inside
        and list(body.outputs).count(inside) == (handed_on is inside)  # an output must be the body's own
        and (isinstance(inside.type, ir.TensorType) or not is_used(final))  # as any Identity takes
        and not _is_hidden(outside, body, inside)
    }
    if len(hoisted) in (0, len(loop.outputs)):
        return

    kept = [place for place in range(len(loop.outputs)) if place not in hoisted]
    inputs = [value for position, value in enumerate(loop.inputs) if position - 2 not in hoisted]
    shorter = ir.Node("", "Loop", inputs, loop.attributes.values(), num_outputs=len(kept), name=loop.name)
    nodes, results = [shorter], dict(zip(kept, shorter.outputs, strict=True))
    for place in sorted(hoisted, reverse=True):
        handed_on, inside = body.outputs.pop(1 + place), body.inputs.pop(2 + place)
        inside.replace_all_uses_with(hoisted[place])
        remove_unused([handed_on])
        if is_used(loop.outputs[place]):
            nodes.append(ir.Node("", "Identity", [hoisted[place]], name=""))
            results[place] = nodes[-1].outputs[0]
    old = [loop.outputs[place] for place in results]
    ir.convenience.replace_nodes_and_values(graph, loop, [loop], nodes, old, list(results.values()))


def _is_hidden(outside: ir.Value, body: ir.Graph, inside: ir.Value) -> bool:
    """Tell whether the body, or a graph within it, has another value of the same name."""
    values = (value for graph in (body, *body.subgraphs()) for value in own_values(graph))
    return any(value.name == outside.name and value is not inside for value in values)
