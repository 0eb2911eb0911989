"""Walks an ONNX graph, and finds the values that are known without running it.

Exporters often leave a weight as an expression, such as the slices and concatenation that reorder
PyTorch's gates. Only the nodes that a wanted value depends on are evaluated, by `onnx.reference`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data
from onnx.reference import ReferenceEvaluator

from .._base.arrays import Array
from ._protos import subgraphs

STANDARD_DOMAINS = ("", "ai.onnx")

# The operators that may be evaluated are deterministic, and `_result_size` can bound their results.
_NEVER_GROW = frozenset({
    "Abs", "Cast", "CastLike", "Constant", "Exp", "Flatten", "Identity", "Neg", "Reciprocal", "ReduceL2",
    "ReduceMean", "ReduceSum", "Relu", "Reshape", "Round", "Shape", "Sigmoid", "Sign", "Size", "Slice",
    "Split", "Sqrt", "Squeeze", "Tanh", "Transpose", "Unsqueeze",
})  # fmt: skip
_BROADCAST = frozenset({"Add", "Clip", "Div", "Equal", "Greater", "Less", "Mul", "Pow", "Sub", "Where"})
_EVALUATED = _NEVER_GROW | _BROADCAST | {"Concat", "ConstantOfShape", "Expand", "Gather", "MatMul", "Tile"}

# A small file must not make us fill memory: all results and layers together may hold this many elements,
# and this many more for each stored one. Reordering gates, the usual case, takes about eight.
_FREE_ELEMENTS = 2**24
_ELEMENTS_PER_STORED = 64


class Reader:
    """Reads one model's tensors and evaluates its nodes, within a budget of memory."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        self._folder = folder
        versions = [opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS]
        self._opsets = {"": versions[0]} if versions else {}
        self._budget = _FREE_ELEMENTS
        self._results: dict[Hashable, Sequence[Array]] = {}
        self._known: list[Array] = []  # alive, so that no other array takes the id of one

    def spend(self, elements: int) -> None:
        """Take from the budget what is about to be allocated."""
        self._budget -= elements
        if self._budget < 0:
            raise ValueError("its result is far larger than the weights that the model stores")

    def signature(self, node: onnx.NodeProto, inputs: Sequence[Array | None]) -> Hashable:
        """Return a key that is equal for nodes that do the same to the same values.

        An exporter that traces a loop repeats a cell, and the expressions for its weights, at every step.
        """
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        return node.op_type, len(node.output), attributes, tuple(map(self._identity, inputs))

    def _identity(self, array: Array | None) -> Hashable:
        if array is None:
            return None
        if array.size <= 16:  # axes and bounds, of which each step has its own copy
            return array.dtype, array.shape, array.tobytes()
        self._known.append(array)
        return id(array)

    def read(self, tensor: onnx.TensorProto) -> Array:
        """Return a stored tensor's values."""
        if uses_external_data(tensor) and self._folder is None:
            raise ValueError(f"{tensor.name!r} is in an external file; pass the model's path instead")
        try:
            array = numpy_helper.to_array(tensor, str(self._folder))
        except (OSError, KeyError, TypeError, ValueError, onnx.checker.ValidationError) as error:
            raise ValueError(f"tensor {tensor.name!r} cannot be read: {error}") from error
        if array.dtype.kind in "OSU":
            raise ValueError(f"tensor {tensor.name!r} holds text")
        self._budget += _ELEMENTS_PER_STORED * array.size
        return array

    def evaluate(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> Sequence[Array]:
        """Return the outputs of one of the `_EVALUATED` operators."""
        if node.op_type == "Constant" and [a.name for a in node.attribute] == ["value"]:
            return [self.read(node.attribute[0].t)]
        key = self.signature(node, [inputs.get(name) for name in node.input])
        if key not in self._results:
            self._results[key] = self._run(node, inputs)
        return self._results[key]

    def _run(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> Sequence[Array]:
        try:
            for attribute in node.attribute:
                if (
                    attribute.HasField("g")
                    or attribute.HasField("sparse_tensor")
                    or uses_external_data(attribute.t)
                ):
                    raise ValueError(f"its attribute {attribute.name!r} is a graph, sparse or external")
            self.spend(_result_size(node, [inputs[name] for name in node.input if name]))
            untyped = helper.make_empty_tensor_value_info
            graph = helper.make_graph([node], "", list(map(untyped, inputs)), list(map(untyped, node.output)))
            graph.node[0].domain = ""
            with np.errstate(all="ignore"):
                outputs = ReferenceEvaluator(graph, opsets=self._opsets).run(None, inputs)
            arrays = [np.asarray(output) for output in outputs]
            if any(array.dtype.kind in "OSU" for array in arrays):
                raise ValueError("its result is text")
            return arrays
        except Exception as error:  # on a malformed node the evaluator raises whatever NumPy does
            raise ValueError(f"{node.op_type} node {node.name!r} cannot be evaluated: {error}") from error


def _result_size(node: onnx.NodeProto, inputs: list[Array]) -> int:
    """Return an upper bound on the elements that evaluating `node` allocates."""
    shapes = [array.shape for array in inputs]
    integers = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == "ConstantOfShape":
        return _extent(_as_shape(inputs[0]))
    if node.op_type == "Expand":
        return _broadcast_extent([shapes[0], _as_shape(inputs[1])])
    if node.op_type == "Tile":
        return _extent(shapes[0]) * _extent(_as_shape(inputs[1]))
    if node.op_type == "Gather":
        return _extent(shapes[0]) // _extent([shapes[0][integers.get("axis", 0)]]) * _extent(shapes[1])
    if node.op_type == "MatMul":
        a, b = shapes
        columns = b[-1] if len(b) > 1 else 1
        size = _broadcast_extent([a[:-2], b[:-2]]) * _extent([*a[-2:-1], columns])
        return size * (1 + _extent(a[-1:]) // 64)  # long sums take time
    if node.op_type in _BROADCAST:
        return _broadcast_extent(shapes)
    if integers.get("num_outputs", len(node.output)) != len(node.output):  # Split would make that many
        raise ValueError(f"num_outputs must be {len(node.output)}, got {integers['num_outputs']}")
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


class Scope:
    """The names that one graph defines. Any other name belongs to a graph around it."""

    def __init__(self, graph: onnx.GraphProto, reader: Reader, outer: Scope | None = None) -> None:
        self._graph = graph
        self._reader = reader
        self._outer = outer
        self._inputs = {value.name for value in graph.input}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._sparse = {sparse.values.name for sparse in graph.sparse_initializer}
        self._values: dict[str, Array] = {}

    def walk(self) -> Iterator[tuple[onnx.NodeProto, Scope]]:
        """Yield every node of this graph and of those within it, each with its scope."""
        for node in self._graph.node:
            yield node, self
            for graph in subgraphs(node):
                yield from Scope(graph, self._reader, self).walk()

    def constant(self, name: str) -> Array:
        """Return the value of `name`, or raise `ValueError` if the model alone does not fix it."""
        try:
            return self._value(name)
        except RecursionError:
            raise ValueError(f"{name!r} depends on itself, or on too long a chain of nodes") from None

    def definition(self, name: str) -> tuple[Scope, onnx.TensorProto | onnx.NodeProto | None]:
        """Return the scope that `name` belongs to, and the tensor or node that gives it, if one does."""
        # Older exporters list every initializer among the model's inputs as well.
        if name in self._inputs and (name not in self._stored or self._outer is not None):
            return self, None
        source = self._stored.get(name) or self._producers.get(name)
        if source is None and name not in self._sparse and self._outer is not None:
            return self._outer.definition(name)
        return self, source

    def evaluate(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> dict[str, Array]:
        """Return the outputs of one of this graph's nodes, by name."""
        name = next(filter(None, node.output), node.name)
        if node.op_type == "DequantizeLinear":
            raise ValueError(f"{name!r} is quantised; load the float model instead")
        if node.domain not in STANDARD_DOMAINS or node.op_type not in _EVALUATED:
            raise ValueError(
                f"{name!r} comes from a {node.op_type} node, which load_layers does not evaluate"
            )
        return dict(zip(node.output, self._reader.evaluate(node, inputs), strict=True))

    def _value(self, name: str) -> Array:
        scope, source = self.definition(name)
        if name in scope._values:
            return scope._values[name]
        if isinstance(source, onnx.TensorProto):
            scope._values[name] = self._reader.read(source)
        elif source is not None:
            inputs = {operand: scope._value(operand) for operand in source.input if operand}
            scope._values.update(scope.evaluate(source, inputs))
        elif name in scope._inputs:
            raise ValueError(f"{name!r} is an input of the graph, known only at run time")
        elif name in scope._sparse:
            raise ValueError(f"{name!r} is a sparse tensor")
        else:
            raise ValueError(f"{name!r} is not defined in the model")
        return scope._values[name]
