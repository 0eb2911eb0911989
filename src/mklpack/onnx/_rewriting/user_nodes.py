"""The nodes of the user's file, by whose names a plan is read and an outcome is written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from ..._base import plans
from .._arguments import Precision
from .._graphs.origins import paths_of, trace
from .._graphs.values import name_of
from .changes import Change, Changes
from .outcome import Record
from .swap import Swap

_SEPARATORS = "/."  # in a name, of the layers that lie within each other
_WIDEST_FIRST = "float32", "int16", "bfloat16", "int8"


class BadPlan(Exception):
    """It becomes a ValueError only past a session's constructor, which takes one for a provider's failure."""


def widest(precisions: Iterable[str]) -> str:
    return min(precisions, key=_WIDEST_FIRST.index)


class UserNodes:
    """Which of them each node of an optimised model stands for."""

    def __init__(
        self,
        model: ir.Model,
        precision: Precision | None,
        original: Callable[[], ir.Model | None],
        changes: Changes,
    ) -> None:
        """Only a plan needs the original to be read. Without one, the nodes are those of `model` itself."""
        self._plan = plans.as_plan(precision)
        self.narrows = any(each != "float32" for each in self._plan.values())
        self._paths: dict[ir.Node, list[str]] = {}
        self._origins: dict[ir.Node, list[ir.Node]] = {}
        with changes.noting_faults(Change("tracing names")):
            users_model = (isinstance(precision, Mapping) and original()) or model
            self._paths = paths_of(users_model)
            self._origins = trace(model, users_model)
        if self._paths and self._plan.keys() - {""}:
            try:
                plans.check_names(self._plan, [path[0] for path in self._paths.values()], _SEPARATORS)
            except ValueError as error:
                raise BadPlan(str(error)) from None

    def precision_of(self, node: ir.Node) -> str:
        """Return what the plan asks for a node. One that cannot be traced gets no narrower than any other."""
        plan = self._plan
        if not self._origins.get(node):
            return plan.get(name_of(node)) or widest([plan.get("", "float32"), *plan.values()])
        own, *around = self._paths[self._origins[node][0]]
        return plan.get(own) or plans.precision_of(plan, own, *around, separators=_SEPARATORS)

    def records(self, swaps: dict[ir.Node, Swap], reasons: dict[ir.Node, str]) -> list[Record]:
        """Return one for each of the user's nodes, once the swaps have been made."""
        anchors = {
            node: anchor for anchor, swap in swaps.items() for node in (anchor, *swap.absorbed, *swap.shared)
        }
        # Of several nodes that stand for one, such as a product and its reshapes, the product counts.
        runners: dict[ir.Node, ir.Node] = {}
        for node in sorted(self._origins, key=lambda node: (node in anchors, node in reasons)):
            if node.graph is not None or node in anchors:
                runners.update(dict.fromkeys(self._origins[node], node))

        records = []
        for origin, (name, *_) in self._paths.items():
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
