"""Moves a model's large tensors in and out of its protobuf message, without copying them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

# Protobuf's limit is 2 GiB for a whole message. This leaves room for the graph.
MOST_MESSAGE_BYTES = 2**31 - 2**26
# Shape inference reads small tensors and those of indices, and cannot read external ones.
LEAST_EXTERNAL_BYTES = 2**14
_INDEX_TYPES = ir.DataType.INT32, ir.DataType.INT64
_MOST_INDICES_BYTES = 2**24


def bytes_of(tensor: Any) -> NDArray[np.uint8]:
    """Return a tensor's data as ONNX stores it."""
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def message_of(model: ir.Model) -> bytes:
    proto = ir.to_proto(model)
    if model.model_version is not None:
        proto.model_version = model.model_version  # onnx-ir leaves out a 0, which a session tells from none
    return bytes(proto.SerializeToString())


def total_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for graph in model.graphs() for _, tensor in _tensors_of(graph))


def external_bytes(model: ir.Model) -> int:
    tensors = [tensor for graph in model.graphs() for _, tensor in _tensors_of(graph)]
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def read_external(model: ir.Model, data: NDArray[np.uint8]) -> None:
    """Make each external tensor of a model a view of `data`, which is their one file."""
    for graph in model.graphs():
        for value, tensor in _tensors_of(graph):
            if not isinstance(tensor, ir.ExternalTensor):
                continue
            own, shape = data[tensor.offset or 0 :][: tensor.nbytes], tensor.shape.numpy()
            if tensor.dtype.bitwidth < 8:
                proto = onnx.TensorProto(data_type=tensor.dtype, dims=shape, raw_data=own.tobytes())
                value.const_value = ir.serde.deserialize_tensor(proto)
            else:
                value.const_value = ir.Tensor(own.view(tensor.dtype.numpy()).reshape(shape), name=tensor.name)


def make_external(graphs: Iterable[ir.Graph], place: Callable[[NDArray[np.uint8]], tuple[str, int]]) -> None:
    """Give the data of each large tensor to `place`, which returns the file and offset that it will have."""
    for graph in graphs:
        for value, tensor in _tensors_of(graph):
            least = _MOST_INDICES_BYTES if tensor.dtype in _INDEX_TYPES else LEAST_EXTERNAL_BYTES
            if tensor.dtype != ir.DataType.STRING and tensor.nbytes >= least:
                location, offset = place(bytes_of(tensor))
                value.const_value = ir.ExternalTensor(
                    location, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=str(value.name)
                )


def _tensors_of(graph: ir.Graph) -> list[tuple[ir.Value, Any]]:
    return [(value, value.const_value) for value in graph.initializers.values()]
