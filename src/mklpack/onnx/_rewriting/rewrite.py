"""Swaps the nodes of an optimised model for our operators, in every graph.

A few nodes are simplified. The rules then choose all the swaps, and only after that are any made.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from ..._base import plans
from .._graphs.origins import SEPARATORS, name_of, paths_of, trace
from .._graphs.values import inputs_of, name_values_uniquely, remove_unused
from .changes import Change, Changes
from .loop_invariants import hoist_invariants
from .one_row_images import flatten_convolution
from .outcome import Outcome, Record
from .rules.cell import swap_cell
from .rules.cell_loop import swap_cell_loop
from .rules.context import Context
from .rules.convolution import CONVOLUTIONS, swap_convolution
from .rules.dense import swap_dense
from .rules.formula import FORMULA_NODES, swap_formula
from .rules.recurrent import swap_recurrent
from .rules.swap import Left, Swap

DOMAIN = "ai.mklpack"

Rule = Callable[[ir.Node, Context], Swap | None]
Entry = TypeVar("Entry")

# These put a node in a plainer form, whoever then runs it.
_SIMPLIFIERS = {"Loop": hoist_invariants, **dict.fromkeys(CONVOLUTIONS, flatten_convolution)}
# Each round has its rules by operator, and goes through what the earlier ones have left.
_LOOPS: dict[str, Rule] = {"Loop": swap_cell_loop}
_CELLS: dict[str, Rule] = dict.fromkeys(["Add", "Mul"], swap_cell)
_PRODUCTS: dict[str, Rule] = {
    **dict.fromkeys(["RNN", "LSTM", "GRU", "DynamicQuantizeLSTM"], swap_recurrent),
    **dict.fromkeys(["MatMul", "Gemm", "FusedMatMul", "FusedGemm"], swap_dense),
    **dict.fromkeys(CONVOLUTIONS, swap_convolution),
}
_FORMULAS: dict[str, Rule] = dict.fromkeys(FORMULA_NODES, swap_formula)


def rewrite(
    model: ir.Model,
    precision: str | Mapping[str, str] | None = None,
    *,
    original: ir.Model | None = None,
    leave: Collection[str] = (),
    changes: Changes | None = None,
) -> Outcome:
    """Change `model` in place. No weight's values are read, and every node gets a name of its own.

    `model` is what ONNX Runtime's optimiser made of `original`, whose nodes a plan and the records name.
    Without it they name those of `model`. `leave` has the names of nodes that must stay as they are, and
    `changes` may forbid some of the rest. Raises `ValueError` if a name in a plan matches nothing.
    """
    outcome, plan, changes = Outcome(), plans.as_plan(precision), changes or Changes()
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for node in reversed(list(model.graph.all_nodes())):  # inner loops first
        simplify = _find(_SIMPLIFIERS, node) if node.graph is not None and node.name not in leave else None
        if simplify and changes.allow(Change(f"simplified {node.op_type}", name_of(node))):
            with _noting_faults(node, outcome):
                simplify(node)

    origins = trace(model, original or model)
    paths = paths_of(original or model)
    names = {node: path[0] for node, path in paths.items()}
    plans.check_names(plan, names.values(), SEPARATORS)
    context = Context(model, plan, {node: paths[found[0]] for node, found in origins.items() if found})
    nodes = list(origins)
    _name_uniquely(nodes)
    name_values_uniquely(model)
    context.claimed.update(node for node in nodes if node.name in leave)

    reasons: dict[ir.Node, str] = {}
    for rules, order in (_LOOPS, nodes), (_CELLS, nodes), (_PRODUCTS, nodes), (_FORMULAS, nodes[::-1]):
        for node in order:
            if (rule := _find(rules, node)) and context.is_free(node):
                with _noting_faults(node, outcome):
                    try:
                        context.choose(node, rule(node, context))
                    except Left as reason:
                        reasons[node] = str(reason)

    swaps = {}
    for node, swap in context.swaps.items():
        if changes.allow(Change(swap.operator, str(node.name))):
            swaps[node] = swap
        else:
            reasons[node] = "ONNX Runtime refused mklpack's node"

    outcome.nodes = _apply(model, swaps)
    outcome.taken.update(swap.title or node.op_type for node, swap in swaps.items())
    outcome.left.update((node.op_type, reason) for node, reason in reasons.items())
    outcome.records = _records(names, origins, swaps, reasons)
    return outcome


def _find(table: dict[str, Entry], node: ir.Node) -> Entry | None:
    """The tables are of ONNX's operators and ONNX Runtime's. A user's own may have the same names."""
    return table.get(node.op_type) if node.domain in ("", "com.microsoft") else None


@contextlib.contextmanager
def _noting_faults(node: ir.Node, outcome: Outcome) -> Iterator[None]:
    """ONNX Runtime has accepted the model, so an error here is ours. It must cost no more than this node."""
    try:
        yield
    except Exception as error:
        outcome.faults.append(f"{node.op_type} node {name_of(node)!r}: {error!r}")


def _name_uniquely(nodes: list[ir.Node]) -> None:
    """ONNX Runtime's profiles and errors tell nodes apart only by their names."""
    given, seen = {node.name for node in nodes}, set()
    for node in nodes:
        if not node.name or node.name in seen:
            name = name_of(node)
            while name in given or name in seen:
                name += "'"
            node.name = name
        seen.add(node.name)


def _apply(model: ir.Model, swaps: dict[ir.Node, Swap]) -> list[ir.Node]:
    """Put our nodes in, and take out whatever that leaves unused."""
    nodes, replacements = [], {}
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
        nodes.append(node)
        replacements.update({old: new for old, new in zip(swap.outputs, outputs, strict=True) if old})
    for old, new in replacements.items():
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    remove_unused(replacements)
    if nodes:
        model.graph.sort()
        model.opset_imports[DOMAIN] = 1
    return nodes


def _like(value: ir.Value | None) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape) if value else ir.Value(name="")


def _records(
    names: dict[ir.Node, str],
    origins: dict[ir.Node, list[ir.Node]],
    swaps: dict[ir.Node, Swap],
    reasons: dict[ir.Node, str],
) -> list[Record]:
    """Return a record for each original node."""
    anchors = {
        node: anchor for anchor, swap in swaps.items() for node in (anchor, *swap.absorbed, *swap.shared)
    }
    # Of several nodes that stand for one, such as a product and the reshapes around it, the product counts.
    runners: dict[ir.Node, ir.Node] = {}
    for node in sorted(origins, key=lambda node: (node in anchors, node in reasons)):
        if node.graph is not None or node in anchors:
            runners.update(dict.fromkeys(origins[node], node))

    records = []
    for origin, name in names.items():
        runner = runners.get(origin)
        if runner is None:
            records.append(Record(name, origin.op_type, None))
        elif runner not in anchors:
            records.append(Record(name, origin.op_type, runner.name, reason=reasons.get(runner, "")))
        else:
            swap = swaps[anchors[runner]]
            precision, reason = swap.precision[:2] if swap.precision else (None, None)
            records.append(
                Record(name, origin.op_type, anchors[runner].name, swap.operator, precision, reason or "")
            )
    return records
