"""One step of an LSTM or a GRU that an exporter has spelled out in plain operators."""

from __future__ import annotations

from functools import partial
from typing import Any

import onnx_ir as ir

from ..._graphs.values import source_of
from ..swap import Precision, Swap, numbered
from .activations import cell_activation_attributes
from .cell_equations import Cell, find_cell
from .cell_weights import joined
from .context import Context

_CUTS = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")


def swap_cell(node: ir.Node, context: Context) -> Swap | None:
    """Return our Cell, if `node` makes the new h of one."""
    new_h = node.outputs[0]
    cell = find_cell(new_h, ["lstm", "gru"], lambda value: not context.is_raw(value), context)
    if cell is None:
        return None
    if _is_kept_with_c(cell.x, cell) and not _is_kept_with_c(cell.h, cell):
        cell = find_cell(new_h, ["lstm"], partial(_is_kept_with_c, cell=cell), context) or cell
    outputs = [new_h, cell.new_c] if cell.new_c else [new_h]
    made, own = {value for each in cell.nodes for value in each.outputs}, set(cell.nodes)
    if not made.isdisjoint([cell.x, cell.h, cell.c]) or any(
        value.is_graph_output() or not own.issuperset(value.consumers()) for value in made.difference(outputs)
    ):
        return None  # something else needs one of its gates

    for value in outputs:
        if context.shape(value) is None:  # the next step's c must be known to be a row of states
            value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([None, cell.hidden_size])
    weights, attributes, precision = describe(cell, context)
    inputs, title = [cell.x, cell.h, cell.c, *weights], f"unrolled {cell.kind.upper()} cell"
    return Swap("Cell", inputs, outputs, attributes, precision, cell.nodes, title=title)


def describe(cell: Cell, context: Context) -> tuple[list[ir.Value | None], dict[str, Any], Precision]:
    """Return what Cell and CellLoop share: their two matrices and two biases, attributes and precision."""
    starts = [gate.products[0].weights.units.start for gate in cell.gates]
    order = sorted(range(len(starts)), key=starts.__getitem__)  # that of the stored weights
    gates = [cell.gates[index] for index in order]
    matrices = [joined([gate.products[side].weights for gate in gates], context) for side in (0, 1)]
    biases = [joined([gate.biases[side] for gate in gates], context) for side in (0, 1)]
    attributes = {
        "kind": cell.kind,
        "hidden_size": cell.hidden_size,
        "reset_first": cell.reset_first,
        "input_transposed": matrices[0][1],
        "hidden_transposed": matrices[1][1],
        **numbered("gate", [order.index(index) for index in range(len(order))]),
        **cell_activation_attributes(cell.activations),
    }

    products = [product for gate in gates for product in gate.products]
    inputs, hidden = (len(product.weights.inputs) for product in products[:2])
    wanted = context.wanted(*(product.node for product in products))
    precision = Precision.of_cell(wanted, inputs, hidden, raw=context.is_raw(cell.x))
    either_is_input = cell.kind == "lstm" and inputs == hidden and not _is_kept_with_c(cell.h, cell)
    if either_is_input and context.is_raw(cell.h):
        precision = precision._replace(name=precision.of_input or precision.name)
    return [tensor for tensor, _ in matrices + biases], attributes, precision


def _is_kept_with_c(operand: ir.Value, cell: Cell) -> bool:
    """Tell whether this operand of an LSTM alone is cut from the same tensor as c. Then it is h."""
    if cell.c is None:
        return False
    own, x, h, c = (source_of(value, *_CUTS) for value in (operand, cell.x, cell.h, cell.c))
    return own is c and x is not h
