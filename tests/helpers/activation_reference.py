"""Every element-wise activation as a layer takes it, and what it should compute, in PyTorch."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from support import unaligned

FUNCTIONS = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sqrt": torch.sqrt,
    "abs": torch.abs,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softplus": lambda x: F.softplus(x, threshold=50),  # the default, 20, is too low for float64
    "leaky_relu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "elu": F.elu,
    "hard_sigmoid": lambda x, alpha=1 / 6, beta=0.5: F.hardtanh(alpha * x + beta, 0, 1),
    "gelu": F.gelu,
}

SPECS = {name: (name, {}) for name in FUNCTIONS} | {
    "leaky_relu-negative": ("leaky_relu", {"alpha": -0.5}),
    "elu-alpha": ("elu", {"alpha": 0.6}),
    "hard_sigmoid-steep": ("hard_sigmoid", {"alpha": 0.8, "beta": 0.4}),
    "gelu-tanh": ("gelu", {"approximate": "tanh"}),
}


def in_torch(spec):
    name, parameters = spec if isinstance(spec, tuple) else (spec or "identity", {})
    return functools.partial(FUNCTIONS[name], **parameters)


def differentiate(function, dy, **arrays):
    """function(**arrays) in float64 as "y", and the gradient of each array under its own name."""
    leaves = {name: torch.from_numpy(np.array(a, np.float64)).requires_grad_() for name, a in arrays.items()}
    y = function(**leaves)
    gradients = torch.autograd.grad(y, list(leaves.values()), torch.from_numpy(np.array(dy, np.float64)))
    return {"y": y.detach().numpy()} | {name: g.numpy() for name, g in zip(leaves, gradients, strict=True)}


def train(layer, x, dy, **options):
    """The same dict from a Linear or a BatchNorm."""
    y, tape = layer.forward(x, **options)
    g = layer.backward(tape, dy)
    return {"y": y, "x": g.input, **g.params}


def noise(seed, *shape):
    """float32, so that both dtypes and the reference start from the same values."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


# Each gives the same values in memory that the kernels cannot read as it is, or may not write.
LAYOUTS = {
    "fortran": np.asfortranarray,
    "sliced": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
    "read-only": lambda a: np.broadcast_to(a, a.shape),
}
