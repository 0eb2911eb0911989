"""ONNX Runtime, with every graph optimisation, prepacked weights and spinning workers."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto

from mklpack.bench.cases import Case, Data
from mklpack.bench.entrants import Entrant
from mklpack.bench.runtimes import Call, onnx_model

VERSION = onnxruntime.__version__
onnxruntime.disable_telemetry_events()  # for versions that predate the variable that the harness sets


def set_threads(count: int) -> None:
    """Each session has its own threads."""


def prepare(case: Case, data: Data, entrant: Entrant, threads: int) -> Call:
    model = onnx_model.build(case, data)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    serialized = _quantized(model) if entrant.variant == "int8" else model.SerializeToString()
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    if case.mode == "streaming":
        return _streaming(session, case, data)
    return Call(
        partial(session.run, ["y"], {"x": data.x}), lambda outputs: {"y": outputs[0].reshape(data.dy.shape)}
    )


def _quantized(model: ModelProto) -> bytes:
    from onnxruntime.quantization import quantize_dynamic  # slow to import

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        # Without VNNI, 8-bit weights saturate the sums and give a wrong answer. 7 bits run the same kernel.
        quantize_dynamic(model, path, reduce_range=True)
        return path.read_bytes()


def _streaming(session: Any, case: Case, data: Data) -> Call:
    frames, zeros = list(data.x[:, None]), np.zeros_like(data.dy[:1])
    names = [output.name for output in session.get_outputs()]

    def with_cell_state() -> Any:
        h = c = zeros
        for frame in frames:
            h, c = session.run(names, {"x": frame, "h": h, "c": c})
        return h

    def without() -> Any:
        h = zeros
        for frame in frames:
            (h,) = session.run(names, {"x": frame, "h": h})
        return h

    return Call(with_cell_state if case.layer == "lstm" else without, lambda h: {"y": h[0]})
