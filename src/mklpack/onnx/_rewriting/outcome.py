"""What a rewrite did with each node of the user's file."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

OUR_FAULT = "This is mklpack's own fault, not the model's"


class Record(NamedTuple):
    """One node of the user's file."""

    name: str  # as a plan has it
    kind: str  # its operator
    node: str | None  # the name of the node that does its work now; None if ONNX Runtime has folded it away
    operator: str | None = None  # ours, or None if ONNX Runtime runs it
    precision: str | None = None  # of its products, if it is ours and has any
    reason: str = ""  # why it was left or kept wider than asked; empty for the kinds that we never take


@dataclass
class Outcome:
    """What became of a model's nodes."""

    records: list[Record] = field(default_factory=list)
    taken: Counter[str] = field(default_factory=Counter)  # by what they were
    left: Counter[tuple[str, str]] = field(default_factory=Counter)  # by operator and reason
    faults: list[str] = field(default_factory=list)  # our own errors, none of which cost the whole model

    def why_none(self) -> str:
        """Return why no node was taken."""
        clauses = [f"{count} {op} left, because {why}" for (op, why), count in self.left.most_common()]
        return "; ".join(clauses) or "it has no RNN, LSTM, GRU, MatMul, Gemm or Conv node"

    def fault_warning(self) -> str:
        return f"mklpack may have left some nodes, or kept them wider. {OUR_FAULT}: {'; '.join(self.faults)}"
