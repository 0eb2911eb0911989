"""Readies the nodes of a rewritten graph for their library: their weights, a version and a checksum.

_bindings/onnxruntime/node.cpp checks what is written here. Converted files hold it, so every release must
read what earlier ones wrote. Raise FORMAT_VERSION with any change that an earlier library would misread.

ONNX Runtime checks a node's operator and its number of inputs before a library sees its version. So a change
to those needs an operator of a new name, and that name is all that an earlier library's error will show.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .._graphs.tensors import bytes_of
from .._library import checksum
from . import stored_weights
from .packed_inputs import Use, our_nodes, packed_inputs, place_weights

FORMAT_VERSION = 1


def lend_weights(model: ir.Model) -> list[NDArray[np.float32]]:
    """Seal a model for one session. Return the weights that are taken out of it, for `_library.hosting`."""
    lent: list[NDArray[np.float32]] = []

    def lend(weights: NDArray[np.float32], uses: list[Use]) -> NDArray[np.uint8]:
        lent.append(np.require(weights, requirements=["C_CONTIGUOUS", "ALIGNED"]))
        return stored_weights.lent(weights.shape, len(lent) - 1)

    place_weights(model, lend)
    for node in our_nodes(model):
        _describe(node)
    return lent


def seal(model: ir.Model) -> None:
    """Seal a model that holds its weights as they are."""
    place_weights(model, lambda weights, uses: None)
    add_checksums(model)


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
    node.attributes.add(ir.AttrString("weights", " ".join(map(str, packed_inputs(node)))))
    return f"{node.op_type}\0{' '.join(fields)}\0".encode() + b"".join(values)


def add_checksums(model: ir.Model) -> None:
    records: dict[ir.Value, bytes] = {}
    for node in our_nodes(model):
        values = packed_inputs(node).values()
        records.update({value: _record_of(value.const_value) for value in values if value not in records})
        record = _describe(node) + b"".join(records[value] for value in values)
        node.attributes.add(ir.AttrInt64("checksum", checksum(record)))


def _record_of(tensor: Any) -> bytes:
    return np.array([tensor.dtype, *tensor.shape, checksum(bytes_of(tensor))], "<i8").tobytes()
