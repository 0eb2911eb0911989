"""Runs a stack of layers and keeps nothing."""

from __future__ import annotations

from collections.abc import Sequence

from .._base.arrays import Array
from .._core import recurrence
from .._core.memory import empty
from .batch import Batch
from .design import Design
from .packing import PackedLayer


def infer(
    design: Design,
    layers: Sequence[PackedLayer],
    batch: Batch,
    x: Array,
    h: Array,
    c: Array | None,
    cells: Array | None = None,
) -> Array:
    """Returns y and updates h and c. `cells` receives the rows of the last layer's cell states."""
    source = batch.rows(x, design.dtype)
    y, rows = batch.new(design.directions * design.outputs, design.dtype)
    # One direction can overwrite its input as it goes. Two take turns with a second buffer, and end on y.
    last = len(layers) - 1
    spare = empty(rows.shape, rows.dtype) if last and design.directions == 2 else rows
    for index, layer in enumerate(layers):
        target = spare if (last - index) % 2 else rows
        first = index * design.directions
        recurrence.run(
            layer.directions, batch.schedule, source, target, h, c, first, cells if index == last else None
        )
        source = target
    return y
