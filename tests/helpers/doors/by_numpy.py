"""The public classes and functions."""

from torch import nn

import mklpack as mp
from mklpack.convert import from_torch

from .case import named

FUNCTIONS = {
    nn.ELU: "elu",
    nn.GELU: "gelu",
    nn.Sigmoid: "sigmoid",
    nn.SiLU: "silu",
    nn.Softplus: "softplus",
    nn.Tanh: "tanh",
}


def layer_of(case, precision="float32"):
    layer = from_torch(case.model().layer)
    return layer if precision == "float32" else layer.quantize(precision)


def infer(case, precision):
    if name := FUNCTIONS.get(type(case.model().layer)):
        return named([getattr(mp, name)(case.layer_input)])
    result = layer_of(case, precision)(case.layer_input)
    if not isinstance(result, tuple):
        return named([result])
    y, state = result
    return named([y, *state] if isinstance(state, tuple) else [y, state])


def train(case):
    x = case.layer_input
    if name := FUNCTIONS.get(type(case.model().layer)):
        return {"y": getattr(mp, name)(x), "x": getattr(mp, f"{name}_backward")(x, case.dy)}
    layer = layer_of(case)
    result, tape = layer.forward(x)
    gradients = layer.backward(tape, case.dy)
    return {"y": result[0] if isinstance(result, tuple) else result, "x": gradients.input, **gradients.params}
