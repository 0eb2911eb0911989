"""What the rules may ask about a model while they choose its swaps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np
import onnx_ir as ir

from ...._base.arrays import Array
from ..._graphs.constants import constant
from ..._graphs.dataflow import Dataflow
from ..._graphs.editing import unused_name
from ..._graphs.shapes import infer_shapes
from ..._graphs.values import attributes_of, is_standard, made_by, name_of, source_of, subgraphs
from ..changes import Change, Changes
from ..swap import Left, Swap
from ..user_nodes import UserNodes, widest


class Context:
    """One model, and the swaps that have been chosen for it so far."""

    def __init__(self, model: ir.Model, user_nodes: UserNodes, changes: Changes) -> None:
        self.swaps: dict[ir.Node, Swap] = {}
        self.claimed: set[ir.Node] = set()  # no other swap may have these
        self.convolves = False  # whether any swap is a convolution
        self.will_infer_shapes = True  # once one is asked for
        self._model, self._user_nodes, self._changes = model, user_nodes, changes
        self._shared: set[ir.Node] = set()
        self._derived: dict[Hashable, ir.Value] = {}
        self._loops = [node for node in model.graph.all_nodes() if is_standard(node, "Loop", "Scan")]

    def choose(self, node: ir.Node, swap: Swap | None) -> None:
        """Note what a rule has answered, or raise `Left`."""
        if swap is None:
            return
        if self._loops:
            self._infer_shapes()  # ONNX Runtime needs those of a body's outputs, and infers none past ours
        if node in self._in_shapeless_scans:
            raise Left("it is in a Scan whose body does not declare the shapes of its outputs")
        self.swaps[node] = swap
        self.claimed.update([node, *swap.absorbed])
        self._shared.update(swap.shared)
        self.convolves |= swap.operator == "Convolution"

    # ---- Nodes ----

    def is_free(self, node: ir.Node) -> bool:
        """Tell whether a swap may take `node` for itself alone."""
        return node not in self.claimed and node not in self._shared

    def only_reader(self, value: ir.Value, *operators: str) -> ir.Node | None:
        """Return the free node of the same graph that alone reads `value`, if it is among any `operators`."""
        if len(value.uses()) != 1 or value.is_graph_output():
            return None
        (node,) = value.consumers()
        wanted = not operators or is_standard(node, *operators)
        return node if wanted and node.graph is value.graph and self.is_free(node) else None

    # ---- Weights ----

    def weight(self, value: ir.Value, types: Collection[ir.DataType] = (ir.DataType.FLOAT,)) -> ir.Value:
        """Return the initializer with the values of `value`, which an operator can pack, or raise `Left`."""
        value = source_of(value, "Identity")
        if (cast := made_by(value, "Cast")) and attributes_of(cast)["to"] == ir.DataType.FLOAT:
            # ONNX Runtime widens float16 weights after it has folded constants.
            stored = constant(cast.inputs[0])
            if stored is not None and stored.dtype == ir.DataType.FLOAT16:
                value = self.derive(cast.inputs[0], stored.shape.numpy(), stored.numpy)
        tensor = constant(value)
        if tensor is None and value.const_value is not None:
            raise Left("the weights are also inputs of the model, which a caller may feed")
        if tensor is None:
            raise Left("the weights are not constant")
        if tensor.dtype not in types:
            raise Left("the weights are not float32")
        if tensor.size == 0:
            raise Left("the weights are empty")
        return value

    def derive(self, key: Hashable, shape: Sequence[int], compute: Callable[[], Array]) -> ir.Value:
        """Return new float32 weights, the same for the same `key`. They are computed when first read."""
        if key not in self._derived:
            name = unused_name(f"mklpack/weights_{len(self._derived)}", self._model.graph.initializers)
            dims = ir.Shape(shape)
            tensor = ir.LazyTensor(
                lambda: ir.Tensor(np.asarray(compute(), np.float32)), ir.DataType.FLOAT, dims, name=name
            )
            self._derived[key] = ir.val(name, ir.DataType.FLOAT, dims, const_value=tensor)
        return self._derived[key]

    def dims(self, value: ir.Value) -> tuple[int, ...]:
        """Return the shape of what `weight` accepts."""
        tensor = self.weight(value, list(ir.DataType)).const_value
        assert tensor is not None
        return tuple(tensor.shape.numpy())

    # ---- Shapes ----

    def shape(self, value: ir.Value) -> list[int | None] | None:
        """Return a value's lengths as far as they are known, or None if even their number is not."""
        self._infer_shapes()
        if value.shape is None:
            return None
        return [length if isinstance(length, int) and length > 0 else None for length in value.shape]

    def rank(self, value: ir.Value) -> int | None:
        shape = self.shape(value)
        return None if shape is None else len(shape)

    @functools.cached_property
    def _in_shapeless_scans(self) -> set[ir.Node]:
        """A Scan needs the shapes of its body's outputs, and ONNX Runtime may infer more than ONNX can."""
        bodies = [body for node in self._loops if node.op_type == "Scan" for body in subgraphs(node)]
        return {node for body in bodies if None in map(self.shape, body.outputs) for node in body.all_nodes()}

    def _infer_shapes(self) -> None:
        """It takes longer than all the rest, and many models do without."""
        if self.will_infer_shapes:
            self.will_infer_shapes = False
            self._changes.attempt(Change("inferring shapes"), lambda: infer_shapes(self._model))

    # ---- Precision ----

    def wanted(self, *nodes: ir.Node) -> str:
        """Return the precision that was asked for these nodes: the widest, if a plan gives them several."""
        return widest(map(self._user_nodes.precision_of, nodes))

    def is_raw(self, value: ir.Value) -> bool:
        """Tell whether a value holds raw features. Where all is float32 that is of no account."""
        return self._user_nodes.narrows and (self._dataflow is None or self._dataflow.is_raw(value))

    @functools.cached_property
    def _dataflow(self) -> Dataflow | None:
        def note_fault(node: ir.Node, error: Exception) -> None:
            self._changes.note_fault(Change(f"the dataflow of {node.op_type}", name_of(node)), error)

        with self._changes.noting_faults(Change("the dataflow")):
            return Dataflow(self._model, self.shape, note_fault)
        return None
