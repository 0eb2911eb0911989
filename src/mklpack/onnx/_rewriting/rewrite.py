"""Swaps the nodes of an optimised model for our operators, in every graph.

A few nodes are simplified. The rules then choose all the swaps, and only after that are any made.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

import onnx_ir as ir

from .._arguments import Precision
from .._graphs.editing import name_nodes_uniquely, name_values_uniquely, remove_unused
from .._graphs.operators import CONVOLUTIONS, DOMAIN, MATRIX_PRODUCTS, RECURRENT, is_built_in
from .._graphs.values import inputs_of, name_of
from .changes import Change, Changes
from .loop_invariants import hoist_invariants
from .one_row_images import flatten_convolution
from .outcome import Outcome
from .rules.cell import swap_cell
from .rules.cell_loop import swap_cell_loop
from .rules.context import Context
from .rules.convolution import swap_convolution
from .rules.dense import swap_dense
from .rules.formula import FORMULA_NODES, swap_formula
from .rules.recurrent import swap_recurrent
from .swap import Left, Swap
from .user_nodes import UserNodes

Rule = Callable[[ir.Node, Context], Swap | None]

# These put a node in a plainer form, whoever then runs it.
_SIMPLIFIERS = {"Loop": hoist_invariants, **dict.fromkeys(CONVOLUTIONS, flatten_convolution)}
# Each round has its rules by operator, and goes through what the earlier ones have left.
_LOOPS: dict[str, Rule] = {"Loop": swap_cell_loop}
_CELLS: dict[str, Rule] = dict.fromkeys(["Add", "Mul"], swap_cell)
_PRODUCTS: dict[str, Rule] = {
    **dict.fromkeys(RECURRENT, swap_recurrent),
    **dict.fromkeys(MATRIX_PRODUCTS, swap_dense),
    **dict.fromkeys(CONVOLUTIONS, swap_convolution),
}
_FORMULAS: dict[str, Rule] = dict.fromkeys(FORMULA_NODES, swap_formula)


def rewrite(
    model: ir.Model,
    precision: Precision | None = None,
    *,
    original: Callable[[], ir.Model | None] = lambda: None,
    leave: Collection[str] = (),
    changes: Changes | None = None,
) -> Outcome:
    """Change `model` in place. No weight's values are read, and every node gets a name of its own.

    `model` is what ONNX Runtime's optimiser made of the one that `original` reads, whose nodes a plan and
    its records name. `leave` has the names of nodes that must stay as they are, and `changes` may forbid
    some of the rest. Raises `BadPlan` if a name in a plan matches nothing.
    """
    changes = changes or Changes()
    for node in reversed(list(model.graph.all_nodes())):  # inner loops first
        simplify = _SIMPLIFIERS.get(node.op_type)
        if simplify and is_built_in(node) and node.graph is not None and node.name not in leave:
            changes.attempt(Change(f"simplified {node.op_type}", name_of(node)), partial(simplify, node))

    user_nodes = UserNodes(model, precision, original, changes)
    context, nodes = Context(model, user_nodes, changes), list(model.graph.all_nodes())
    changes.attempt(Change("naming nodes"), partial(name_nodes_uniquely, model))
    if not changes.attempt(Change("naming values"), partial(name_values_uniquely, model)):
        context.claimed.update(node for node in nodes if node.graph is not model.graph)
        context.will_infer_shapes = not context.claimed
    context.claimed.update(node for node in nodes if node.name in leave)
    reasons = _choose(list(filter(is_built_in, nodes)), context, changes)

    swaps = {}
    for node, swap in context.swaps.items():
        if changes.allow(Change(swap.operator, name_of(node))):
            swaps[node] = swap
        else:
            reasons[node] = "ONNX Runtime refused mklpack's node"
    _apply(model, swaps)

    outcome = Outcome()
    outcome.taken.update(swap.title or node.op_type for node, swap in swaps.items())
    outcome.left.update((node.op_type, reason) for node, reason in reasons.items())
    with changes.noting_faults(Change("reporting")):
        outcome.records = user_nodes.records(swaps, reasons)
    outcome.faults = changes.faults()
    return outcome


def _choose(nodes: list[ir.Node], context: Context, changes: Changes) -> dict[ir.Node, str]:
    """Give `context` the swaps of all the rules. Return why they left the nodes that they did."""
    reasons = {}
    for rules, order in (_LOOPS, nodes), (_CELLS, nodes), (_PRODUCTS, nodes), (_FORMULAS, nodes[::-1]):
        for node in order:
            if (rule := rules.get(node.op_type)) and context.is_free(node):
                try:
                    context.choose(node, rule(node, context))
                except Left as reason:
                    reasons[node] = str(reason)
                except Exception as error:
                    changes.note_fault(Change(node.op_type, name_of(node)), error)
                    reasons[node] = "mklpack failed to rewrite it"
    return reasons


def _apply(model: ir.Model, swaps: dict[ir.Node, Swap]) -> None:
    """Put our nodes in, and take out whatever that leaves unused."""
    replacements = {}
    for anchor, swap in swaps.items():
        outputs = [_like(value) for value in swap.outputs]
        attributes = swap.attributes | (swap.precision.attributes() if swap.precision else {})
        node = ir.node(
            swap.operator, swap.inputs, attributes, domain=DOMAIN, outputs=outputs, name=anchor.name
        )
        assert anchor.graph is not None
        anchor.graph.insert_after(anchor, node)
        for value in inputs_of(node):
            if value.graph is None and (helper := value.producer()):  # a node that a rule has added
                anchor.graph.insert_before(node, helper)
            elif value.graph is None:  # weights that it has derived
                model.graph.register_initializer(value)
        replacements.update({old: new for old, new in zip(swap.outputs, outputs, strict=True) if old})
    for old, new in replacements.items():
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    remove_unused(replacements)
    if swaps:
        model.graph.sort()
        model.opset_imports[DOMAIN] = 1


def _like(value: ir.Value | None) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape) if value else ir.Value(name="")
