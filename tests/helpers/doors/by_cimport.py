"""The functions of mklpack.cython_api. Only a recurrent layer has a precision there."""

import contextlib
import ctypes
import math

import capi
import numpy as np
from capi import api
from torch import nn

from .by_numpy import FUNCTIONS, layer_of
from .case import named

KINDS = {module: getattr(api, f"ACTIVATION_{name.upper()}") for module, name in FUNCTIONS.items()}
DEFAULT = api.BACKEND_DEFAULT


def call(name, *values):
    capi.call(name, "float32", *values)


def blank_like(array):
    return np.full(array.shape, np.nan, np.float32)


def infer(case, precision):
    layer = case.model().layer
    if isinstance(layer, nn.RNNBase):
        with handle_of(layer_of(case, precision)) as handle:
            return run_recurrent(case, handle, None)
    x, y = case.layer_input, blank_like(case.outputs["y"])
    arrays = {name: tensor.numpy() for name, tensor in layer.state_dict().items()}
    if isinstance(layer, nn.Linear):
        y[...] = arrays.get("bias", 0)
        with capi.weight(arrays["weight"], transpose=True) as weight:
            call("weight_matmul", weight, x, x.size // x.shape[-1], x.shape[-1], y, y.shape[-1], True)
    elif type(layer) in KINDS:
        call("activation", KINDS[type(layer)], 1, 0, x, y, x.size, DEFAULT)
    else:
        statistics = (arrays[name].astype(np.float64) for name in ("running_mean", "running_var"))
        call(
            "batch_norm",
            x,
            y,
            *norm_shape(x),
            arrays["weight"],
            arrays["bias"],
            *statistics,
            layer.eps,
            DEFAULT,
        )
    return named([y])


def train(case):
    """None for a Linear, which has no gradients there."""
    layer, x = case.model().layer, case.layer_input
    if isinstance(layer, nn.RNNBase):
        return train_recurrent(case, layer)
    if isinstance(layer, nn.Linear):
        return None
    if type(layer) in KINDS:
        dx = blank_like(x)
        call("activation_backward", KINDS[type(layer)], 1, 0, x, case.dy, dx, x.size, DEFAULT)
        return infer(case, "float32") | {"x": dx}
    weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    y, dx, dweight, dbias = map(blank_like, (x, x, weight, bias))
    shape, statistics = norm_shape(x), (np.empty(len(weight)), np.empty(len(weight)), layer.eps)
    call("batch_norm_forward", x, y, *shape, weight, bias, *statistics, DEFAULT)
    call("batch_norm_backward", x, case.dy, dx, *shape, weight, dweight, dbias, *statistics, True, DEFAULT)
    return {"y": y, "x": dx, "weight": dweight, "bias": dbias}


def norm_shape(x):
    return *x.shape[:2], math.prod(x.shape[2:])


@contextlib.contextmanager
def handle_of(layer):
    handle = api.layer_new(layer)
    yield handle
    api.layer_free(handle)


def run_recurrent(case, handle, tape):
    x, y = case.layer_input, blank_like(case.outputs["y"])
    h, c = (np.zeros(case.outputs[name].shape, np.float32) if name in case.outputs else None for name in "hc")
    call("layer_forward", handle, x, *x.shape, None, None, y, y.shape[-1], h, c, 0, tape)
    return named([y, h, c])


def train_recurrent(case, layer):
    tape, shapes = ctypes.c_void_p(), {name: tensor.shape for name, tensor in layer.state_dict().items()}
    with handle_of(layer_of(case)) as handle:
        y = run_recurrent(case, handle, ctypes.byref(tape))["y"]
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    dx, dweights = blank_like(case.x), np.full(ends[-1], np.nan, np.float32)
    call("tape_backward", tape, case.dy, y.shape[-1], dx, dx.shape[-1], None, None, dweights)
    api.tape_free(tape)
    parts = zip(shapes.items(), np.split(dweights, ends[:-1]), strict=True)
    return {"y": y, "x": dx} | {name: part.reshape(shape) for (name, shape), part in parts}
