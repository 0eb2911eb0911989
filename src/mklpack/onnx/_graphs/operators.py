"""The kinds of operator that several parts of this package must know."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

DOMAIN = "ai.mklpack"  # of our own operators
RUNTIMES_DOMAIN = "com.microsoft"  # of those that ONNX Runtime adds to ONNX's, such as its fused ones

CONVOLUTIONS = "Conv", "ConvTranspose", "FusedConv"
MATRIX_PRODUCTS = "MatMul", "Gemm", "FusedMatMul", "FusedGemm"
RECURRENT = "RNN", "LSTM", "GRU", "DynamicQuantizeLSTM"
PRODUCTS = *CONVOLUTIONS, *MATRIX_PRODUCTS, *RECURRENT

# ONNX's name -> ours, and its parameters with their defaults.
ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "Abs": ("abs", {}),
    "Elu": ("elu", {"alpha": 1.0}),
    "FastGelu": ("gelu", {"approximate": "tanh"}),
    "Gelu": ("gelu", {"approximate": "none"}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "Relu": ("relu", {}),
    "Sigmoid": ("sigmoid", {}),
    "Softplus": ("softplus", {}),
    "Tanh": ("tanh", {}),
}


def is_built_in(node: ir.Node) -> bool:
    """Tell whether an operator is ONNX's or ONNX Runtime's. A user's own may have the same name."""
    return node.domain in ("", RUNTIMES_DOMAIN)
