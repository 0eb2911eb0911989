"""A case is a PyTorch layer with an input. The other doors translate it; in float64 it is the reference."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


class Model(nn.Module):
    """One layer. Behind a tanh its input is not raw features, so that each door may narrow its product."""

    def __init__(self, layer, bounded):
        super().__init__()
        self.layer, self.bounded = layer, bounded

    def forward(self, x):
        result = self.layer(torch.tanh(x) if self.bounded else x)
        if isinstance(result, torch.Tensor):
            return (result,)
        y, state = result
        return (y, *state) if isinstance(state, tuple) else (y, state)


@dataclass(frozen=True)
class Case:
    make_layer: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of the input
    doors: tuple[str, ...]
    bounded: bool = False

    @functools.cached_property
    def _model(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            layer = self.make_layer()
            for name, tensor in layer.state_dict().items():
                if tensor.ndim == 1 and name.endswith(("weight", "running_var")):
                    tensor.uniform_(0.5, 1.5)
                elif name.endswith(("bias", "running_mean")):
                    tensor.uniform_(-0.1, 0.1)
        return Model(layer, self.bounded)

    def model(self, *, training=False):
        return copy.deepcopy(self._model).train(training)

    @functools.cached_property
    def x(self):
        return np.random.default_rng(0).standard_normal(self.shape, np.float32)

    @property
    def layer_input(self):
        """For a door that has only the layer."""
        return np.tanh(self.x) if self.bounded else self.x

    @functools.cached_property
    def dy(self):
        return np.random.default_rng(1).standard_normal(self.outputs["y"].shape, np.float32)

    @functools.cached_property
    def outputs(self):
        with torch.no_grad():
            return named(self.model().double()(torch.from_numpy(self.x).double()))

    @functools.cached_property
    def gradients(self):
        return differentiate(self.model(training=True).double(), self, torch.float64)


def named(outputs):
    """y, and any h and c."""
    return {name: np.asarray(array) for name, array in zip("yhc", outputs, strict=False) if array is not None}


def differentiate(model, case, dtype):
    """y in training, and the gradients of the layer's input and parameters."""
    model.bounded = False
    x = torch.tensor(case.layer_input, dtype=dtype, requires_grad=True)
    y = model(x)[0]
    y.backward(torch.tensor(case.dy, dtype=dtype))
    found = {name: parameter.grad.numpy() for name, parameter in model.layer.named_parameters()}
    return {"y": y.detach().numpy(), "x": x.grad.numpy(), **found}
