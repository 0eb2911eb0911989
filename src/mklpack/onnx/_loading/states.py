"""Finds the initial states and lengths that a model stores.

A learned state is seldom a plain constant: the graph repeats it for as many sequences as its input has.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._base.arrays import Array
from .._graphs.values import attributes_of, input_of, inputs_of, made_by, nested, reachable, subgraphs
from .constants import Reader

_LENGTHS_INPUT, _STATE_INPUTS = 4, (5, 6)  # the positions of sequence_lens, initial_h and initial_c
_SHAPE_INPUTS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Tile": 1}


class States:
    """The initial states of one model's recurrent nodes."""

    def __init__(self, nodes: Iterable[ir.Node], reader: Reader) -> None:
        self._reader = reader
        self._values: dict[tuple[ir.Value, bool], Array] = {}
        self._fixed: set[ir.Value] = set()  # the results that depend on no more of an input than its shape
        for node in nodes:
            inputs = [] if node.op_type in ("Shape", "Size") else _outer_inputs(node)
            if all(map(self._is_fixed, inputs)) or self._sorts_equal_states(node):
                self._fixed.update(node.outputs)

    def stored(self, node: ir.Node, layer: Any) -> list[Array | None]:
        """Return h and c, each (D, N, H), or None where it is zero or comes at run time.

        N is 1 if every sequence starts alike. Raises `ValueError` for a stored state that cannot be had.
        """
        states = [input_of(node, position) for position in _STATE_INPUTS]
        return [self._part(value, layer) if value and self._is_fixed(value) else None for value in states]

    def lengths(self, node: ir.Node) -> Array | None:
        """Return `sequence_lens` if it is stored and uneven. Exporters write an even one for every step."""
        value = input_of(node, _LENGTHS_INPUT)
        with contextlib.suppress(ValueError):
            if value and self._is_fixed(value) and len(np.unique(self._reader.constant(value))) > 1:
                return self._reader.constant(value)
        return None

    def _is_fixed(self, value: ir.Value) -> bool:
        return self._reader.is_stored(value) or value in self._fixed

    def _sorts_equal_states(self, node: ir.Node) -> bool:
        """A packed batch is sorted by length at run time, which does nothing if all sequences start alike."""
        value = input_of(node, 0)
        is_sort = (node.op_type, attributes_of(node).get("axis", 0), len(node.outputs)) == ("Gather", 1, 1)
        if not (is_sort and value and self._is_fixed(value)):
            return False
        with contextlib.suppress(ValueError, RecursionError):
            states = self._for_one_sequence(value, is_shape=False)
            if states.ndim == 3 and (states == states[:, :1]).all():
                self._values[node.outputs[0], False] = states[:, :1]
                return True
        return False

    def _part(self, value: ir.Value, layer: Any) -> Array | None:
        try:
            state = self._for_one_sequence(value, is_shape=False)
        except (ValueError, RecursionError) as error:
            if self._has_numbers(value):
                raise ValueError(f"its initial state cannot be evaluated: {error}") from error
            return None
        if not state.any():
            return None
        if state.ndim == 3 and layer.batch_first:
            state = state.swapaxes(0, 1)
        if state.ndim != 3 or state.shape[::2] != (1 + layer.bidirectional, layer.hidden_size):
            raise ValueError(f"its initial state {value.name!r} has the shape {state.shape}")
        return (state[:, :1] if (state == state[:, :1]).all() else state).astype(layer.dtype)

    def _for_one_sequence(self, value: ir.Value, is_shape: bool) -> Array:
        """Evaluate `value`. Where it goes to make a shape, a length that comes at run time counts as 1."""
        if (node := value.producer()) is None:
            return self._reader.constant(value)
        if (value, is_shape) not in self._values:
            inputs = {}
            for position, source in enumerate(node.inputs):
                if source and is_shape and node.op_type == "Shape" and not self._is_fixed(source):
                    inputs[source] = np.zeros((1, 1, 1))
                elif source:
                    shapes = is_shape or position == _SHAPE_INPUTS.get(node.op_type)
                    inputs[source] = self._for_one_sequence(source, shapes)
            self._values[value, is_shape] = self._reader.evaluate(node, inputs)[value]
        return self._values[value, is_shape]

    def _has_numbers(self, value: ir.Value) -> bool:
        """Tell whether any stored floating-point number but zero goes into `value`."""

        def sources(each: ir.Value) -> list[ir.Value]:
            node = each.producer()
            return _outer_inputs(node) if node and node.op_type not in ("Shape", "Size") else []

        stored = [
            each
            for each in reachable([value], sources)
            if self._reader.is_stored(each) or made_by(each, "Constant")
        ]
        return any(
            array.dtype.kind not in "biu" and array.any() for array in map(self._reader.constant, stored)
        )


def _outer_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the values that a node reads, with those that its subgraphs take from around it."""
    inner = {each for graph in subgraphs(node) for each in (graph, *graph.subgraphs())}
    return [value for each in nested(node) for value in inputs_of(each) if value.graph not in inner]
