"""Take the recurrent layers out of an ONNX model."""

from .._base.extras import require

require("onnx", extra="onnx")

from ._layers import load_layers, load_states  # noqa: E402

__all__ = ["load_layers", "load_states"]
