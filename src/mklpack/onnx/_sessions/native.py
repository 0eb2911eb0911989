"""The object inside an InferenceSession: how to give it a model, and what its errors mean."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnxruntime import SessionOptions
from onnxruntime.capi.onnxruntime_pybind11_state import InferenceSession as NativeSession

from .._graphs import tensors
from .._graphs.operators import DOMAIN
from .._graphs.reading import Source

CPU = "CPUExecutionProvider"


def native_session(source: Source, options: SessionOptions, *, read_config: bool = False) -> Any:
    """Return one with its model loaded. It is not yet initialised."""
    return NativeSession(options, source, isinstance(source, str), read_config)


def silence(options: SessionOptions) -> None:
    """For a session that the user does not see: no profile, and no log of the errors that are raised."""
    options.enable_profiling, options.log_severity_level = False, 4


def lacks_operator(error: Exception) -> bool:
    """Whether a model was refused for an operator that is neither ONNX Runtime's nor in the options."""
    return re.search("is not a registered function/op|No Op registered", str(error)) is not None


def is_converted(error: Exception) -> bool:
    """Whether ONNX Runtime, without our library, refused a model for having our nodes."""
    return DOMAIN in str(error)


def serialize(model: ir.Model, options: SessionOptions) -> bytes:
    """Return a model's message. Its large tensors go in `options`, and last as long as `model`.

    ONNX Runtime copies them from there as it makes a session. It takes only those of the main graph so.
    """
    files: dict[str, NDArray[np.uint8]] = {}

    def place(data: NDArray[np.uint8]) -> tuple[str, int]:
        files[name := f"mklpack-{len(files)}"] = data
        return name, 0

    if hasattr(options, "add_external_initializers_from_files_in_memory"):  # from ONNX Runtime 1.24
        tensors.make_external([model.graph], place)
    model.meta["files"] = files
    if files:
        sizes = [data.size for data in files.values()]
        options.add_external_initializers_from_files_in_memory(list(files), list(files.values()), sizes)
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return tensors.message_of(model)
