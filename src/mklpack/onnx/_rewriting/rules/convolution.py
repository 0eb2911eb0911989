"""Conv and ConvTranspose along one axis, with the padding, sum and activations around them."""

from __future__ import annotations

from functools import partial
from typing import Any

import onnx_ir as ir

from ...._bindings.numpy import engine
from ..._graphs.constants import constant, integers, scalar, sliced_axes
from ..._graphs.operators import CONVOLUTIONS
from ..._graphs.values import attributes_of, input_of, inputs_of, is_standard
from ..swap import Left, Precision, Swap
from .activations import activation_attributes, activation_of, fused_activation
from .context import Context

_AUTO_PADS = {"NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 2}
_PAD_MODES = {"constant": 0, "reflect": 1, "edge": 2}
_LONGEST_STEP = 2**24  # as in _bindings/onnxruntime/convolution.cpp


def swap_convolution(node: ir.Node, context: Context) -> Swap:
    """Return our Convolution."""
    operand, stored = inputs_of(node)[:2]
    filters, dims = context.weight(stored), context.dims(stored)
    if len(dims) != 3:
        raise Left("it is not along one axis")
    attributes = _geometry(node, taps=dims[2])

    shared = []
    if (pad := _feeder(operand, context)) and (padded := _with_pad(attributes, pad)):
        attributes, operand = padded, inputs_of(pad)[0]
        shared.append(pad)
    before = _feeder(operand, context)
    if before and (input_activation := activation_of(before)):
        operand = inputs_of(before)[0]
        shared.append(before)
    else:
        input_activation = None

    result, absorbed = node.outputs[0], []
    bias, addend, activation = input_of(node, 2), input_of(node, 3), fused_activation(node)
    cut = context.only_reader(result, "Slice")
    if cut and (cropped := _with_crop(attributes, dims[2], cut)):
        attributes, result = cropped, cut.outputs[0]
        absorbed.append(cut)
    if not bias and not activation and (add := context.only_reader(result, "Add")):
        units = dims[1] * attributes["groups"] if attributes["transposed"] else dims[0]
        if bias := _as_bias(inputs_of(add)[add.inputs[0] is result], units, context):
            result = add.outputs[0]
            absorbed.append(add)
    if not addend and not activation and (add := context.only_reader(result, "Add")):
        other = inputs_of(add)[add.inputs[0] is result]
        if _may_match(context.shape(other), context.shape(result)):
            addend, result = other, add.outputs[0]
            absorbed.append(add)
    if not activation and (reader := context.only_reader(result)) and (activation := activation_of(reader)):
        result = reader.outputs[0]
        absorbed.append(reader)

    precision = _precision(node, dims, attributes, bool(absorbed or shared), context)
    attributes |= activation_attributes("input_activation", input_activation)
    attributes |= activation_attributes("activation", activation)
    inputs = [operand, filters, bias, addend]
    return Swap("Convolution", inputs, [result], attributes, precision, absorbed, shared)


def _geometry(node: ir.Node, taps: int) -> dict[str, Any]:
    """Return the attributes that say which inputs each output reads, or raise `Left`."""
    given = attributes_of(node)
    transposed, auto_pad = node.op_type == "ConvTranspose", given.get("auto_pad", "NOTSET")
    steps = [*given.get("strides", [1]), *given.get("dilations", [1])]
    pads = [
        *(given.get("pads", [0, 0]) if auto_pad == "NOTSET" else [0, 0]),
        *given.get("output_padding", [0]),
    ]
    lengths = given.get("output_shape", []) if transposed else []
    if (
        (len(steps), len(pads), *given.get("kernel_shape", [taps])) != (2, 3, taps)
        or not all(0 <= number <= _LONGEST_STEP for number in (steps[0] - 1, steps[1] - 1, *steps, *pads))
        or pads[2] >= max(steps)
        or auto_pad not in _AUTO_PADS
        or (_AUTO_PADS[auto_pad] and not transposed and (steps[1] > 1 or steps[0] > taps))
        or len(lengths) > 1
        or not all(length > 0 for length in lengths)
    ):
        raise Left("its strides, dilations or pads are unusual")
    attributes = {
        "transposed": transposed,
        "groups": given.get("group", 1),
        "stride": steps[0],
        "dilation": steps[1],
        "padding": _AUTO_PADS[auto_pad],
        "pad_before": pads[0],
        "pad_after": pads[1],
        "output_padding": pads[2],
        "pad_mode": _PAD_MODES["constant"],
    }
    if lengths:  # its pads follow from that, and the odd one is in front unless it says otherwise
        attributes.update(padding=_AUTO_PADS[auto_pad] or _AUTO_PADS["SAME_LOWER"], length=lengths[0])
    elif transposed and attributes["padding"]:  # the result is as many times as long as the stride says
        cut = max(0, (taps - 1) * steps[1] + 1 + pads[2] - steps[0])
        before = (cut + (auto_pad == "SAME_LOWER")) // 2
        attributes.update(padding=_AUTO_PADS["NOTSET"], pad_before=before, pad_after=cut - before)
    return attributes


def _precision(
    node: ir.Node, dims: tuple[int, ...], geometry: dict[str, Any], fuses: bool, context: Context
) -> Precision:
    """Ask the engine's two rules, and raise `Left` if the node is not worth taking."""
    operand, groups, (first, second, taps) = inputs_of(node)[0], geometry["groups"], dims
    inputs, outputs = (first, second * groups) if geometry["transposed"] else (second * groups, first)
    of_group = inputs // groups * taps, outputs // groups
    window = taps, geometry["stride"], geometry["dilation"], bool(geometry["transposed"])
    wanted, raw = context.wanted(node), context.is_raw(operand)
    ask = partial(engine.choose_precision, "convolution", wanted, *of_group, raw=raw)
    precision = Precision(*ask(window=window), allowed=ask()[0])
    sizes = {name: geometry[name] for name in ("stride", "dilation", "groups", "transposed")}
    sizes.update(inputs=inputs, outputs=outputs, taps=taps, rows=(context.shape(operand) or [0])[-1] or 0)
    if reason := engine.reason_to_leave(
        "onnxruntime", "convolution", precision=precision.name, saves_more=fuses, **sizes
    ):
        raise Left(reason)
    return precision


def _feeder(value: ir.Value, context: Context) -> ir.Node | None:
    """Return the node that makes `value`, if it could go once each of its readers does its work."""
    node = value.producer()
    if node is None or node in context.claimed or value.is_graph_output():
        return None
    readers = value.consumers()
    feeds_only_filters = all(each.op_type in (*CONVOLUTIONS, "Pad") for each in readers)
    return node if feeds_only_filters and all(each.graph is node.graph for each in readers) else None


def _with_pad(attributes: dict[str, Any], pad: ir.Node) -> dict[str, Any] | None:
    """Return the attributes with which a convolution does the work of a Pad before it, if it can."""
    if not is_standard(pad, "Pad") or input_of(pad, 3):
        return None
    given, pads = attributes_of(pad), integers(pad, "pads", 1)
    if pads is None or len(pads) != 6 or any(pads[:2] + pads[3:5]):
        return None
    if not any(pads):
        return attributes
    mode = given.get("mode", "constant")
    filling = scalar(pad.inputs[2]) if input_of(pad, 2) else given.get("value", 0)
    if (
        any(attributes[name] for name in ("transposed", "padding", "pad_before", "pad_after"))
        or not all(0 <= number <= _LONGEST_STEP for number in pads)
        or mode not in _PAD_MODES
        or (mode == "constant" and filling != 0)
    ):
        return None
    return attributes | {"pad_mode": _PAD_MODES[mode], "pad_before": pads[2], "pad_after": pads[5]}


def _with_crop(attributes: dict[str, Any], taps: int, cut: ir.Node) -> dict[str, Any] | None:
    """Return the attributes with which a ConvTranspose does the work of a Slice after it, if it can."""
    bounds = sliced_axes(cut, 3)
    if not attributes["transposed"] or attributes["padding"] or bounds is None or list(bounds) != [2]:
        return None
    start, stop = bounds[2].start, bounds[2].stop
    if start < 0 or (stop is not None and stop >= 0):
        return None
    before, after = attributes["pad_before"] + start, attributes["pad_after"] - (stop or 0)
    if before + after > (taps - 1) * attributes["dilation"]:  # a short input would leave nothing
        return None
    return attributes | {"pad_before": before, "pad_after": after}


def _as_bias(value: ir.Value, units: int, context: Context) -> ir.Value | None:
    """Return a vector with the numbers of `value`, if it is a constant with one for each channel."""
    stored = constant(value)
    if stored is None or tuple(stored.shape) not in ((units, 1), (1, units, 1)):
        return None
    return context.derive((value, "bias"), [units], lambda: stored.numpy().ravel())


def _may_match(addend: list[int | None] | None, result: list[int | None] | None) -> bool:
    """Tell whether an addend may have the result's shape. Our node is slow with one that broadcasts."""
    if addend is None or result is None or len(addend) != len(result):
        return False
    (_, *own), (_, *wanted) = addend, result
    return all((a == 1) == (b == 1) for a, b in zip(own, wanted, strict=True))
