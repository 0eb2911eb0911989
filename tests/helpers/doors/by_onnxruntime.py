"""An exported model in an accelerated session. It fails if the layer was left to ONNX Runtime."""

import functools
import io

import torch
from onnx_sessions import operators, options_with

from mklpack.onnx import accelerate

from .case import named

THEIRS = {"RNN", "LSTM", "GRU", "MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Conv", "ConvTranspose"}


@functools.cache
def exported(case):
    file = io.BytesIO()
    torch.onnx.export(case.model(), (torch.from_numpy(case.x),), file, input_names=["x"], dynamo=False)
    return file.getvalue()


def infer(case, precision):
    session = accelerate(exported(case), options_with(), precision=precision)
    assert not THEIRS & set(operators(session))
    return named(session.run(None, {"x": case.x}))
