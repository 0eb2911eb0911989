"""Recognises the equations of a recurrent cell that an exporter has spelled out in plain operators.

They are PyTorch's or Keras's. The operands of a sum or a product may come in any order, and so may the gates,
which may be cut from one wide product or each have their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir

from ...._base.activation_spec import ActivationLike
from ..._graphs.constants import scalar, sliced_axes, split_axis, split_part
from ..._graphs.values import attributes_of, input_of, inputs_of, made_by
from ..swap import Left
from .activations import activation_of, fused_activation
from .cell_weights import Part, part_of
from .context import Context

_DEEPEST_SUM = 5  # in nodes, from a gate back to its products


class Mismatch(Exception):
    """The nodes are not what was looked for."""


def require(condition: Any) -> None:
    if not condition:
        raise Mismatch


class Product(NamedTuple):
    operand: ir.Value
    weights: Part
    node: ir.Node


class Sum(NamedTuple):
    products: list[Product]
    biases: list[Part]


class Gate(NamedTuple):
    """Each pair has the input's side first."""

    activation: ActivationLike
    products: Sequence[Product]
    biases: Sequence[Part | None]


class Cell(NamedTuple):
    kind: str
    x: ir.Value
    h: ir.Value
    gates: Sequence[Gate]  # in our order
    activations: dict[str, ActivationLike]  # by role
    nodes: list[ir.Node]
    reset_first: bool = False
    c: ir.Value | None = None
    new_c: ir.Value | None = None

    @property
    def hidden_size(self) -> int:
        return len(self.gates[0].products[1].weights.units)


def find_cell(
    new_h: ir.Value, kinds: Sequence[str], is_state: Callable[[ir.Value], bool], context: Context
) -> Cell | None:
    """Return the cell, of one of these kinds, that makes `new_h`.

    An LSTM and a plain RNN add both their products alike. `is_state` tells which operand to take for h.
    """
    for kind in kinds:
        matcher = _Matcher(new_h, is_state, context)
        try:
            return {"lstm": matcher.lstm, "gru": matcher.gru, "rnn": matcher.rnn}[kind](new_h)
        except (Mismatch, Left):
            continue
    return None


class _Matcher:
    """Walks back from a cell's output. Each method takes a value, and raises `Mismatch`."""

    def __init__(self, new_h: ir.Value, is_state: Callable[[ir.Value], bool], context: Context) -> None:
        self._graph, self._is_state, self._context = new_h.graph, is_state, context
        self._nodes: list[ir.Node] = []

    def rnn(self, new_h: ir.Value) -> Cell:
        """h' = candidate(x W + h R + b)"""
        gate = self._gate(new_h)
        return self._cell("rnn", [gate], {"candidate": gate.activation})

    def lstm(self, new_h: ir.Value) -> Cell:
        """h' = gate(o) output(c'), where c' = gate(f) c + gate(i) candidate(g)"""
        o, (output, new_c) = self._either("Mul", self._gate, self._activated, new_h)
        added = partial(self._either, "Mul", self._gate, self._gate)
        (i, g), (f, c) = self._either("Add", added, partial(self._either, "Mul", self._gate, _any), new_c)
        i, g = (i, g) if i.activation == f.activation else (g, i)
        require(i.activation == f.activation == o.activation)
        cell = self._cell(
            "lstm", [i, f, g, o], {"gate": f.activation, "candidate": g.activation, "output": output}
        )
        require(self._context.rank(c) in (1, 2) and (self._context.shape(c) or [])[-1] == cell.hidden_size)
        return cell._replace(c=c, new_c=new_c)

    def gru(self, new_h: ir.Value) -> Cell:
        """h' = gate(z) h + (1 - gate(z)) n, which PyTorch writes as (h - n) gate(z) + n"""
        z, h, n = self._any_of(self._keras_blend, self._pytorch_blend, value=new_h)
        candidate, r, reset_first = self._any_of(self._reset_after, self._reset_first, value=n)
        update = self._gate(z)
        require(r.activation == update.activation)

        x = candidate.products[0].operand
        if reset_first:
            reset = candidate.products[1].operand.producer()
            require(reset and h in reset.inputs)
            candidate = candidate._replace(
                products=[candidate.products[0], candidate.products[1]._replace(operand=h)]
            )
        gates = [gate if gate.products[0].operand is x else _reversed(gate) for gate in (r, update)]
        cell = self._cell(
            "gru", [*gates, candidate], {"gate": r.activation, "candidate": candidate.activation}
        )
        require(cell.h is h)
        return cell._replace(reset_first=reset_first)

    # ---- The parts of a GRU ----

    def _pytorch_blend(self, new_h: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        moved = partial(self._either, "Mul", partial(self._operands, "Sub"), _any)
        ((h, subtracted), z), n = self._either("Add", moved, _any, new_h)
        require(subtracted is n)
        return z, h, n

    def _keras_blend(self, new_h: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        renewed = partial(self._either, "Mul", partial(self._operands, "Sub"), _any)
        ((one, z), n), kept = self._either("Add", renewed, partial(self._operands, "Mul"), new_h)
        require(self._number(one) == 1 and z in kept)
        return z, kept[kept[0] is z], n

    def _reset_after(self, n: ir.Value) -> tuple[Gate, Gate, bool]:
        """n = candidate(x W + b + gate(r) (h R + b))"""
        activation, total = self._activated(n)
        gated = partial(self._either, "Mul", self._sum, self._gate)
        of_x, (of_h, r) = self._either("Add", self._sum, gated, total)
        require(all(len(side.products) == 1 >= len(side.biases) for side in (of_x, of_h)))
        biases = [side.biases[0] if side.biases else None for side in (of_x, of_h)]
        return Gate(activation, of_x.products + of_h.products, biases), r, False

    def _reset_first(self, n: ir.Value) -> tuple[Gate, Gate, bool]:
        """n = candidate(x W + (gate(r) h) R + b)"""

        def with_reset_second(gate: Gate) -> tuple[Gate, Gate, bool]:
            return gate, self._either("Mul", self._gate, _any, gate.products[1].operand)[0], True

        candidate = self._gate(n)
        known = len(self._nodes)
        try:
            return with_reset_second(candidate)
        except Mismatch:
            del self._nodes[known:]
            return with_reset_second(_reversed(candidate))

    # ---- Gates ----

    def _cell(self, kind: str, gates: Sequence[Gate], activations: dict[str, ActivationLike]) -> Cell:
        x, h = (product.operand for product in gates[0].products)
        sizes = len(gates[0].products[0].weights.inputs), len(gates[0].products[0].weights.units)
        for gate in gates:
            require([product.operand for product in gate.products] == [x, h])
            require(tuple(len(product.weights.inputs) for product in gate.products) == sizes)
            require(
                len(gate.products[0].weights.units) == len(gate.products[1].weights.units) == sizes[1] > 0
            )
        return Cell(kind, x, h, gates, activations, list(dict.fromkeys(self._nodes)))

    def _gate(self, value: ir.Value) -> Gate:
        if (node := value.producer()) and node.op_type == "FusedGemm":
            activation = fused_activation(node)
            products, biases = self._product(self._take(node), _DEEPEST_SUM)
        else:
            activation, total = self._activated(value)
            products, biases = self._sum(total)
        require(activation and len(products) == 2 and len(biases) <= 2)
        gate = Gate(activation or "", products, [*biases, None, None][:2])
        first, second = [
            (len(weights.inputs) == len(weights.units), self._is_state(operand))
            for operand, weights, _ in products
        ]
        return _reversed(gate) if first > second else gate

    def _activated(self, value: ir.Value) -> tuple[ActivationLike, ir.Value]:
        """Return an activation, and what it is applied to."""
        if (node := value.producer()) and (activation := activation_of(node)):
            return activation, inputs_of(self._take(node))[0]
        return self._hard_sigmoid(value)

    def _hard_sigmoid(self, value: ir.Value) -> tuple[ActivationLike, ir.Value]:
        """Keras 3 writes clip(x + 3, 0, 6) / 6, and Keras 2 clip(0.2 x + 0.5, 0, 1)."""
        scale, slope = 1.0, 1.0
        if made_by(value, "Mul"):
            scale, value = self._either("Mul", self._number, _any, value)
        clip = self._node(value, "Clip")
        given = attributes_of(clip)
        low, high = (
            given[key] if key in given else self._number(input_of(clip, i))
            for i, key in [(1, "min"), (2, "max")]
        )
        require(low == 0 < high and math.isclose(high * scale, 1, rel_tol=1e-6))
        shift, value = self._either("Add", self._number, _any, inputs_of(clip)[0])
        if made_by(value, "Mul"):
            slope, value = self._either("Mul", self._number, _any, value)
        return ("hard_sigmoid", {"alpha": slope * scale, "beta": shift * scale}), value

    # ---- Sums of products ----

    def _sum(self, value: ir.Value, depth: int = _DEEPEST_SUM) -> Sum:
        require(depth > 0)
        node = self._node(value, "Add", "Gemm", "MatMul", "Split", "Slice")
        if node.op_type == "Add":
            return self._total([], inputs_of(node), depth)
        if node.op_type in ("Gemm", "MatMul"):
            return self._product(node, depth)
        products, biases = self._sum(inputs_of(node)[0], depth - 1)
        if node.op_type == "Slice":
            bounds = sliced_axes(node, 2) or {}
        else:
            bounds = {split_axis(node, 2): split_part(value, len(products[0].weights.units))}  # type: ignore[dict-item]
        require(list(bounds) == [1] and bounds[1])
        return Sum(
            [product._replace(weights=product.weights.cut_units(bounds[1])) for product in products],
            [bias.cut_units(bounds[1]) for bias in biases],
        )

    def _product(self, node: ir.Node, depth: int) -> Sum:
        given, (operand, stored, *addend) = attributes_of(node), inputs_of(node)
        weights, rank = part_of(stored, self._context)
        require(rank == 2 and given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA"))
        require(node.op_type != "MatMul" or self._context.rank(operand) == 2)
        product = Product(operand, weights._replace(transposed=bool(given.get("transB"))), node)
        return self._total([product], addend, depth)

    def _total(self, products: list[Product], terms: Sequence[ir.Value], depth: int) -> Sum:
        biases = []
        for term in terms:
            try:
                biases.append(part_of(term, self._context)[0])
            except Left:
                more = self._sum(term, depth - 1)
                products, biases = products + more.products, biases + more.biases
        widths = {len(part.units) for part in (*biases, *(product.weights for product in products))}
        require(products and len(widths) == 1 and all(len(bias.rows) == 1 for bias in biases))
        return Sum(products, biases)

    # ---- Nodes ----

    def _take(self, node: ir.Node) -> ir.Node:
        require(node.graph is self._graph and self._context.is_free(node))
        self._nodes.append(node)
        return node

    def _node(self, value: ir.Value, *operators: str) -> ir.Node:
        if (node := made_by(value, *operators)) is None:
            raise Mismatch
        return self._take(node)

    def _operands(self, operator: str, value: ir.Value) -> list[ir.Value]:
        return inputs_of(self._node(value, operator))

    def _number(self, value: ir.Value | None) -> float:
        number = scalar(value)
        if number is None or value is None or len(self._context.dims(value)) > 2:
            raise Mismatch
        return number

    def _either(
        self,
        operator: str,
        first: Callable[[ir.Value], Any],
        second: Callable[[ir.Value], Any],
        value: ir.Value,
    ) -> Any:
        """Match the two operands of a node, whichever comes first."""
        a, b = self._operands(operator, value)
        return self._any_of(lambda _: (first(a), second(b)), lambda _: (first(b), second(a)), value=value)

    def _any_of(self, first: Callable[[Any], Any], second: Callable[[Any], Any], value: Any) -> Any:
        known = len(self._nodes)
        try:
            return first(value)
        except (Mismatch, Left):
            del self._nodes[known:]
            return second(value)


def _any(value: ir.Value) -> ir.Value:
    return value


def _reversed(gate: Gate) -> Gate:
    """Return a gate with its two products exchanged, and their biases if each has one."""
    biases = gate.biases[::-1] if all(gate.biases) else gate.biases
    return gate._replace(products=gate.products[::-1], biases=biases)
