"""Walks an ONNX graph, and finds the values that are known without running it.

Exporters often leave a weight as an expression, such as the slices and concatenation that reorder
PyTorch's gates. Only the nodes that a wanted value depends on are evaluated, by `onnx.reference`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data
from onnx.reference import ReferenceEvaluator

from ..arrays import Array

STANDARD_DOMAINS = ("", "ai.onnx")

# The operators that may be evaluated are deterministic, and `_result_size` can bound their results.
_NEVER_GROW = frozenset({
    "Abs", "Cast", "CastLike", "Constant", "Flatten", "Identity", "Neg", "Reciprocal", "ReduceL2",
    "ReduceSum", "Reshape", "Shape", "Size", "Slice", "Split", "Sqrt", "Squeeze", "Transpose", "Unsqueeze",
})  # fmt: skip
_BROADCAST = frozenset({"Add", "Clip", "Div", "Equal", "Mul", "Pow", "Sub", "Where"})
_EVALUATED = _NEVER_GROW | _BROADCAST | {"Concat", "ConstantOfShape", "Expand", "Gather", "Tile"}

# A small file must not make us fill memory: all results together may hold this many elements, and this
# many more for each stored one. Reordering gates, the usual case, takes about seven.
_FREE_ELEMENTS = 2**24
_ELEMENTS_PER_STORED = 64


class Reader:
    """Reads one model's tensors and evaluates its nodes, within a budget of memory."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        self._folder = folder
        versions = [opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS]
        self._opsets = {"": versions[0]} if versions else {}
        self._budget = _FREE_ELEMENTS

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
        try:
            for attribute in node.attribute:
                if (
                    attribute.HasField("g")
                    or attribute.HasField("sparse_tensor")
                    or uses_external_data(attribute.t)
                ):
                    raise ValueError(f"its attribute {attribute.name!r} is a graph, sparse or external")
            self._budget -= _result_size(node, [inputs[name] for name in node.input if name])
            if self._budget < 0:
                raise ValueError("its result is far larger than the weights that the model stores")
            untyped = helper.make_empty_tensor_value_info
            graph = helper.make_graph([node], "", list(map(untyped, inputs)), list(map(untyped, node.output)))
            graph.node[0].domain = ""
            with np.errstate(all="ignore"):
                outputs = ReferenceEvaluator(graph, opsets=self._opsets).run(None, inputs)
            return [np.asarray(output) for output in outputs]
        except Exception as error:  # on a malformed node the evaluator raises whatever NumPy does
            raise ValueError(f"{node.op_type} node {node.name!r} cannot be evaluated: {error}") from error


def _result_size(node: onnx.NodeProto, inputs: list[Array]) -> int:
    """Return an upper bound on the elements that evaluating `node` allocates."""
    if node.op_type == "ConstantOfShape":
        size = math.prod(inputs[0].tolist())
    elif node.op_type == "Expand":
        size = math.prod(np.broadcast_shapes(inputs[0].shape, inputs[1].tolist()))
    elif node.op_type == "Tile":
        size = inputs[0].size * math.prod(max(1, count) for count in inputs[1].tolist())
    elif node.op_type == "Gather":
        axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
        size = inputs[0].size // inputs[0].shape[axis] * inputs[1].size
    elif node.op_type in _BROADCAST:
        size = math.prod(np.broadcast_shapes(*(array.shape for array in inputs)))
    else:
        size = sum(array.size for array in inputs)
    return max(0, int(size))


class Scope:
    """The names that one graph defines. Any other name belongs to a graph around it."""

    def __init__(self, graph: onnx.GraphProto, reader: Reader, outer: Scope | None = None) -> None:
        self._graph = graph
        self._reader = reader
        self._outer = outer
        self._inputs = {value.name for value in graph.input}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._values: dict[str, Array] = {}

    def walk(self) -> Iterator[tuple[onnx.NodeProto, Scope]]:
        """Yield every node of this graph and of those within it, each with its scope."""
        for node in self._graph.node:
            yield node, self
            for attribute in node.attribute:
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    yield from Scope(graph, self._reader, self).walk()

    def constant(self, name: str) -> Array:
        """Return the value of `name`, or raise `ValueError` if the model alone does not fix it."""
        try:
            return self._value(name)
        except RecursionError:
            raise ValueError(f"{name!r} depends on itself, or on too long a chain of nodes") from None

    def _value(self, name: str) -> Array:
        if name in self._values:
            return self._values[name]
        # Older exporters list every initializer among the model's inputs as well.
        if name in self._inputs and (name not in self._stored or self._outer is not None):
            raise ValueError(f"{name!r} is an input of the graph, known only at run time")
        if name in self._stored:
            self._values[name] = self._reader.read(self._stored[name])
        elif name in self._producers:
            node = self._producers[name]
            inputs = {source: self._value(source) for source in node.input if source}
            if node.op_type == "DequantizeLinear":
                raise ValueError(f"{name!r} is quantised; load the float model instead")
            if node.domain not in STANDARD_DOMAINS or node.op_type not in _EVALUATED:
                raise ValueError(
                    f"{name!r} comes from a {node.op_type} node, which load_layers does not evaluate"
                )
            self._values.update(zip(node.output, self._reader.evaluate(node, inputs), strict=True))
        elif any(sparse.values.name == name for sparse in self._graph.sparse_initializer):
            raise ValueError(f"{name!r} is a sparse tensor")
        elif self._outer is not None:
            return self._outer._value(name)
        else:
            raise ValueError(f"{name!r} is not defined in the model")
        return self._values[name]
