"""Readies the nodes of a rewritten graph for their library: their weights, a version and a checksum.

_bindings/onnxruntime/node.cpp checks what is written here. Converted files hold it, so every release must
read what earlier ones wrote. Raise FORMAT_VERSION with any change that an earlier library would misread.

ONNX Runtime checks a node's operator and its number of inputs before a library sees its version. So a change
to those needs an operator of a new name, and that name is all that an earlier library's error will show.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..._bindings.numpy.engine import PRECISIONS
from .._converting.size_limit import SizeLimit
from .._graphs.tensors import bytes_of
from .._library import checksum
from . import stored_weights
from .outcome import Outcome
from .rewrite import DOMAIN
from .stored_weights import Rounding

FORMAT_VERSION = 1

# The inputs that each operator packs when its session is made. Others are read at each run.
_PACKED_INPUTS = {
    "Dense": (1,),
    "Convolution": (1,),
    "Recurrent": (1, 2, 3, 7, 8, 9, 10, 11),
    "Cell": (3, 4, 5, 6),
    "CellLoop": (3, 4, 5, 6),
}
# Those of them that an operator takes in any form of stored_weights.py.
_MATRICES = {"Dense": (1,), "Convolution": (1,), "Recurrent": (1, 2), "Cell": (3, 4), "CellLoop": (3, 4)}
_PRECISION_NAMES = {code: name for name, code in PRECISIONS.items() if name != "float32"}
_LEAST_BYTES = 1024  # of a tensor that is worth lending or rounding


class _Use(NamedTuple):
    node: ir.Node
    position: int


def lend_weights(model: ir.Model) -> list[NDArray[np.float32]]:
    """Seal a model for one session. Return the weights that are taken out of it, for `_library.hosting`."""
    lent: list[NDArray[np.float32]] = []

    def lend(weights: NDArray[np.float32], uses: list[_Use]) -> NDArray[np.uint8]:
        lent.append(np.require(weights, requirements=["C_CONTIGUOUS", "ALIGNED"]))
        return stored_weights.lent(weights.shape, len(lent) - 1)

    _place_weights(model, lend)
    for node in _our_nodes(model):
        _describe(node)
    return lent


def seal(model: ir.Model) -> None:
    """Seal a model that holds its weights as they are."""
    _place_weights(model, lambda weights, uses: None)
    _add_checksums(model)


def seal_for_shipping(model: ir.Model, outcome: Outcome, limit: SizeLimit) -> None:
    """Seal a model with each weight in its node's precision, and a checksum over all its other constants."""
    computed = {record.node: record.precision for record in outcome.records if record.operator}

    def is_rounded_again(node: ir.Node, precision: str) -> bool:
        """A convolution may compute in more than it is allowed, and a transposed one has other units."""
        if node.op_type != "Convolution":
            return False
        return computed.get(node.name) != precision or bool(node.attributes.get_int("transposed"))

    def narrow(weights: NDArray[np.float32], uses: list[_Use]) -> NDArray[np.uint8] | None:
        rounding, *others = {_rounding(use, weights.ndim) for use in uses}
        if not rounding or others:
            return None
        if any(is_rounded_again(node, rounding.precision) for node, _ in uses):
            precision = limit.precision_for(weights.size) if rounding.precision == "int8" else "int16"
            rounding = rounding._replace(precision=precision)
        return stored_weights.rounded(weights, rounding)

    _place_weights(model, narrow, once=True)
    if any(_our_nodes(model)):
        for number, graph in enumerate(list(model.graphs())):
            _add_guard(graph, f"mklpack_guard_{number}")
    _add_checksums(model)


def _our_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return (node for node in model.graph.all_nodes() if node.domain == DOMAIN)


def _packed_inputs(node: ir.Node) -> dict[int, ir.Value]:
    present = {position: value for position, value in enumerate(node.inputs) if value is not None}
    wanted = present if node.op_type == "Guard" else _PACKED_INPUTS.get(node.op_type, ())
    return {position: present[position] for position in wanted if position in present}


def _place_weights(
    model: ir.Model,
    store: Callable[[NDArray[np.float32], list[_Use]], NDArray[np.uint8] | None],
    *,
    once: bool = False,
) -> None:
    """Put each weight in the graph of each node that packs it: a new kernel is shown no other constants.

    Where nothing else reads it, `store` may give it another form. It keeps its name, under which a session's
    options may replace it. With `once`, a matrix that several graphs need stays where it is, and they refer
    to it; some node of ours in its own graph must then have it too.
    """
    _list_no_constants_as_inputs(model)
    all_uses: defaultdict[ir.Value, list[_Use]] = defaultdict(list)
    for node in _our_nodes(model):
        for position, value in _packed_inputs(node).items():
            all_uses[value].append(_Use(node, position))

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


def _is_large_matrix(tensor: ir.TensorProtocol, uses: list[_Use]) -> bool:
    is_matrix = all(position in _MATRICES.get(node.op_type, ()) for node, position in uses)
    return is_matrix and tensor.dtype == ir.DataType.FLOAT and tensor.nbytes >= _LEAST_BYTES


def _list_no_constants_as_inputs(model: ir.Model) -> None:
    """Before version 4 of ONNX's format, every initializer was listed as an input, and none could be fed."""
    if model.ir_version < 4:
        model.ir_version = 4
        for graph in model.graphs():
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)


def _rounding(use: _Use, axes: int) -> Rounding | None:
    """How a node rounds one of its inputs, or None if it does not."""
    given = {name: attribute.value for name, attribute in use.node.attributes.items()}
    precision = _PRECISION_NAMES.get(given.get("precision", -1))
    input_precision = _PRECISION_NAMES.get(given.get("input_precision", -1))
    match use.node.op_type, use.position:
        case "Dense", 1:
            unit_axes = 1 if given["transposed"] else -1
        case "Convolution", 1:
            unit_axes = 1 - axes if given.get("transposed") else 1
        case "Recurrent", 1:
            precision, unit_axes = input_precision, 2
        case "Recurrent", 2:
            unit_axes = 2
        case "Cell" | "CellLoop", 3:
            precision, unit_axes = input_precision, 1 if given["input_transposed"] else -1
        case "Cell" | "CellLoop", 4:
            unit_axes = 1 if given["hidden_transposed"] else -1
        case _:
            return None
    return Rounding(precision, unit_axes) if precision else None


def _add_guard(graph: ir.Graph, name: str) -> None:
    """Add a node that has the constants of a graph which no other checksum covers."""

    def is_bare(value: ir.Value) -> bool:
        packed = any(node.domain == DOMAIN and i in _packed_inputs(node) for node, i in value.uses())
        # The library knows the sizes of ONNX's first types, but for strings.
        dtype = value.const_value.dtype if value.const_value is not None else ir.DataType.STRING
        sized = dtype <= ir.DataType.BFLOAT16 and dtype != ir.DataType.STRING
        return sized and not packed and not value.is_graph_input()

    if constants := list(filter(is_bare, graph.initializers.values())):
        graph.append(ir.Node(DOMAIN, "Guard", constants, outputs=[ir.Value(name=name)], name=name))


def _describe(node: ir.Node) -> bytes:
    """Add the attributes that all our nodes have. Return the record of the others that a checksum covers."""
    fields, values = [], []
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type == ir.AttributeType.INT:
            kind, value = "int", struct.pack("<q", attribute.value)
        elif attribute.type == ir.AttributeType.FLOAT:
            kind, value = "float", np.float32(attribute.value).tobytes()
        else:
            kind, value = "string", attribute.as_string().encode() + b"\0"
        fields.append(f"{kind} {name}")
        values.append(value)
    node.attributes.add(ir.AttrInt64("version", FORMAT_VERSION))
    node.attributes.add(ir.AttrString("fields", " ".join(fields)))
    node.attributes.add(ir.AttrString("weights", " ".join(map(str, _packed_inputs(node)))))
    return f"{node.op_type}\0{' '.join(fields)}\0".encode() + b"".join(values)


def _add_checksums(model: ir.Model) -> None:
    records: dict[ir.Value, bytes] = {}
    for node in _our_nodes(model):
        values = _packed_inputs(node).values()
        records.update({value: _record_of(value.const_value) for value in values if value not in records})
        record = _describe(node) + b"".join(records[value] for value in values)
        node.attributes.add(ir.AttrInt64("checksum", checksum(record)))


def _record_of(tensor: Any) -> bytes:
    return np.array([tensor.dtype, *tensor.shape, checksum(bytes_of(tensor))], "<i8").tobytes()
