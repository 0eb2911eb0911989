"""Reads what a Slice or a Split cuts out."""

from __future__ import annotations

import onnx_ir as ir

from ..._graphs.values import attributes_of
from .context import Context

_BEYOND_ANY_LENGTH = 2**31 - 1  # exporters write this, or more, for "to the end"


def sliced_axes(node: ir.Node, rank: int, context: Context) -> dict[int, slice] | None:
    """Return a Slice's bounds on each axis that it cuts. None unless they are constant, with steps of one."""
    starts, ends = context.integers(node, "starts", 1), context.integers(node, "ends", 2)
    if starts is None or ends is None:
        return None
    axes = context.integers(node, "axes", 3, default=range(len(starts)))
    if axes is None or set(context.integers(node, "steps", 4, default=[1]) or ()) != {1}:
        return None
    bounds = {
        axis % rank: slice(start, None if end >= _BEYOND_ANY_LENGTH else end)
        for axis, start, end in zip(axes, starts, ends, strict=True)
    }
    return {axis: each for axis, each in bounds.items() if each != slice(0, None)}


def split_part(value: ir.Value, length: int, context: Context) -> slice | None:
    """Return the bounds of one output of a Split, on an axis of this length, if they are constant."""
    node, index = value.producer(), value.index()
    assert node is not None and index is not None
    count = len(node.outputs)
    sizes = context.integers(node, "split", 1, default=[length // count] * count)
    if sizes is None or sum(sizes) != length:
        return None
    return slice(sum(sizes[:index]), sum(sizes[: index + 1]))


def split_axis(node: ir.Node, rank: int) -> int:
    return int(attributes_of(node).get("axis", 0)) % rank
