"""The weights that our nodes pack, and where a graph must hold them for that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .._graphs.operators import DOMAIN
from .._graphs.tensors import bytes_of
from .._library import checksum
from . import stored_weights

# The inputs that each operator packs when its session is made. Others are read at each run.
PACKED_INPUTS = {
    "Dense": (1,),
    "Convolution": (1,),
    "Recurrent": (1, 2, 3, 7, 8, 9, 10, 11),  # W, R, B and P, then any scales and zero points
    "Cell": (3, 4, 5, 6),
    "CellLoop": (3, 4, 5, 6),
}
# Those of them that an operator takes in any form of stored_weights.py.
_MATRICES = {"Dense": (1,), "Convolution": (1,), "Recurrent": (1, 2), "Cell": (3, 4), "CellLoop": (3, 4)}
_LEAST_BYTES = 1024  # of a tensor that is worth lending or rounding


class Use(NamedTuple):
    node: ir.Node
    position: int


def our_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return (node for node in model.graph.all_nodes() if node.domain == DOMAIN)


def packed_inputs(node: ir.Node) -> dict[int, ir.Value]:
    present = {position: value for position, value in enumerate(node.inputs) if value is not None}
    wanted = present if node.op_type == "Guard" else PACKED_INPUTS.get(node.op_type, ())
    return {position: present[position] for position in wanted if position in present}


def place_weights(
    model: ir.Model,
    store: Callable[[NDArray[np.float32], list[Use]], NDArray[np.uint8] | None],
    *,
    once: bool = False,
) -> None:
    """Put each weight in the graph of each node that packs it: a new kernel is shown no other constants.

    Where nothing else reads it, `store` may give it another form. It keeps its name, under which a session's
    options may replace it. With `once`, a matrix that several graphs need stays where it is, and they refer
    to it; some node of ours in its own graph must then have it too.
    """
    all_uses: defaultdict[ir.Value, list[Use]] = defaultdict(list)
    for node in our_nodes(model):
        for position, value in packed_inputs(node).items():
            all_uses[value].append(Use(node, position))

    for value, uses in all_uses.items():
        original, owner, name = value.const_value, value.graph, value.name
        assert original is not None and owner is not None and name
        is_only_ours = len(uses) == len(value.uses()) and not value.is_graph_output()
        is_matrix = _is_large_matrix(original, uses)
        stored = store(original.numpy(), uses) if is_only_ours and is_matrix else None
        tensor = original if stored is None else ir.Tensor(stored)
        value.const_value = tensor
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())

        graphs = {node.graph for node, _ in uses}
        if once and is_matrix and (len(graphs) > 1 or not is_only_ours):
            reference = stored_weights.outside(original.shape.numpy(), checksum(bytes_of(tensor)))
            name, tensor = f"mklpack/{name}/outside", ir.Tensor(reference)
        elif is_only_ours and owner not in graphs:
            del owner.initializers[name]
        for node, position in uses:
            if node.graph is not None and node.graph is not owner:
                if name not in node.graph.initializers:
                    node.graph.register_initializer(ir.Value(name=name, const_value=tensor))
                node.replace_input_with(position, node.graph.initializers[name])


def _is_large_matrix(tensor: ir.TensorProtocol, uses: list[Use]) -> bool:
    is_matrix = all(position in _MATRICES.get(node.op_type, ()) for node, position in uses)
    return is_matrix and tensor.dtype == ir.DataType.FLOAT and tensor.nbytes >= _LEAST_BYTES
