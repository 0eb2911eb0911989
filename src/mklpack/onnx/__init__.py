"""Speed up an ONNX model inside ONNX Runtime, or take its recurrent layers out."""

from .._base.extras import require

require("onnx", extra="onnx")

from ._accelerate import accelerate  # noqa: E402
from ._layers import load_layers, load_states  # noqa: E402

__all__ = ["accelerate", "load_layers", "load_states"]
