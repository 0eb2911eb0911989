"""Finds the initial states and lengths that a model stores.

A learned state is seldom a plain constant: the graph repeats it for as many sequences as its input has.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx

from .._base.arrays import Array
from ._constants import Scope
from ._protos import input_of, nested

_LENGTHS_INPUT, _STATE_INPUTS = 4, (5, 6)  # the positions of sequence_lens, initial_h and initial_c
_SHAPE_INPUTS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Tile": 1}


class States:
    """The initial states of one model's recurrent nodes."""

    def __init__(self, nodes: Iterable[tuple[onnx.NodeProto, Scope]]) -> None:
        self._values: dict[tuple[Scope, str, bool], Array] = {}
        # The results that depend on no more of an input than its shape.
        self._fixed: set[tuple[Scope, str]] = set()
        for node, scope in nodes:
            inputs = [] if node.op_type in ("Shape", "Size") else filter(None, _outer_inputs(node))
            if all(self._is_fixed(scope, name) for name in inputs) or self._sorts_equal_states(node, scope):
                self._fixed.update((scope, name) for name in node.output)

    def stored(self, node: onnx.NodeProto, scope: Scope, layer: Any) -> list[Array | None]:
        """Return h and c, each (D, N, H), or None where it is zero or comes at run time.

        N is 1 if every sequence starts alike. Raises `ValueError` for a stored state that cannot be had.
        """
        names = [input_of(node, position) for position in _STATE_INPUTS]
        return [
            self._part(scope, name, layer) if name and self._is_fixed(scope, name) else None for name in names
        ]

    def lengths(self, node: onnx.NodeProto, scope: Scope) -> Array | None:
        """Return `sequence_lens` if it is stored and uneven. Exporters write an even one for every step."""
        name = input_of(node, _LENGTHS_INPUT)
        with contextlib.suppress(ValueError):
            if name and self._is_fixed(scope, name) and len(np.unique(scope.constant(name))) > 1:
                return scope.constant(name)
        return None

    def _is_fixed(self, scope: Scope, name: str) -> bool:
        scope, source = scope.definition(name)
        return isinstance(source, onnx.TensorProto) or (scope, name) in self._fixed

    def _sorts_equal_states(self, node: onnx.NodeProto, scope: Scope) -> bool:
        """A packed batch is sorted by length at run time, which does nothing if all sequences start alike."""
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        name = input_of(node, 0)
        if (node.op_type, axis, len(node.output)) != ("Gather", 1, 1) or not self._is_fixed(scope, name):
            return False
        with contextlib.suppress(ValueError, RecursionError):
            states = self._for_one_sequence(scope, name, is_shape=False)
            if states.ndim == 3 and (states == states[:, :1]).all():
                self._values[scope, node.output[0], False] = states[:, :1]
                return True
        return False

    def _part(self, scope: Scope, name: str, layer: Any) -> Array | None:
        try:
            state = self._for_one_sequence(scope, name, is_shape=False)
        except (ValueError, RecursionError) as error:
            if _has_numbers(scope, name):
                raise ValueError(f"its initial state cannot be evaluated: {error}") from error
            return None
        if not state.any():
            return None
        if state.ndim == 3 and layer.batch_first:
            state = state.swapaxes(0, 1)
        if state.ndim != 3 or state.shape[::2] != (1 + layer.bidirectional, layer.hidden_size):
            raise ValueError(f"its initial state {name!r} has the shape {state.shape}")
        return (state[:, :1] if (state == state[:, :1]).all() else state).astype(layer.dtype)

    def _for_one_sequence(self, scope: Scope, name: str, is_shape: bool) -> Array:
        """Evaluate `name`. Where it goes to make a shape, a length that comes at run time counts as 1."""
        scope, node = scope.definition(name)
        if not isinstance(node, onnx.NodeProto):
            return scope.constant(name)
        if (scope, name, is_shape) not in self._values:
            inputs = {}
            for position, source in enumerate(node.input):
                if is_shape and node.op_type == "Shape" and not self._is_fixed(scope, source):
                    inputs[source] = np.zeros((1, 1, 1))
                elif source:
                    shapes = is_shape or position == _SHAPE_INPUTS.get(node.op_type)
                    inputs[source] = self._for_one_sequence(scope, source, shapes)
            self._values[scope, name, is_shape] = scope.evaluate(node, inputs)[name]
        return self._values[scope, name, is_shape]


def _outer_inputs(node: onnx.NodeProto) -> set[str]:
    """Return the names that a node reads, with those that its subgraphs take from around it."""
    nodes = list(nested([node]))
    return {name for n in nodes for name in n.input} - {name for n in nodes[1:] for name in n.output}


def _has_numbers(scope: Scope, name: str) -> bool:
    """Tell whether any stored floating-point number but zero goes into `name`."""
    waiting, seen = [(scope, name)], set()
    while waiting:
        scope, name = waiting.pop()
        scope, source = scope.definition(name)
        if (scope, name) in seen or source is None:
            continue
        seen.add((scope, name))
        if isinstance(source, onnx.TensorProto) or source.op_type == "Constant":
            value = scope.constant(name)
            if value.dtype.kind not in "biu" and value.any():
                return True
        elif source.op_type not in ("Shape", "Size"):
            waiting += [(scope, name) for name in _outer_inputs(source) if name]
    return False
