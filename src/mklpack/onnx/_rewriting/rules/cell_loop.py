"""A Loop that takes one cell through a sequence, with or without a mask, as Keras's layers are exported."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from ..._graphs.constants import scalar
from ..._graphs.values import attributes_of, inputs_of, is_used, made_by, nested, source_of
from ..swap import Swap
from .cell import describe
from .cell_equations import Cell, Mismatch, find_cell, require
from .context import Context

_COUNTING_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)


class _Carried(NamedTuple):
    """A value that each iteration hands to the next."""

    initial: ir.Value
    handed_on: ir.Value
    final: ir.Value


class _Choice(NamedTuple):
    """`new` where `mask` is set, and `old` elsewhere. Without a mask it is `new`."""

    new: ir.Value
    mask: ir.Value | None = None
    old: ir.Value | None = None


def swap_cell_loop(node: ir.Node, context: Context) -> Swap | None:
    """Return our CellLoop, if the Loop does nothing else."""
    try:
        return _Loop(node, context).swap()
    except Mismatch:
        return None


class _Loop:
    """Each method raises `Mismatch` if the Loop is not as it expects."""

    def __init__(self, node: ir.Node, context: Context) -> None:
        self._node, self._context = node, context
        self._body = body = node.attributes["body"].as_graph()
        results = [source_of(value, "Identity") for value in body.outputs]
        self._condition, count = results[0], len(body.inputs) - 2
        self._carried = {
            inside: _Carried(initial, handed_on, final)
            for inside, initial, handed_on, final in zip(
                body.inputs[2:], node.inputs[2:], results[1:], node.outputs, strict=False
            )
            if initial is not None
        }
        self._stacked = {
            stack: each
            for stack, each in zip(node.outputs[count:], results[1 + count :], strict=True)
            if is_used(stack)
        }

    def swap(self) -> Swap:
        require(
            self._node.inputs[0] and len(self._stacked) <= 1 and all(map(self._context.is_free, self._body))
        )
        self._check_count()
        cell, h = self._find_cell()
        finals = [self._carried[cell.h].final]
        initials = [self._carried[cell.h].initial, None]
        if cell.c is not None:
            require(cell.c in self._carried and cell.c is not cell.h)
            require(_choice(self._carried[cell.c].handed_on) == (cell.new_c, h.mask, h.mask and cell.c))
            finals.append(self._carried[cell.c].final)
            initials[1] = self._carried[cell.c].initial
        require(all(each.final in finals or not is_used(each.final) for each in self._carried.values()))

        # At a masked step the output is the one before it, or else a value from outside.
        filler, repeats = None, False
        for result in self._stacked.values():
            y = _choice(result)
            require((y.new, y.mask) == (h.new, h.mask))
            if y.old in self._carried:
                require(y.old is not None and _choice(self._carried[y.old].handed_on) == y)
            if y.old is not None:
                repeats = y.old in self._carried
                filler = self._carried[y.old].initial if repeats else self._outside(y.old)
                require(self._is_state(y.old, cell) or self._is_state(result, cell))

        x = self._sequence(cell.x)
        mask = h.mask and self._sequence(h.mask)
        require(mask is None or (self._context.shape(mask) or [])[2:] == [1])
        require(self._is_state(cell.h, cell))
        weights, attributes, precision = describe(cell, self._context)
        inputs = [x, *initials, *weights, self._node.inputs[0], mask, filler]
        outputs = [next(iter(self._stacked), None), *(final if is_used(final) else None for final in finals)]
        require(any(outputs))
        attributes["repeats_output"] = repeats
        title = f"{cell.kind.upper()} Loop"
        return Swap("CellLoop", inputs, outputs, attributes, precision, list(nested(self._node)), title=title)

    def _find_cell(self) -> tuple[Cell, _Choice]:
        """Return the cell whose h is carried, and how its next h is chosen."""
        for state, carried in self._carried.items():
            h = _choice(carried.handed_on)
            cell = find_cell(h.new, ["lstm", "gru", "rnn"], self._carried.__contains__, self._context)
            if cell and cell.h is state and h.old in (None, state):
                return cell, h
        raise Mismatch

    def _sequence(self, value: ir.Value) -> ir.Value:
        """Return the tensor of three axes from which each iteration gathers the next `value`."""
        gather = made_by(value, "Gather")
        if gather is None or attributes_of(gather).get("axis", 0) != 0:
            raise Mismatch
        sequence, index = inputs_of(gather)
        require(self._offset(index) == 0 and self._context.rank(index) == 0)
        require(self._context.rank(sequence) == 3)
        return self._outside(sequence)

    def _is_state(self, value: ir.Value, cell: Cell) -> bool:
        return (self._context.shape(value) or [])[1:] == [cell.hidden_size]

    def _outside(self, value: ir.Value) -> ir.Value:
        require(value.graph is not self._body)
        return value

    # ---- That it runs as often as its first input says ----

    def _check_count(self) -> None:
        """Its conditions must hold while there are iterations left."""
        if first := self._node.inputs[1]:
            self._check_condition(first, lambda value: scalar(value) == 0)
        self._check_condition(self._condition, lambda value: self._offset(value) in (0, 1))

    def _check_condition(self, value: ir.Value, is_below_count: Callable[[ir.Value], bool]) -> None:
        value = source_of(value, "Identity")
        if both := made_by(value, "And"):
            for each in inputs_of(both):
                self._check_condition(each, is_below_count)
        elif less := made_by(value, "Less"):
            index, bound = inputs_of(less)
            require(
                is_below_count(index) and self._identity(bound) == self._identity(inputs_of(self._node)[0])
            )
        else:
            require(value is self._body.inputs[1] or scalar(value))

    def _offset(self, value: ir.Value) -> float | None:
        """Return by how much `value` exceeds the number of iterations so far, if that is fixed."""
        value = self._uncast(value)
        if value is self._body.inputs[0]:
            return 0
        if carried := self._carried.get(value):
            counts = self._increment(carried.handed_on) == (value, 1)
            return scalar(carried.initial) if counts else None
        start, step = self._increment(value)
        offset = None if start is value else self._offset(start)
        return None if offset is None else offset + step

    def _increment(self, value: ir.Value) -> tuple[ir.Value, float]:
        """Return `value` as another plus a constant."""
        if (add := made_by(value, "Add")) and (step := scalar(add.inputs[1])) is not None:
            return inputs_of(add)[0], step
        return value, 0

    def _identity(self, count: ir.Value) -> ir.Value | float:
        """Return something that is equal for equal counts."""
        count = self._uncast(count)
        number = scalar(count)
        return count if number is None else number

    def _uncast(self, value: ir.Value) -> ir.Value:
        """Return the whole number that `value` was before any casts."""
        source = value
        while (cast := made_by(source, "Cast")) and attributes_of(cast)["to"] in _COUNTING_TYPES:
            source = inputs_of(cast)[0]
        self._context.shape(source)  # and so its type
        return source if source.dtype in (ir.DataType.INT32, ir.DataType.INT64) else value


def _choice(value: ir.Value) -> _Choice:
    """Read a Where, or what tf2onnx writes for one: new Cast(mask) + old Cast(Not(mask))."""
    if where := made_by(value, "Where"):
        mask, new, old = inputs_of(where)
        return _Choice(new, mask, old)
    if add := made_by(value, "Add"):
        first, second = map(_masked, inputs_of(add))
        for on, off in (first, second), (second, first):
            if on and off and (negation := made_by(off.mask, "Not")) and negation.inputs[0] is on.mask:
                return on._replace(old=off.new)
    return _Choice(value)


def _masked(value: ir.Value) -> _Choice | None:
    """Read `new Cast(mask)`."""
    if product := made_by(value, "Mul"):
        a, b = inputs_of(product)
        for factor, other in (a, b), (b, a):
            if cast := made_by(other, "Cast"):
                return _Choice(factor, inputs_of(cast)[0])
    return None
