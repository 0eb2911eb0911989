"""OpenVINO, compiled for latency in float32, with one request whose tensors are reused."""

from __future__ import annotations

from functools import partial
from typing import Any

import openvino

from mklpack.bench.cases import Case, Data
from mklpack.bench.entrants import Entrant
from mklpack.bench.runtimes import Call, onnx_model

VERSION = openvino.__version__.split("-")[0]
_core = openvino.Core()


def set_threads(count: int) -> None:
    """Each compiled model has its own threads."""


def prepare(case: Case, data: Data, entrant: Entrant, threads: int) -> Call:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the processor has it
        "INFERENCE_NUM_THREADS": threads,
    }
    model = _core.read_model(onnx_model.build(case, data).SerializeToString())
    request = _core.compile_model(model, "CPU", settings).create_infer_request()
    infer = partial(request.infer, share_outputs=True)
    x = request.get_tensor("x").data
    if case.mode != "streaming":
        x[...] = data.x
        return Call(infer, lambda outputs: {"y": outputs[0].reshape(data.dy.shape)})

    frames = list(data.x)
    states = [
        (request.get_tensor(name).data, request.get_tensor(f"next_{name}").data)
        for name in onnx_model.state_names(case)
    ]
    for state, _ in states:
        state[...] = 0

    def stream() -> Any:
        for frame in frames:
            x[...] = frame
            infer()
            for state, following in states:
                state[...] = following
        return states[0][0]

    return Call(stream, lambda h: {"y": h[0]})
