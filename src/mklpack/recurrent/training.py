"""The training passes of a stack: what goes on the tape, and the products after the time loop."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._base.arrays import Array
from .._base.layer import Tape
from .._core import dense, recurrence
from .._core.backend import Engine
from .._core.memory import empty
from .batch import Batch
from .design import Design
from .packing import PackedLayer


class Record(NamedTuple):
    """One layer's part of a tape. Every array has one row for each live step."""

    x: Array
    mask: Array | None  # the dropout that made x: 0, or 1 / (1 - p)
    directions: list[dict[str, Array]]  # the fields of a Tape in kernels.h
    cells: Array | None  # only for peepholes


class RecurrentTape(Tape[list[PackedLayer]]):
    _batch: Batch
    _records: list[Record]


def _fields(design: Design, rows: int, widths: dict[str, int]) -> list[dict[str, Array]]:
    return [
        {name: empty((rows, width), design.dtype) for name, width in widths.items() if width}
        for _ in range(design.directions)
    ]


def _drop(rows: Array, dropout: float, rng: np.random.Generator) -> Array:
    """Applies dropout in place, and returns its mask."""
    kept = rng.random(rows.shape, np.float32) >= dropout
    mask: Array = kept * rows.dtype.type(1 / (1 - dropout) if dropout < 1 else 0)
    with np.errstate(all="ignore"):
        rows *= mask
    return mask


def forward(
    design: Design,
    tape: RecurrentTape,
    x: Array,
    h: Array,
    c: Array | None,
    dropout: float,
    rng: np.random.Generator | None,
) -> Array:
    """Returns y, updates h and c, and fills the tape's records."""
    batch, hidden, dtype = tape._batch, design.hidden, design.dtype
    batch.compact()
    source, mask = batch.rows(x, dtype, copy=True), None
    y, rows = batch.new(design.directions * design.outputs, dtype)
    widths = {
        "z": design.gates * hidden,
        "h": design.outputs,
        "memo": hidden if design.cell != "rnn" else 0,
        "inner": hidden if design.cell == "lstm_projected" else 0,
    }
    tape._records = []
    for index, layer in enumerate(tape._weights.packed):
        if index and dropout and rng:
            mask = _drop(source, dropout, rng)
        cells = empty((len(rows), design.directions * hidden), dtype) if design.peepholes else None
        record = Record(source, mask, _fields(design, len(rows), widths), cells)
        target = rows if index == design.layers - 1 else empty(rows.shape, dtype)
        first = index * design.directions
        recurrence.run(
            layer.directions, batch.schedule, source, target, h, c, first, cells, record.directions
        )
        tape._records.append(record)
        source = target
    return batch.fill(y, rows)


def backward(
    design: Design,
    tape: RecurrentTape,
    dy: Array | None,
    dh: Array,
    dc: Array | None,
    input_grad: bool,
    params: dict[str, Array] | None,
) -> Array | None:
    """Returns dx if asked to, turns dh and dc into the initial state's gradients, and fills `params`."""
    batch, weights, dtype = tape._batch, tape._weights, design.dtype
    upstream = None if dy is None else batch.rows(dy, dtype)
    dinner = {"gru": design.hidden, "lstm_projected": design.outputs}.get(design.cell, 0)
    derived = _fields(design, len(tape._records[0].x), {"dz": design.gates * design.hidden, "dinner": dinner})
    dx, dx_rows = batch.new(design.features, dtype) if input_grad else (None, None)
    for index in reversed(range(design.layers)):
        layer, record = weights.packed[index], tape._records[index]
        fields = [kept | new for kept, new in zip(record.directions, derived, strict=True)]
        first = index * design.directions
        recurrence.run(layer.gradients(), batch.schedule, upstream, None, dh, dc, first, None, fields)
        for direction, suffix in enumerate(design.suffixes(index) if params is not None else ()):
            assert params is not None
            out = {name: params[name + suffix] for name in design.direction_shapes(index)}
            _parameter_gradients(design, weights.engine, record, direction, fields[direction], out)
        upstream = empty(record.x.shape, dtype) if index else dx_rows
        if upstream is not None:
            _input_gradient(layer, record, [field["dz"] for field in fields], upstream)
    return None if dx is None or dx_rows is None else batch.fill(dx, dx_rows)


def _input_gradient(layer: PackedLayer, record: Record, dz: list[Array], out: Array) -> None:
    transposes = layer.input_transposes()
    for direction, packed in enumerate(transposes):
        dense.matmul(packed, dz[direction], out, accumulate=direction > 0, flush=True)
    with np.errstate(all="ignore"):
        if not transposes:
            out[...] = sum(dz[1:], dz[0])
        if record.mask is not None:
            out *= record.mask


def _parameter_gradients(
    design: Design,
    engine: Engine,
    record: Record,
    direction: int,
    field: dict[str, Array],
    out: dict[str, Array],
) -> None:
    def outer(a: Array, b: Array, target: Array) -> None:
        dense.outer(engine, a, b, target, flush=True)

    def sums(a: Array, target: Array) -> None:
        dense.column_sums(engine, a, target, flush=True)

    hidden, dz, hh = design.hidden, field["dz"], out["weight_hh"]
    n = 2 * hidden  # where a GRU's candidate starts
    if "weight_ih" in out:
        outer(dz, record.x, out["weight_ih"])
    if design.cell == "gru":
        outer(dz[:, :n], field["h"], hh[:n])
        outer(field["dinner"], field["h"], hh[n:])
    elif design.cell == "gru_reset_first":
        outer(dz[:, :n], field["h"], hh[:n])
        outer(dz[:, n:], field["memo"], hh[n:])
    else:
        outer(dz, field["h"], hh)
    if design.bias:
        sums(dz, out["bias_ih"])
        out["bias_hh"][:] = out["bias_ih"]
        if design.cell == "gru":
            sums(field["dinner"], out["bias_hh"][n:])
    if design.cell == "lstm_projected":
        outer(field["dinner"], field["inner"], out["weight_hr"])
    if record.cells is not None:
        c = record.cells[:, direction * hidden :][:, :hidden]
        with np.errstate(all="ignore"):
            for row, (gate, seen) in enumerate([(0, field["memo"]), (1, field["memo"]), (3, c)]):  # i, f, o
                sums(dz[:, gate * hidden :][:, :hidden] * seen, out["weight_peephole"][row])
