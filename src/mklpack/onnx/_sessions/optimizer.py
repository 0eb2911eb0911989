"""Has ONNX Runtime optimise a model, and reads the result.

That folds the weights into constants, inlines functions and makes its own fusions, so what we rewrite is the
graph that it would have run. It can only save that graph, so it is given scratch files.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import GraphOptimizationLevel, SessionOptions

from ..._base import system
from .._graphs import tensors
from .._graphs.reading import Source, mend
from .native import CPU, native_session, silence

EXTERNAL_FILE = "session.optimized_model_external_initializers_file_name"
_EXTERNAL_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"


class Optimized:
    """An optimised model. Its weights last until `close`."""

    def __init__(self, proto: onnx.ModelProto, data: mmap.mmap) -> None:
        self._proto, self._data = proto, data

    def model(self) -> ir.Model:
        """Return a new model each time. They share their large tensors."""
        model = ir.from_proto(self._proto)
        tensors.read_external(model, np.frombuffer(memoryview(self._data).toreadonly(), np.uint8))
        return model

    def close(self) -> None:
        """Free the weights now. A graph is full of cycles, so its views of them last until a collection."""
        system.discard_pages(self._data)


def optimize(
    source: Source,
    options: SessionOptions,
    disabled_optimizers: Collection[str] = (),
    *,
    for_any_provider: bool = False,
) -> Optimized:
    """Return a model as ONNX Runtime's CPU provider runs it. `options` are changed."""
    # The levels above the extended one choose layouts for the processor. A later session still applies them.
    levels = GraphOptimizationLevel
    highest = levels.ORT_ENABLE_BASIC if for_any_provider else levels.ORT_ENABLE_EXTENDED
    options.graph_optimization_level = min(options.graph_optimization_level, highest, key=int)
    silence(options)  # a later session logs it all again
    options.add_session_config_entry("session.save_model_format", "ONNX")
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
    options.add_session_config_entry(_EXTERNAL_BYTES, str(tensors.LEAST_EXTERNAL_BYTES))
    with system.scratch_file() as graph_path, system.scratch_file() as data_path:
        options.optimized_model_filepath = graph_path
        options.add_session_config_entry(EXTERNAL_FILE, os.path.basename(data_path))  # it is in that folder
        native_session(source, options).initialize_session([CPU], [{}], set(disabled_optimizers))
        proto = onnx.load_from_string(Path(graph_path).read_bytes())
        data = system.map_scratch_file(data_path)
    mend(proto)
    return Optimized(proto, data)
