"""Run by check_installs.py: both `accelerate` calls give their framework's numbers, and run on mklpack."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime
import torch

import mklpack.onnx
import mklpack.torch

torch.manual_seed(0)
model, x = torch.nn.LSTM(9, 33).eval(), torch.randn(7, 5, 9)
want = model(x)[0].detach().numpy()
file = io.BytesIO()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)

warnings.simplefilter("error", UserWarning)  # which is how either says that it has left a layer alone
got = mklpack.torch.accelerate(model)(x)[0].detach().numpy()
np.testing.assert_allclose(got, want, atol=1e-5)
assert not np.array_equal(got, want), "these are PyTorch's own bits"
print("mklpack.torch.accelerate gives PyTorch's numbers")

feed = {"x": x.numpy()}
want = onnxruntime.InferenceSession(file.getvalue()).run(None, feed)[0]
got = mklpack.onnx.accelerate(onnx.load_from_string(file.getvalue())).run(None, feed)[0]
np.testing.assert_allclose(got, want, atol=1e-5)
assert not np.array_equal(got, want), "these are ONNX Runtime's own bits"
print("mklpack.onnx.accelerate gives ONNX Runtime's numbers")
