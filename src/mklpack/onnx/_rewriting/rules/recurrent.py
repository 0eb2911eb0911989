"""RNN, LSTM and GRU, and ONNX Runtime's DynamicQuantizeLSTM."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from ..._graphs.gates import GATES, PEEPHOLES, ROLES, activations_of
from ..._graphs.values import attributes_of, inputs_of, is_used
from ..packed_inputs import PACKED_INPUTS
from ..swap import Left, Precision, Swap, numbered
from .activations import cell_activation_attributes
from .context import Context

_TYPES = (ir.DataType.FLOAT, ir.DataType.INT8, ir.DataType.UINT8)


def swap_recurrent(node: ir.Node, context: Context) -> Swap:
    """Return our Recurrent, which has the same inputs and outputs."""
    given = attributes_of(node)
    quantized = node.op_type == "DynamicQuantizeLSTM"
    kind = "LSTM" if quantized else node.op_type
    inputs = [
        context.weight(value, _TYPES) if value and position in PACKED_INPUTS["Recurrent"] else value
        for position, value in enumerate(node.inputs)
    ]
    if given.get("layout", 0) != 0:
        raise Left("its layout is not 0")
    if not given.get("clip", math.inf) > 0:
        raise Left("its clip is not positive")
    outputs = [value if is_used(value) else None for value in node.outputs]
    if not any(outputs):
        raise Left("its outputs are not used")

    order, absorbed = [0, 1, 2, 3], []
    transpose = context.only_reader(node.outputs[0], "Transpose")
    if transpose and attributes_of(transpose).get("perm", ())[3:] == (3,):
        order, absorbed, outputs[0] = attributes_of(transpose)["perm"], [transpose], transpose.outputs[0]

    x, w = inputs_of(node)[:2]
    sizes = context.dims(w)[-2 if quantized else -1], given["hidden_size"]
    if quantized:  # it rounds its input to int8, raw or not
        precision = Precision.of_cell("int8", *sizes, raw=False)
    else:
        precision = Precision.of_cell(context.wanted(node), *sizes, raw=context.is_raw(x))
    direction = given.get("direction", "forward")
    attributes = {
        "kind": kind.lower(),
        "hidden_size": given["hidden_size"],
        "bidirectional": direction == "bidirectional",
        "reverse": direction == "reverse",
        "reset_first": kind == "GRU" and not given.get("linear_before_reset"),
        "input_forget": bool(given.get("input_forget")),
        "clip": 0.0 if given.get("clip", math.inf) == math.inf else given["clip"],
        "y_step_axis": order.index(0),
        "y_sequence_axis": order.index(2),
        **numbered("gate", GATES[kind].places()),
        **numbered("peephole", PEEPHOLES.places()),
        **_activations(kind, given, 1 + (direction == "bidirectional")),
    }
    return Swap("Recurrent", inputs, outputs, attributes, precision, absorbed)


def _activations(kind: str, given: dict[str, Any], directions: int) -> dict[str, Any]:
    try:
        listed = activations_of(kind, given, directions)
    except ValueError as error:
        raise Left(str(error)) from error
    supplied = min(len(given.get(name, ())) for name in ("activation_alpha", "activation_beta"))
    if "identity" in listed and supplied < len(listed) * directions:
        raise Left("ONNX Runtime has its own defaults for Affine")
    if given.get("input_forget") and listed[0] != "sigmoid":
        raise Left("it has input_forget with a gate that is not Sigmoid")
    return cell_activation_attributes(dict(zip(ROLES[kind], listed, strict=True)))
