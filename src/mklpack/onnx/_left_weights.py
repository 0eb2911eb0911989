"""Halves the weights that an int8 file leaves to ONNX Runtime, which widens them again as it loads the file.

They are stored as int16, whose error is lost in that of the int8 nodes.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ._tensors import LEAST_EXTERNAL_BYTES

_PRODUCTS = {"Conv", "ConvTranspose", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
_TOP = np.float32(32767)


def halve_left_weights(model: ir.Model) -> None:
    for graph in list(model.graphs()):
        for value in list(filter(_is_large_weight, graph.initializers.values())):
            _halve(value, graph)


def _is_large_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or value.is_graph_input() or value.is_graph_output():
        return False
    multiplied = all(node.op_type in _PRODUCTS and position == 1 for node, position in value.uses())
    is_large = len(tensor.shape) > 1 and tensor.nbytes >= LEAST_EXTERNAL_BYTES
    return multiplied and is_large and tensor.dtype == ir.DataType.FLOAT


def _halve(value: ir.Value, graph: ir.Graph) -> None:
    assert value.const_value is not None and value.name
    weights = value.const_value.numpy()
    peaks = np.abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True)
    if not np.isfinite(peaks).all():
        return
    steps = np.maximum(peaks / _TOP, np.finfo(np.float32).tiny)
    stored = {"levels": np.rint(weights / steps).astype(np.int16), "steps": steps}
    levels, step = (
        ir.Value(name=f"mklpack/{value.name}/{k}", const_value=ir.Tensor(v)) for k, v in stored.items()
    )
    graph.register_initializer(levels)
    graph.register_initializer(step)

    cast = ir.node(
        "Cast", [levels], {"to": int(ir.DataType.FLOAT)}, outputs=[ir.Value(name=f"{levels.name}/float")]
    )
    product = ir.node("Mul", [cast.outputs[0], step], outputs=[ir.Value(name=value.name)])
    value.replace_all_uses_with(product.outputs[0])
    del graph.initializers[value.name]
    graph.insert_before(graph[0], [cast, product])
