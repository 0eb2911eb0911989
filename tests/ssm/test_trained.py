"""A trained Mamba: typeseg's, which names the language of each byte, against its maker's own ONNX file."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from datafiles import data_file
from ssm_reference import assert_near
from torch.nn import functional as F

from mklpack.torch import ssm

TEXT = b"""def area(radius):
    import math
    return math.pi * radius ** 2

SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY name ORDER BY name DESC;
"""


def file(name):
    return data_file("typeseg", f"typeseg/data/{name}")


def block(weights, prefix, x):
    """Its convolution is centred, and it scans both ways."""

    def dense(number, inputs):
        return inputs @ weights[f"{prefix}Dense_{number}__kernel"] + weights[f"{prefix}Dense_{number}__bias"]

    u, gate = dense(0, normalised(weights, prefix, x)).mT.chunk(2, 1)
    taps, bias = weights[f"{prefix}Conv_0__kernel"][:, 0].T, weights[f"{prefix}Conv_0__bias"]
    u = ssm.causal_conv1d_fn(F.pad(u, (0, 2)), taps, bias, activation="silu")[..., 2:]
    low_rank, B, C = dense(1, u.mT).mT.split(16, 1)
    dt = F.softplus(dense(2, low_rank.mT)).mT + 1e-4
    A, D = -weights[f"{prefix}A_log"].exp(), weights[f"{prefix}D"]
    ahead = ssm.selective_scan_fn(u, dt, A, B, C, D, gate)
    back = ssm.selective_scan_fn(u.flip(2), dt.flip(2), A, B.flip(2), C.flip(2), D, gate.flip(2)).flip(2)
    return x + dense(3, (ahead + back).mT)


def normalised(weights, prefix, x):
    gain, bias = weights[f"{prefix}LayerNorm_0__scale"], weights[f"{prefix}LayerNorm_0__bias"]
    return F.layer_norm(x, gain.shape, gain, bias, 1e-6)


@pytest.fixture(scope="module")
def expected():
    session = onnxruntime.InferenceSession(file("mamba_al.onnx"))
    (given,) = session.get_inputs()
    tokens = np.array(list(TEXT)).reshape([1] * (len(given.shape) - 1) + [-1])
    return torch.from_numpy(session.run(None, {given.name: tokens})[0]).reshape(len(TEXT), -1)


def test_it_gives_its_makers_answers(native, expected):
    with np.load(file("mamba_al.npz")) as arrays:
        weights = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
    x = weights["Embed_0__embedding"][torch.tensor([list(TEXT)])]
    for layer in range(6):
        x = block(weights, f"CheckpointMambaBlock1D_{layer}__", x)
    logits = normalised(weights, "", x)[0] @ weights["Dense_0__kernel"] + weights["Dense_0__bias"]
    assert_near(logits, expected, 1e-5)
    labels = json.loads(file("manifest.json").read_text())["labels"]
    assert [labels[logits[place].argmax()] for place in (20, -20)] == ["python", "sql"]
