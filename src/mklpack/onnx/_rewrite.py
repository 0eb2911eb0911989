"""Swaps the nodes of an optimised model for our operators, in every graph."""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import onnx
from onnx import helper

from .._base import backends
from ._graph import Graph
from ._swap import Left, Settings, Swap
from ._swap_cells import swap_cell
from ._swap_products import swap_convolution, swap_dense
from ._swap_recurrent import swap_recurrent

DOMAIN = "ai.mklpack"

_RULES = {
    ("", "RNN"): swap_recurrent,
    ("", "LSTM"): swap_recurrent,
    ("", "GRU"): swap_recurrent,
    ("com.microsoft", "DynamicQuantizeLSTM"): swap_recurrent,
    ("", "MatMul"): swap_dense,
    ("", "Gemm"): swap_dense,
    ("com.microsoft", "FusedMatMul"): swap_dense,
    ("com.microsoft", "FusedGemm"): swap_dense,
    ("", "Conv"): swap_convolution,
    ("com.microsoft", "FusedConv"): swap_convolution,
}


class Outcome:
    """What became of the nodes that we might have taken."""

    def __init__(self) -> None:
        self.taken: Counter[str] = Counter()  # by operator
        self.names: set[str] = set()  # of those, and of the nodes that they absorbed
        self.left: Counter[tuple[str, str]] = Counter()  # by operator and reason

    def reasons(self) -> list[str]:
        """Return a clause for each kind of node that was left."""
        return [f"{count} {op} left, because {why}" for (op, why), count in self.left.most_common()]

    def why_none(self) -> str:
        return "; ".join(self.reasons()) or "it has no RNN, LSTM, GRU, MatMul, Gemm or Conv node"


def rewrite(model: onnx.ModelProto, settings: Settings) -> Outcome:
    """Change `model` in place. No weight's values are read."""
    rewriter = _Rewriter(settings)
    rewriter.visit(Graph.of(model))
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return rewriter.outcome


class _Rewriter:
    def __init__(self, settings: Settings) -> None:
        self.outcome = Outcome()
        self._settings = settings
        self._keys: defaultdict[Hashable, str] = defaultdict(lambda: uuid.uuid4().hex)
        self._graphs: list[Graph] = []  # alive, so that no other tensor or node takes the id of one of theirs
        self._absorbed: set[int] = set()

    def visit(self, graph: Graph) -> None:
        self._graphs.append(graph)
        for inner in graph.inner():
            self.visit(inner)
        for node in graph.nodes:
            if node.op_type in ("Add", "Mul") and (swap := swap_cell(node, graph, self._settings)):
                self._replace(node, swap, graph, f"unrolled {swap.attributes['kind'].upper()} cell")
        for node in graph.nodes:
            if (rule := _RULES.get((node.domain, node.op_type))) and id(node) not in self._absorbed:
                try:
                    self._replace(node, rule(node, graph, self._settings), graph, node.op_type)
                except Left as reason:
                    self.outcome.left[node.op_type, str(reason)] += 1
        graph.remove(self._absorbed)

    def _replace(self, node: onnx.NodeProto, swap: Swap, graph: Graph, what: str) -> None:
        self.outcome.taken[what] += 1
        self.outcome.names.update(each.name for each in (node, *swap.absorbed))
        self._absorbed.update(map(id, swap.absorbed))
        for name in swap.outputs:
            graph.keep_shape(name)
        attributes: dict[str, Any] = swap.attributes | {
            "backend": backends.CODES[self._settings.backend],
            "threads": self._settings.threads,
            "weights": self._keys[swap.operator, swap.weights],
        }
        node.CopyFrom(
            helper.make_node(swap.operator, swap.inputs, swap.outputs, node.name, domain=DOMAIN, **attributes)
        )
