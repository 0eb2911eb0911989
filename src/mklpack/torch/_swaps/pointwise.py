"""The swaps of activations, the gated linear unit, and padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._bindings.numpy.engine import ACTIVATIONS
from ..._bindings.torch import door
from ..._bindings.torch.door import Unfit
from .._tensors import may_be_written
from .functions import Activation, Function, FunctionSwap, least_values, number, options_of, whole

# ---- Activations. Each of these takes the options of PyTorch's function.


class Described(NamedTuple):
    activation: Activation
    in_place: bool = False


def _described(name: str, alpha: Any = 0, inplace: Any = False) -> Described:
    return Described((ACTIVATIONS[name], number(alpha), 0), bool(inplace))


def _relu(inplace: Any = False) -> Described:
    return _described("relu", 0, inplace)


def _leaky_relu(negative_slope: Any = 0.01, inplace: Any = False) -> Described:
    return _described("leaky_relu", negative_slope, inplace)


def _elu(alpha: Any = 1.0, inplace: Any = False) -> Described:
    return _described("elu", alpha, inplace)


def _silu(inplace: Any = False) -> Described:
    return _described("silu", 0, inplace)


def _gelu(*, approximate: Any = "none") -> Described:
    if approximate not in ("none", "tanh"):
        raise Unfit
    return _described("gelu" if approximate == "none" else "gelu_tanh")


def _softplus(beta: Any = 1.0, threshold: Any = 20.0) -> Described:
    # Beyond 20 it differs from its input by less than a part in 1e10.
    if number(beta) != 1 or number(threshold) < 20:
        raise Unfit
    return _described("softplus")


def activate(x: Tensor, described: Described) -> Tensor:
    if not described.in_place:
        return door.activate(x, described.activation, False)
    if not may_be_written(x):
        raise Unfit
    door.activate(x, described.activation, True)
    torch.autograd.graph.increment_version(x)
    return x


class Form(NamedTuple):
    """An activation module as a function."""

    function: Function
    describe: Callable[..., Described]


def _form(theirs: Any, describe: Callable[..., Described], saving: float, *options: str) -> Form:
    def ours(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return activate(input, describe(*arguments, **keywords))

    least = least_values("pointwise", saves_more=saving > 1)
    keeps_input = theirs not in (torch.tanh, torch.sigmoid)
    return Form(Function(theirs, ours, least, saving, options, keeps_input), describe)


_FORMS: dict[type[nn.Module], Form] = {
    nn.ELU: _form(functional.elu, _elu, 1.5, "alpha", "inplace"),
    nn.GELU: _form(functional.gelu, _gelu, 0.3, "approximate"),
    nn.SiLU: _form(functional.silu, _silu, 0.4, "inplace"),
    nn.Softplus: _form(functional.softplus, _softplus, 2, "beta", "threshold"),
    nn.Tanh: _form(torch.tanh, lambda: _described("tanh"), 1.5),
    nn.Sigmoid: _form(torch.sigmoid, lambda: _described("sigmoid"), 0.4),
    # By themselves these two are as quick in PyTorch. They are only taken with the layer before them.
    nn.ReLU: _form(functional.relu, _relu, 0, "inplace"),
    nn.LeakyReLU: _form(functional.leaky_relu, _leaky_relu, 0, "negative_slope", "inplace"),
}
ACTIVATION_CLASSES = tuple(_FORMS)


def describe_activation(module: nn.Module) -> Described:
    """Of a module of one of those very classes. Raises Unfit for options that the engine lacks."""
    function, describe = _FORMS[type(module)]
    return describe(**options_of(module, *function.options))


def _glu(input: Tensor, dim: Any = -1) -> Tensor:
    return door.gate(input, whole(dim))


_ACTIVATIONS = {cls: function for cls, (function, _) in _FORMS.items() if function.saving}
_ACTIVATIONS[nn.GLU] = Function(functional.glu, _glu, least_values("pointwise"), 0.2, ("dim",))


class ActivationSwap(FunctionSwap):
    classes, functions = tuple(_ACTIVATIONS), _ACTIVATIONS


# ---- Padding along one axis. PyTorch is quick with a constant.


def _pad(input: Tensor, pad: Any, mode: Any = "constant", value: Any = None) -> Tensor:
    if mode not in ("reflect", "replicate") or value not in (None, 0):
        raise Unfit
    return door.pad_rows(input, *margins(pad), mode == "reflect")


def margins(pad: Any) -> tuple[int, int]:
    if not isinstance(pad, (tuple, list)) or len(pad) != 2 or min(map(whole, pad)) < 0:
        raise Unfit
    return pad[0], pad[1]


_PAD = Function(functional.pad, _pad, least_values("pointwise"), 0.8)


class PaddingSwap(FunctionSwap):
    classes = nn.ReflectionPad1d, nn.ReplicationPad1d
    functions = dict.fromkeys(classes, _PAD)

    def options(self, module: Any, x: Tensor) -> dict[str, Any]:
        mode = "reflect" if isinstance(module, nn.ReflectionPad1d) else "replicate"
        return {"pad": module.padding, "mode": mode}


FUNCTIONS = (
    *_ACTIVATIONS.values(),
    _ACTIVATIONS[nn.Tanh]._replace(theirs=Tensor.tanh),
    _ACTIVATIONS[nn.Sigmoid]._replace(theirs=Tensor.sigmoid),
    _PAD,
)
