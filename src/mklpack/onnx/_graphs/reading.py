"""Reads a model from its file or its bytes."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

Source = str | bytes  # a model's path, or the model


def parse(source: Source) -> onnx.ModelProto | None:
    """Return a model without its external data, or None if it is not in ONNX's format."""
    try:
        if isinstance(source, bytes):
            return onnx.load_from_string(source)
        return onnx.load(source, "protobuf", load_external_data=False)
    except DecodeError:
        return None


def read_original(source: Source) -> ir.Model | None:
    """Return the user's own graph. A file in ONNX Runtime's format has none."""
    if (proto := parse(source)) is None:
        return None
    mend(proto)
    return ir.from_proto(proto)


def mend(model: onnx.ModelProto) -> None:
    """Give each constant one form: a dense initializer, which is an input only if a caller may feed it."""
    # Before version 4 of ONNX's format, every initializer was listed as an input, and none could be fed.
    lists_constants_as_inputs = model.ir_version < 4
    model.ir_version = max(model.ir_version, 4)
    graphs = [model.graph]
    for graph in graphs:  # which grows
        graphs += [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
        # ONNX Runtime 1.23 and some others save the initializers of a subgraph twice.
        last = {tensor.name: index for index, tensor in enumerate(graph.initializer)}
        for index in sorted(set(range(len(graph.initializer))).difference(last.values()), reverse=True):
            del graph.initializer[index]
        for index in reversed(range(len(graph.input))):
            if lists_constants_as_inputs and graph.input[index].name in last:
                del graph.input[index]
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)] = values
    return onnx.numpy_helper.from_array(array, sparse.values.name)
