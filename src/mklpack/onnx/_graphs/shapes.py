"""Fills in the shapes and types of an optimised model's values, as far as ONNX can infer them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from .operators import CONVOLUTIONS, RUNTIMES_DOMAIN
from .values import attributes_of, inputs_of

# ONNX Runtime's own operators, and ONNX's that give the same shape.
_STAND_INS = {
    "FusedConv": "Conv",
    "FusedGemm": "Gemm",
    "FusedMatMul": "MatMul",
    "BiasGelu": "Add",
    **dict.fromkeys(["Gelu", "FastGelu", "QuickGelu", "SkipLayerNormalization"], "Identity"),
}
_TRANSPOSES = ("transA", "transB", "transBatchA", "transBatchB")


def infer_shapes(model: ir.Model) -> None:
    """Change `model` in place. Its outputs keep their declared shapes, and no length gets a new name."""
    declared = [value.shape for value in model.graph.outputs]
    names = {length for value in _values(model) for length in value.shape or ()}
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        if node.op_type in CONVOLUTIONS:
            _describe_convolution(node)

    fused = {node: node.op_type for node in nodes if _has_stand_in(node)}
    # ONNX would draw conclusions from a default that a caller may replace.
    defaults = [value for value in model.graph.inputs if value.is_initializer()]
    try:
        for value in defaults:
            del model.graph.initializers[str(value.name)]
        for node in fused:
            node.domain, node.op_type = "", _STAND_INS[node.op_type]
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    finally:
        for value in defaults:
            model.graph.register_initializer(value)
        for node, operator in fused.items():
            node.domain, node.op_type = RUNTIMES_DOMAIN, operator
        for value in _values(model):
            if value.shape is not None and not value.shape.is_static():
                value.shape = ir.Shape([n if isinstance(n, int) or n in names else None for n in value.shape])
        for value, shape in zip(model.graph.outputs, declared, strict=True):
            value.shape = shape


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        for node in graph:
            yield from node.outputs


def _has_stand_in(node: ir.Node) -> bool:
    if node.op_type == "FusedMatMul" and any(map(attributes_of(node).get, _TRANSPOSES)):
        return False
    return node.domain == RUNTIMES_DOMAIN and node.op_type in _STAND_INS


def _describe_convolution(node: ir.Node) -> None:
    """Its filters tell the axes and channels of its result, which ONNX infers only from the input's."""
    filters, result = inputs_of(node)[1].const_value, node.outputs[0]
    if filters is None or len(filters.shape) < 3 or result.shape is not None:
        return
    first, second, *taps = filters.shape.numpy()
    units = second * attributes_of(node).get("group", 1) if node.op_type == "ConvTranspose" else first
    if result.dtype in (None, filters.dtype):
        result.dtype, result.shape = filters.dtype, ir.Shape([None, units, *[None] * len(taps)])
