"""The arithmetic between convolutions: gates, residual sums, Snake and norms, each as one pass over memory.

A formula is a list of steps on tensors of three axes, which broadcast. A step names earlier ones by number.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ...._bindings.numpy import engine
from ..._graphs.constants import integers, scalar, split_axis, split_part
from ..._graphs.values import attributes_of, inputs_of, is_standard, made_by
from ..swap import Swap
from .activations import ACTIVATION_NODES, activation_attributes, activation_of
from .context import Context

_ARITHMETIC = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
_NORMS = ("BatchNormalization", "InstanceNormalization")
FORMULA_NODES = (*_ARITHMETIC, *_NORMS, *ACTIVATION_NODES, "Pow", "ReduceMean", "Sin", "Sqrt")
_SLOW_ALONE = ("Elu", "Sin", "Softplus")  # ONNX Runtime's own take several times as long as ours

_MOST_INPUTS, _MOST_STEPS = 16, 64  # as in _bindings/onnxruntime/formula.cpp


def swap_formula(node: ir.Node, context: Context) -> Swap | None:
    """Return our Formula for `node` and the nodes that serve only it, if there are any."""
    if not context.convolves or not _is_step(node, context):
        return None
    members = [node]
    for member in members:  # which grows, so that each comes after all its readers
        for source in () if member.op_type == "Split" else member.predecessors():  # it cuts up an input
            if len(members) < _MOST_STEPS and source not in members and _may_join(source, members, context):
                members.append(source)
    while not (formula := _Formula(members, context)).fits():
        members.pop()
    if len(members) == 1 and node.op_type not in _SLOW_ALONE:
        return None
    attributes: dict[str, Any] = {"steps": len(formula.steps), "precision": engine.PRECISIONS["float32"]}
    for place, step in enumerate(formula.steps):
        attributes.update({f"step_{place}_{key}": value for key, value in step.items()})
    return Swap(
        "Formula", formula.inputs, node.outputs[:1], attributes, None, members, title="run of arithmetic"
    )


def _is_step(node: ir.Node, context: Context) -> bool:
    """Tell whether a formula can do the work of `node`."""
    result = node.outputs[0]
    if context.rank(result) != 3 or result.dtype != ir.DataType.FLOAT or len(node.outputs) != 1:
        return False
    given = attributes_of(node)
    if is_standard(node, "Pow"):
        return scalar(node.inputs[1]) == 2 and context.rank(inputs_of(node)[0]) == 3
    if is_standard(node, "ReduceMean"):
        return integers(node, "axes", 1) in ([2], [-1]) and given.get("keepdims", 1) == 1
    if is_standard(node, *_NORMS):
        floats = all(value.dtype == ir.DataType.FLOAT for value in inputs_of(node))
        return floats and not given.get("training_mode") and given.get("spatial", 1) == 1
    return is_standard(node, *_ARITHMETIC, "Sin", "Sqrt") or activation_of(node) is not None


def _may_join(node: ir.Node, members: list[ir.Node], context: Context) -> bool:
    """Tell whether `node` serves only the members, and costs no more among them."""
    if node.graph is not members[0].graph or not context.is_free(node):
        return False
    if any(value.is_graph_output() or not set(value.consumers()).issubset(members) for value in node.outputs):
        return False
    if is_standard(node, "Split"):
        return all(_channels_of(value, context) for value in node.outputs)
    if not _is_step(node, context):
        return False
    own, whole = (context.shape(each.outputs[0]) or [] for each in (node, members[0]))
    return own[1] != 1 or own[2] == 1 or whole[1] == 1  # else its one row would be computed for each channel


def _channels_of(value: ir.Value, context: Context) -> dict[str, int] | None:
    """Return which of its input's channels an output of a Split is, if it is some."""
    split = made_by(value, "Split")
    shape = context.shape(inputs_of(split)[0]) if split else None
    if not split or not shape or len(shape) != 3 or split_axis(split, 3) != 1 or shape[1] is None:
        return None
    bounds = split_part(value, shape[1])
    return {"start": bounds.start, "stop": bounds.stop, "channels": shape[1]} if bounds else None


class _Formula:
    """The steps that give the output of the first of `members`. Whatever other nodes make is an input."""

    def __init__(self, members: list[ir.Node], context: Context) -> None:
        self.inputs: list[ir.Value] = []
        self.steps: list[dict[str, Any]] = []
        self._members, self._context = members, context
        self._places: dict[ir.Value, int] = {}
        self._place(members[0].outputs[0])

    def fits(self) -> bool:
        return len(self.inputs) <= _MOST_INPUTS and len(self.steps) <= _MOST_STEPS

    def _place(self, value: ir.Value) -> int:
        if value not in self._places:
            self._places[value] = self._translate(value)
        return self._places[value]

    def _translate(self, value: ir.Value) -> int:
        node, number = value.producer(), scalar(value)
        if number is not None and self._context.dims(value) == ():  # any other may add axes to the result
            return self._step("constant", value=float(number))
        if node is None or node not in self._members:
            return self._read("input", value)
        operands = inputs_of(node)
        if node.op_type == "Split":
            return self._read("channels", operands[0], **(_channels_of(value, self._context) or {}))

        x = self._place(operands[0])
        if node.op_type in _ARITHMETIC:
            return self._step(_ARITHMETIC[node.op_type], first=x, second=self._place(operands[1]))
        if node.op_type in _NORMS:
            return self._norm(node, x)
        if node.op_type == "Pow":
            return self._step("multiply", first=x, second=x)
        if node.op_type in ("ReduceMean", "Sin"):
            return self._step("mean" if node.op_type == "ReduceMean" else "sine", first=x)
        return self._activate("sqrt" if node.op_type == "Sqrt" else activation_of(node), x)

    def _norm(self, node: ir.Node, x: int) -> int:
        """(x - mean) (scale / sqrt(variance + epsilon)) + shift"""
        scale, shift, *stored = (self._read("per_channel", value) for value in inputs_of(node)[1:])
        centred = self._step("subtract", first=x, second=stored[0] if stored else self._step("mean", first=x))
        if stored:
            variance = stored[1]
        else:
            variance = self._step("mean", first=self._step("multiply", first=centred, second=centred))
        epsilon = self._step("constant", value=attributes_of(node).get("epsilon", 1e-5))
        deviation = self._activate("sqrt", self._step("add", first=variance, second=epsilon))
        gain = self._step("divide", first=scale, second=deviation)
        return self._step("add", first=self._step("multiply", first=centred, second=gain), second=shift)

    def _activate(self, activation: Any, x: int) -> int:
        return self._step("activate", first=x, **activation_attributes("activation", activation))

    def _read(self, kind: str, value: ir.Value, **more: int) -> int:
        if value not in self.inputs:
            self.inputs.append(value)
        return self._step(kind, input=self.inputs.index(value), **more)

    def _step(self, kind: str, **fields: Any) -> int:
        self.steps.append({"kind": kind, **fields})
        return len(self.steps) - 1
