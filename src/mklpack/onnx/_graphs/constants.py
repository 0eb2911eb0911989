"""Reads the constants of an optimised model: tensors, numbers, and what a Slice or a Split cuts out."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from .values import attributes_of, input_of

_MOST_NUMBERS = 64  # in a list of axes, pads or sizes
_BEYOND_ANY_LENGTH = 2**31 - 1  # exporters write this, or more, for "to the end"


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return a value's stored tensor, unless a caller may feed another."""
    return None if value is None or value.is_graph_input() else value.const_value


def scalar(value: ir.Value | None) -> float | None:
    """Return the number that a constant of one element holds."""
    tensor = constant(value)
    is_number = tensor is not None and tensor.size == 1 and tensor.dtype != ir.DataType.STRING
    return tensor.numpy().item() if tensor is not None and is_number else None


def integers(node: ir.Node, name: str, position: int, default: Any = None) -> list[int] | Any:
    """Return a list that older operator sets have as an attribute, and newer ones as an input.

    The result is `default` if the node has neither, and None if it is known only at run time.
    """
    if (value := input_of(node, position)) is None:
        given = attributes_of(node).get(name)
        return default if given is None else list(given)
    tensor = constant(value)
    return None if tensor is None or tensor.size > _MOST_NUMBERS else tensor.numpy().ravel().tolist()


def sliced_axes(node: ir.Node, rank: int) -> dict[int, slice] | None:
    """Return a Slice's bounds on each axis that it cuts. None unless they are constant, with steps of one."""
    starts, ends = integers(node, "starts", 1), integers(node, "ends", 2)
    if starts is None or ends is None:
        return None
    axes = integers(node, "axes", 3, default=range(len(starts)))
    if axes is None or set(integers(node, "steps", 4, default=[1]) or ()) != {1}:
        return None
    bounds = {
        axis % rank: slice(start, None if end >= _BEYOND_ANY_LENGTH else end)
        for axis, start, end in zip(axes, starts, ends, strict=True)
    }
    return {axis: each for axis, each in bounds.items() if each != slice(0, None)}


def split_part(value: ir.Value, length: int) -> slice | None:
    """Return the bounds of one output of a Split, on an axis of this length, if they are constant."""
    node, index = value.producer(), value.index()
    assert node is not None and index is not None
    count = len(node.outputs)
    sizes = integers(node, "split", 1, default=[length // count] * count)
    if sizes is None or sum(sizes) != length:
        return None
    return slice(sum(sizes[:index]), sum(sizes[: index + 1]))


def split_axis(node: ir.Node, rank: int) -> int:
    return int(attributes_of(node).get("axis", 0)) % rank
