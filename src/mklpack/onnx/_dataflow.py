"""Which values are raw features: those that come from the inputs through no activation or normalisation."""

from __future__ import annotations

import onnx_ir as ir

from ._values import nested, subgraphs

# Features are raw, and of any range, until they pass one of these.
_BOUNDING = frozenset({
    "RNN", "LSTM", "GRU", "DynamicQuantizeLSTM", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Tanh",
    "Sigmoid", "HardSigmoid", "Softmax", "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "FusedConv",
    "FusedGemm", "BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization",
    "RMSNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization", "Shape", "Size",
})  # fmt: skip
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)


def raw_values(model: ir.Model) -> set[ir.Value]:
    """Return the raw values of every graph. What a loop carries counts as a state, and so not as raw."""
    raw = {value for value in model.graph.inputs if value.dtype in _FLOATS and value.const_value is None}
    for node in model.graph.all_nodes():
        if scanned := node.attributes.get_int("num_scan_inputs", 0):
            for body in subgraphs(node):
                pairs = zip(node.inputs[-scanned:], body.inputs[-scanned:], strict=True)
                raw.update(inside for outside, inside in pairs if outside in raw)
        if node.op_type not in _BOUNDING and any(not raw.isdisjoint(each.inputs) for each in nested(node)):
            raw.update(node.outputs)
    return raw
