"""What the rules may ask about a model while they choose its swaps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...._base import plans
from ...._base.arrays import Array
from ..._graphs.dataflow import raw_values
from ..._graphs.origins import SEPARATORS
from ..._graphs.shapes import infer_shapes
from ..._graphs.values import attributes_of, input_of, is_standard, made_by, source_of, subgraphs
from .swap import Left, Swap

_WIDEST_FIRST = ("float32", "int16", "bfloat16", "int8")
_MOST_NUMBERS = 64  # in a list of axes, pads or sizes


class Context:
    """One model, and the swaps that have been chosen for it so far."""

    def __init__(self, model: ir.Model, plan: plans.Plan, names: dict[ir.Node, list[str]]) -> None:
        """`names` has that by which `plan` knows each node, and then those of the nodes around it."""
        self.swaps: dict[ir.Node, Swap] = {}
        self.claimed: set[ir.Node] = set()  # no other swap may have these
        self.convolves = False  # whether any swap is a convolution
        self._model, self._plan, self._names = model, plan, names
        self._shared: set[ir.Node] = set()
        self._derived: dict[Hashable, ir.Value] = {}
        self._has_shapes = False
        self._narrows = any(precision != "float32" for precision in plan.values())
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

    # ---- Constants ----

    def constant(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        """Return a value's stored tensor, unless a caller may feed another."""
        if value is None:
            return None
        # Before version 4 of the format, every initializer had to be an input.
        is_fixed = self._model.ir_version < 4 and value.graph is self._model.graph
        return value.const_value if is_fixed or not value.is_graph_input() else None

    def scalar(self, value: ir.Value | None) -> float | None:
        """Return the number that a constant of one element holds."""
        tensor = self.constant(value)
        is_number = tensor is not None and tensor.size == 1 and tensor.dtype != ir.DataType.STRING
        return tensor.numpy().item() if tensor is not None and is_number else None

    def integers(self, node: ir.Node, name: str, position: int, default: Any = None) -> list[int] | Any:
        """Return a list that older operator sets have as an attribute, and newer ones as an input.

        The result is `default` if the node has neither, and None if it is known only at run time.
        """
        if (value := input_of(node, position)) is None:
            given = attributes_of(node).get(name)
            return default if given is None else list(given)
        tensor = self.constant(value)
        return None if tensor is None or tensor.size > _MOST_NUMBERS else tensor.numpy().ravel().tolist()

    def weight(self, value: ir.Value, types: Collection[ir.DataType] = (ir.DataType.FLOAT,)) -> ir.Value:
        """Return the initializer with the values of `value`, which an operator can pack, or raise `Left`."""
        value = source_of(value, "Identity")
        if (cast := made_by(value, "Cast")) and attributes_of(cast)["to"] == ir.DataType.FLOAT:
            # ONNX Runtime widens float16 weights after it has folded constants.
            stored = self.constant(cast.inputs[0])
            if stored is not None and stored.dtype == ir.DataType.FLOAT16:
                value = self.derive(cast.inputs[0], stored.shape.numpy(), stored.numpy)
        tensor = self.constant(value)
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
            name, dims = f"mklpack/weights_{len(self._derived)}", ir.Shape(shape)
            while name in self._model.graph.initializers:
                name += "'"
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
        if not self._has_shapes:
            self._has_shapes = True
            infer_shapes(self._model)

    # ---- Precision ----

    def wanted(self, *nodes: ir.Node) -> str:
        """Return the precision that was asked for these nodes: the widest, if a plan gives them several."""
        return min(map(self._planned, nodes), key=_WIDEST_FIRST.index)

    def _planned(self, node: ir.Node) -> str:
        own, *around = self._names.get(node, [""])
        return self._plan.get(own) or plans.precision_of(self._plan, own, *around, separators=SEPARATORS)

    def is_raw(self, value: ir.Value) -> bool:
        """Tell whether a value holds raw features. Where all is float32 that is of no account."""
        return self._narrows and value in self._raw

    @functools.cached_property
    def _raw(self) -> set[ir.Value]:
        return raw_values(self._model, self.shape)
