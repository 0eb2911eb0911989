"""Finds LSTM and GRU cells that an exporter has spelled out in plain operators, and makes each one node.

The equations are PyTorch's, with the operands of a sum or product, and the gates, in any order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
from onnx import numpy_helper

from ._graph import Graph
from ._protos import attributes_of, input_of
from ._swap import Left, Settings, Swap, precisions, weight


class _Mismatch(Exception):
    """The nodes are not a cell."""


class _Product(NamedTuple):
    operand: str
    weights: str
    transposed: bool  # the weights are (columns, k)
    k: int
    columns: int


class _Sum(NamedTuple):
    products: list[_Product]
    biases: list[str]


class _Gate(NamedTuple):
    """One of the equal parts into which a Split cuts a value's columns."""

    source: str
    place: int


class _Cell(NamedTuple):
    kind: str
    input_side: _Product
    hidden_side: _Product
    biases: Sequence[str]  # of each side, or empty
    places: Sequence[int]  # of the gates, in our order
    c: str = ""
    new_c: str = ""


class _Matcher:
    """Walks back from a cell's output. Each method takes a value's name, and raises `_Mismatch`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes: list[onnx.NodeProto] = []

    def lstm(self, new_h: str) -> _Cell:
        """h' = sigmoid(o) tanh(c'), where c' = sigmoid(f) c + sigmoid(i) tanh(g)"""

        def activated(function: str, name: str) -> _Gate:
            return self._gate(4, *self._operands(function, name))

        sigmoid, tanh = partial(activated, "Sigmoid"), partial(activated, "Tanh")
        o, (new_c,) = self._either("Mul", sigmoid, partial(self._operands, "Tanh"), new_h)
        kept, added = partial(self._either, "Mul", sigmoid, str), partial(self._either, "Mul", sigmoid, tanh)
        (i, g), (f, c) = self._either("Add", added, kept, new_c)
        products, biases = self._sum(_common_source([i, f, g, o]))
        _require(len(products) == 2 and len(biases) <= 2)
        # Both products are added alike, so any that is wide enough will do for h.
        x, h = sorted(products, key=lambda p: (4 * p.k == p.columns, not self._graph.is_raw(p.operand)))
        _require((self._graph.shape(c) or [])[1:] == [h.k])
        return _Cell("lstm", x, h, [*biases, "", ""][:2], [gate.place for gate in (i, f, g, o)], c, new_c)

    def gru(self, new_h: str) -> _Cell:
        """h' = (h - n) sigmoid(z + z_h) + n, where n = tanh(n_x + n_h sigmoid(r + r_h))"""
        gate = partial(self._gate, 3)

        def opening(name: str) -> set[_Gate]:
            return set(map(gate, self._operands("Add", *self._operands("Sigmoid", name))))

        moved = partial(self._either, "Mul", partial(self._operands, "Sub"), opening)
        ((h, subtracted), z), n = self._either("Add", moved, str, new_h)
        reset = partial(self._either, "Mul", gate, opening)
        n_x, (n_h, r) = self._either("Add", gate, reset, *self._operands("Tanh", n))
        places = [min(r).place, min(z).place, n_x.place]
        sources = n_x.source, n_h.source
        _require([r, z, {n_x, n_h}] == [{_Gate(source, place) for source in sources} for place in places])
        _require(subtracted == n and len(set(places)) == 3)
        sides = [self._sum(source) for source in sources]
        _require(all(len(side.products) == 1 and len(side.biases) <= 1 for side in sides))
        _require(sides[1].products[0].operand == h)
        return _Cell(
            "gru", sides[0].products[0], sides[1].products[0], [[*s.biases, ""][0] for s in sides], places
        )

    def _node(self, name: str, *operators: str) -> onnx.NodeProto:
        node = self._graph.producer(name)
        if node is None or node.op_type not in operators:
            raise _Mismatch
        self.nodes.append(node)
        return node

    def _operands(self, operator: str, name: str) -> Sequence[str]:
        return list(self._node(name, operator).input)

    def _either(
        self, operator: str, first: Callable[[str], Any], second: Callable[[str], Any], name: str
    ) -> tuple[Any, Any]:
        """Match the two operands of a node, whichever comes first."""
        a, b = self._operands(operator, name)
        known = len(self.nodes)
        try:
            return first(a), second(b)
        except _Mismatch:
            del self.nodes[known:]
            return first(b), second(a)

    def _gate(self, count: int, name: str) -> _Gate:
        split = self._node(name, "Split")
        given = attributes_of(split)
        sizes = given.get("split", [0])
        if listed := input_of(split, 1):
            tensor = self._graph.constant(listed)
            if tensor is None or tensor.dims != [count] or self._graph.producer(listed):
                raise _Mismatch
            sizes = numpy_helper.to_array(tensor).tolist()
        _require(len(split.output) == count and given.get("axis", 0) in (1, -1) and len(set(sizes)) == 1)
        return _Gate(split.input[0], list(split.output).index(name))

    def _sum(self, name: str, depth: int = 3) -> _Sum:
        if self._graph.constant(name):
            return _Sum([], [name])
        node = self._node(name, "Add", "Gemm", "MatMul")
        products = [] if node.op_type == "Add" else [self._product(node)]
        _require(depth > 0)
        parts = [self._sum(term, depth - 1) for term in node.input[2 * len(products) :] if term]
        return _Sum(
            products + [p for part in parts for p in part.products],
            [b for part in parts for b in part.biases],
        )

    def _product(self, node: onnx.NodeProto) -> _Product:
        given, dims = attributes_of(node), weight(self._graph, node.input[1]).dims
        _require(
            len(dims) == 2 and given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        )
        _require(node.op_type == "Gemm" or len(self._graph.shape(node.input[0]) or []) == 2)
        transposed = bool(given.get("transB"))
        return _Product(node.input[0], node.input[1], transposed, dims[transposed], dims[not transposed])


def _require(condition: bool) -> None:
    if not condition:
        raise _Mismatch


def _common_source(gates: Sequence[_Gate]) -> str:
    _require(len({gate.source for gate in gates}) == 1 and len(set(gates)) == len(gates))
    return gates[0].source


def swap_cell(node: onnx.NodeProto, graph: Graph, settings: Settings) -> Swap | None:
    """Return our node for the cell whose new h comes from `node`, if there is one."""
    matcher = _Matcher(graph)
    try:
        cell = (matcher.lstm if node.op_type == "Mul" else matcher.gru)(node.output[0])
        x, h = cell.input_side, cell.hidden_side
        _require(x.columns == h.columns == len(cell.places) * h.k)
        biases = [weight(graph, name) if name else None for name in cell.biases]
        _require(all(list(bias.dims) in ([h.columns], [1, h.columns]) for bias in biases if bias))
    except (_Mismatch, Left):
        return None

    nodes = list({id(each): each for each in matcher.nodes}.values())
    inputs = [x.operand, h.operand, cell.c, x.weights, h.weights, *cell.biases]
    outputs = [node.output[0], *filter(None, [cell.new_c])]
    made = {name for each in nodes for name in each.output}
    read = Counter(name for each in nodes for name in each.input)
    inner = made.difference(outputs)
    if not made.isdisjoint(inputs) or any(graph.uses(name) != read[name] for name in inner):
        return None  # something else needs one of its gates

    precision, input_precision = precisions(settings.precision, graph.is_raw(x.operand), max(x.k, h.k))
    if cell.kind == "lstm" and x.k == h.k and graph.is_raw(h.operand):
        precision = input_precision  # either may be the input
    attributes = {
        "kind": cell.kind,
        "hidden_size": h.k,
        "input_transposed": x.transposed,
        "hidden_transposed": h.transposed,
        **{f"gate_{index}": place for index, place in enumerate(cell.places)},
        "precision": precision,
        "input_precision": input_precision,
    }
    shared = *attributes.values(), *(id(graph.constant(name)) for name in inputs[3:])
    for name in outputs:
        graph.keep_shape(name, [None, h.k])
    return Swap("Cell", inputs, outputs, attributes, shared, [each for each in nodes if each is not node])
