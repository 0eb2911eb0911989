"""What a rule answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from ..._bindings.numpy import engine


class Precision(NamedTuple):
    """That of a node's products, as the engine's rule has chosen it."""

    name: str
    reason: str | None  # why it, or that of the input, is wider than was asked
    of_input: str | None = None  # of a recurrent node's first product
    allowed: str | None = None  # what a convolution is given, and a file may round it to; it may choose wider

    @classmethod
    def of_cell(cls, wanted: str, inputs: int, hidden: int, raw: bool) -> Precision:
        """Return that of a recurrent node with so many inputs and hidden units."""
        name, reason = engine.choose_precision("recurrent", wanted, max(inputs, hidden), hidden)
        of_input, input_reason = engine.choose_precision("recurrent", name, inputs, hidden, raw=raw)
        return cls(name, reason or input_reason, of_input)

    def attributes(self) -> dict[str, int]:
        names = {"precision": self.allowed or self.name, "input_precision": self.of_input}
        return {key: engine.PRECISIONS[name] for key, name in names.items() if name}


class Swap(NamedTuple):
    """One of our nodes, in place of the node that the rule was shown."""

    operator: str
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value | None]  # the values that it makes from now on
    attributes: dict[str, Any]
    precision: Precision | None
    absorbed: Sequence[ir.Node] = ()  # the other nodes whose work it does
    shared: Sequence[ir.Node] = ()  # those whose work it does too, but which other nodes may still read
    title: str = ""  # what it stands for, if the operator of the node does not say


class Left(Exception):
    """A node stays as it is. The text completes "it is left because"."""


def numbered(name: str, values: Sequence[Any]) -> dict[str, Any]:
    """Return a list as attributes, which are all single values."""
    return {f"{name}_{index}": value for index, value in enumerate(values)}
