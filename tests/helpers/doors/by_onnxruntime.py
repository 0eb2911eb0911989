"""An exported model in an accelerated session. It fails if the layer was left to ONNX Runtime."""

import functools
import io

import numpy as np
import torch
from onnx_sessions import operators, options_with
from torch import nn

from mklpack.onnx import accelerate

from .case import named

THEIRS = {"RNN", "LSTM", "GRU", "MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Conv", "ConvTranspose"}
WITH_PRODUCTS = nn.RNNBase, nn.Linear, nn.Conv1d, nn.ConvTranspose1d
SIGNAL = np.zeros((1, 8, 16), np.float32)


class AmidConvolutions(nn.Module):
    """Norms and activations are taken in a run of arithmetic, on three axes, in a model that convolves."""

    def __init__(self, model):
        super().__init__()
        self.model, self.convolution = model, nn.Conv1d(8, 8, 3)

    def forward(self, x, signal):
        return 2 * self.model(x)[0], self.convolution(signal)


def export(model, **feed):
    file, inputs = io.BytesIO(), tuple(map(torch.from_numpy, feed.values()))
    torch.onnx.export(model, inputs, file, input_names=list(feed), dynamo=False)
    return file.getvalue()


@functools.cache
def exported(case):
    return export(case.model(), x=case.x)


def infer(case, precision):
    if not isinstance(case.model().layer, WITH_PRODUCTS):
        return infer_amid_convolutions(case, precision)
    session = accelerate(exported(case), options_with(), precision=precision)
    assert not THEIRS & set(operators(session))
    return named(session.run(None, {"x": case.x}))


def infer_amid_convolutions(case, precision):
    feed = {"x": np.atleast_3d(case.x), "signal": SIGNAL}
    session = accelerate(
        export(AmidConvolutions(case.model()).eval(), **feed), options_with(), precision=precision
    )
    assert sorted(operators(session)) == ["Convolution", "Formula"]
    return named([session.run(None, feed)[0].reshape(case.x.shape) / 2])
