"""The parts of stored tensors that a cell's gates use, and the whole tensors that our operators pack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...._base.arrays import Array
from ..._graphs.constants import integers, sliced_axes, split_axis, split_part
from ..._graphs.values import inputs_of, made_by
from ..swap import Left
from .context import Context


class Part(NamedTuple):
    """Some rows and columns of a stored matrix. A vector counts as one row."""

    stored: ir.Value
    rows: range
    columns: range
    transposed: bool = False  # whether its rows, and not its columns, are the units of a product

    @property
    def units(self) -> range:
        return self.rows if self.transposed else self.columns

    @property
    def inputs(self) -> range:
        return self.columns if self.transposed else self.rows

    def cut(self, axis: int, bounds: slice) -> Part:
        return self._replace(columns=self.columns[bounds]) if axis else self._replace(rows=self.rows[bounds])

    def cut_units(self, bounds: slice) -> Part:
        return self.cut(0 if self.transposed else 1, bounds)

    def read(self) -> Array:
        """Return its values, with a column for each unit."""
        assert self.stored.const_value is not None
        matrix = np.atleast_2d(self.stored.const_value.numpy())
        values = matrix[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]
        return values.T if self.transposed else values


def part_of(value: ir.Value, context: Context) -> tuple[Part, int]:
    """Return the weights that `value` is, through Split, Slice and Squeeze, and its rank; or raise `Left`."""
    node = made_by(value, "Split", "Slice", "Squeeze")
    if node is None:
        stored, dims = context.weight(value), context.dims(value)
        if len(dims) not in (1, 2):
            raise Left("the weights are neither a matrix nor a vector")
        rows, columns = (1, *dims)[-2:]
        return Part(stored, range(rows), range(columns)), len(dims)

    part, rank = part_of(inputs_of(node)[0], context)
    if node.op_type == "Squeeze":
        if rank != 2 or len(part.rows) != 1 or integers(node, "axes", 1) not in ([0], [-2]):
            raise Left("the weights are not constant")
        return part, 1
    if node.op_type == "Slice":
        bounds = sliced_axes(node, rank)
    else:
        axis = split_axis(node, rank)
        piece = split_part(value, len(part.columns if axis == rank - 1 else part.rows))
        bounds = {axis: piece} if piece else None
    if bounds is None:
        raise Left("the weights are not constant")
    for axis, each in bounds.items():
        part = part.cut(axis + 2 - rank, each)
    return part, rank


def joined(parts: Sequence[Part | None], context: Context) -> tuple[ir.Value | None, bool]:
    """Return a tensor with the units of `parts` end to end, and whether it is transposed.

    None stands for zeros. It is the stored tensor itself if they are all of that, as they mostly are.
    """
    first = next((part for part in parts if part is not None), None)
    if first is None:
        return None, False
    width = len(first.units)
    whole = part_of(first.stored, context)[0]._replace(transposed=first.transposed)
    pieces = [whole.cut_units(slice(start, start + width)) for start in range(0, len(whole.units), width)]
    if pieces == list(parts):
        return first.stored, first.transposed

    def join() -> Array:
        zeros = np.zeros((len(first.inputs), width))
        return np.concatenate([zeros if part is None else part.read() for part in parts], 1, dtype=np.float32)

    return context.derive(tuple(parts), (len(first.inputs), len(parts) * width), join), False
