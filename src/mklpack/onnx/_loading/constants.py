"""Finds the values of an ONNX graph that are known without running it.

Exporters often leave a weight as an expression, such as the slices and concatenation that reorder
PyTorch's gates. Only the nodes that a wanted value depends on are evaluated, by `onnx.reference`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ..._base.arrays import Array
from .._graphs.values import attributes_of, inputs_of

# The operators that may be evaluated are deterministic, and `_result_size` can bound their results.
_NEVER_GROW = frozenset({
    "Abs", "Cast", "CastLike", "Constant", "Exp", "Flatten", "Identity", "Neg", "Reciprocal", "ReduceL2",
    "ReduceMean", "ReduceSum", "Relu", "Reshape", "Round", "Shape", "Sigmoid", "Sign", "Size", "Slice",
    "Split", "Sqrt", "Squeeze", "Tanh", "Transpose", "Unsqueeze",
})  # fmt: skip
_BROADCAST = frozenset({"Add", "Clip", "Div", "Equal", "Greater", "Less", "Mul", "Pow", "Sub", "Where"})
_EVALUATED = _NEVER_GROW | _BROADCAST | {"Concat", "ConstantOfShape", "Expand", "Gather", "MatMul", "Tile"}
_UNREADABLE = OSError, KeyError, TypeError, ValueError, RuntimeError, onnx.checker.ValidationError

# A small file must not make us fill memory: all results and layers together may hold this many elements,
# and this many more for each stored one. Reordering gates, the usual case, takes about eight.
_FREE_ELEMENTS = 2**24
_ELEMENTS_PER_STORED = 64


class Reader:
    """Reads one model's tensors and evaluates its nodes, within a budget of memory."""

    def __init__(self, model: ir.Model, folder: Path | None) -> None:
        self._graph, self._folder = model.graph, folder
        version = model.opset_imports.get("", model.opset_imports.get("ai.onnx"))
        self._opsets = {} if version is None else {"": version}
        self._budget = _FREE_ELEMENTS
        self._values: dict[ir.Value, Array] = {}
        self._results: dict[Hashable, Sequence[Array]] = {}
        self._known: list[Array] = []  # alive, so that no other array takes the id of one

    def constant(self, value: ir.Value) -> Array:
        """Return what `value` holds, or raise `ValueError` if the model alone does not fix it."""
        try:
            return self._value(value)
        except RecursionError:
            raise ValueError(f"{value.name!r} depends on itself, or on too long a chain of nodes") from None

    def is_stored(self, value: ir.Value) -> bool:
        """Older exporters list every initializer among the model's inputs as well."""
        return value.const_value is not None and (value.graph is self._graph or not value.is_graph_input())

    def evaluate(self, node: ir.Node, inputs: dict[ir.Value, Array]) -> dict[ir.Value, Array]:
        """Return the outputs of a node, if it is one of the `_EVALUATED` operators."""
        name = next((value.name for value in node.outputs if value.name), node.name)
        if node.op_type == "DequantizeLinear":
            raise ValueError(f"{name!r} is quantised; load the float model instead")
        if node.domain != "" or node.op_type not in _EVALUATED:
            raise ValueError(
                f"{name!r} comes from a {node.op_type} node, which load_layers does not evaluate"
            )
        types = [attribute.type for attribute in node.attributes.values()]
        if node.op_type == "Constant" and types == [ir.AttributeType.TENSOR]:
            return dict(zip(node.outputs, map(self._read, attributes_of(node).values()), strict=True))
        key = self.signature(node, [inputs[value] if value else None for value in node.inputs])
        if key not in self._results:
            self._results[key] = self._run(node, inputs)
        return dict(zip(node.outputs, self._results[key], strict=True))

    def spend(self, elements: int) -> None:
        """Take from the budget what is about to be allocated."""
        self._budget -= elements
        if self._budget < 0:
            raise ValueError("its result is far larger than the weights that the model stores")

    def signature(self, node: ir.Node, inputs: Sequence[Array | None]) -> Hashable:
        """Return a key that is equal for nodes that do the same to the same values.

        An exporter that traces a loop repeats a cell, and the expressions for its weights, at every step.
        """
        attributes = tuple(
            _serialized(attribute).SerializeToString() for attribute in node.attributes.values()
        )
        return node.op_type, len(node.outputs), attributes, tuple(map(self._identity, inputs))

    def _identity(self, array: Array | None) -> Hashable:
        if array is None:
            return None
        if array.size <= 16:  # axes and bounds, of which each step has its own copy
            return array.dtype, array.shape, array.tobytes()
        self._known.append(array)
        return id(array)

    def _value(self, value: ir.Value) -> Array:
        if value in self._values:
            return self._values[value]
        if self.is_stored(value):
            self._values[value] = self._read(value.const_value)
        elif node := value.producer():
            self._values.update(self.evaluate(node, {each: self._value(each) for each in inputs_of(node)}))
        elif value.is_graph_input():
            raise ValueError(f"{value.name!r} is an input of the graph, known only at run time")
        else:
            raise ValueError(f"{value.name!r} is not defined in the model, or is a sparse tensor")
        return self._values[value]

    def _read(self, tensor: Any) -> Array:
        """ONNX's own reader is the stricter: onnx-ir's takes missing values for zeros."""
        if isinstance(tensor, ir.ExternalTensor) and self._folder is None:
            raise ValueError(f"{tensor.name!r} is in an external file; pass the model's path instead")
        try:
            proto = (
                tensor.raw if isinstance(tensor, ir.TensorProtoTensor) else ir.serde.serialize_tensor(tensor)
            )
            # For types of under a byte, onnx 1.18 allocates whatever the shape asks for.
            if not isinstance(tensor, ir.ExternalTensor) and math.prod(proto.dims) > 8 * proto.ByteSize():
                raise ValueError(f"it holds too few values for its shape {list(proto.dims)}")
            array = numpy_helper.to_array(proto, str(self._folder))
        except _UNREADABLE as error:
            raise ValueError(f"tensor {tensor.name!r} cannot be read: {error}") from error
        if array.dtype.kind in "OSU":
            raise ValueError(f"tensor {tensor.name!r} holds text")
        self._budget += _ELEMENTS_PER_STORED * array.size
        return array

    def _run(self, node: ir.Node, inputs: dict[ir.Value, Array]) -> Sequence[Array]:
        try:
            for name, value in attributes_of(node).items():
                if isinstance(value, (ir.Graph, ir.ExternalTensor)):
                    raise ValueError(f"its attribute {name!r} is a graph or external")
            self.spend(_result_size(node, [inputs[value] for value in inputs_of(node)]))
            proto = ir.serde.serialize_node(node)
            feed = {str(value.name): each for value, each in inputs.items()}
            untyped = helper.make_empty_tensor_value_info
            graph = helper.make_graph([proto], "", list(map(untyped, feed)), list(map(untyped, proto.output)))
            with np.errstate(all="ignore"):
                outputs = ReferenceEvaluator(graph, opsets=self._opsets).run(None, feed)
            arrays = [np.asarray(output) for output in outputs]
            if any(array.dtype.kind in "OSU" for array in arrays):
                raise ValueError("its result is text")
            return arrays
        except Exception as error:  # on a malformed node the evaluator raises whatever NumPy does
            raise ValueError(f"{node.op_type} node {node.name!r} cannot be evaluated: {error}") from error


def _serialized(attribute: ir.Attr) -> onnx.AttributeProto:
    try:
        return ir.serde.serialize_attribute(attribute)
    except RuntimeError as error:
        raise ValueError(f"the attribute {attribute.name!r} is malformed") from error


def _result_size(node: ir.Node, inputs: list[Array]) -> int:
    """Return an upper bound on the elements that evaluating `node` allocates."""
    shapes = [array.shape for array in inputs]
    given = attributes_of(node)
    if node.op_type == "ConstantOfShape":
        return _extent(_as_shape(inputs[0]))
    if node.op_type == "Expand":
        return _broadcast_extent([shapes[0], _as_shape(inputs[1])])
    if node.op_type == "Tile":
        return _extent(shapes[0]) * _extent(_as_shape(inputs[1]))
    if node.op_type == "Gather":
        return _extent(shapes[0]) // _extent([shapes[0][given.get("axis", 0)]]) * _extent(shapes[1])
    if node.op_type == "MatMul":
        a, b = shapes
        columns = b[-1] if len(b) > 1 else 1
        size = _broadcast_extent([a[:-2], b[:-2]]) * _extent([*a[-2:-1], columns])
        return size * (1 + _extent(a[-1:]) // 64)  # long sums take time
    if node.op_type in _BROADCAST:
        return _broadcast_extent(shapes)
    if given.get("num_outputs", len(node.outputs)) != len(node.outputs):  # Split would make that many
        raise ValueError(f"num_outputs must be {len(node.outputs)}, got {given['num_outputs']}")
    return sum(map(_extent, shapes))


def _as_shape(array: Array) -> list[int]:
    if array.ndim != 1 or len(array) > 64:  # NumPy's most axes
        raise ValueError(f"it needs a short list of lengths, got an array of shape {array.shape}")
    return [int(length) for length in array]


def _extent(shape: Iterable[int]) -> int:
    """Count an empty axis as one: a sum along it has as many elements as the other axes claim."""
    return math.prod(max(1, length) for length in shape)


def _broadcast_extent(shapes: Sequence[Sequence[int]]) -> int:
    return _extent(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))
