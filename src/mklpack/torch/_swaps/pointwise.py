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
from .base import Swap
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


class Form(NamedTuple):
    """An activation module as a function."""

    function: Function
    describe: Callable[..., Described]
    options: tuple[str, ...]


def _form(
    theirs: Callable[..., Any], describe: Callable[..., Described], saving: float, *options: str
) -> Form:
    def ours(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return activate(input, describe(*arguments, **keywords))

    return Form(
        Function(theirs, ours, least_values("pointwise", saves_more=saving > 1), saving), describe, options
    )


def activate(x: Tensor, described: Described) -> Tensor:
    if not described.in_place:
        return door.activate(x, described.activation, False)
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise Unfit
    door.activate(x, described.activation, True)
    torch.autograd.graph.increment_version(x)
    return x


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


def _form_of(module: nn.Module) -> Form:
    return _FORMS.get(type(module)) or next(form for cls, form in _FORMS.items() if isinstance(module, cls))


def describe_activation(module: nn.Module) -> Described:
    """Raises Unfit for options that the engine lacks."""
    form = _form_of(module)
    return form.describe(**options_of(module, *form.options))


class ActivationSwap(FunctionSwap):
    classes = tuple(cls for cls, form in _FORMS.items() if form.function.saving)

    def function_of(self, module: nn.Module) -> Function:
        return _form_of(module).function

    def options(self, module: Any, x: Tensor) -> dict[str, Any]:
        return options_of(module, *_form_of(module).options)

    def can_repeat(self, options: dict[str, Any]) -> bool:
        return not options.get("inplace") and self.function.theirs not in (torch.tanh, torch.sigmoid)


# ---- The gated linear unit


def _glu(input: Tensor, dim: Any = -1) -> Tensor:
    return door.gate(input, whole(dim))


_GLU = Function(functional.glu, _glu, least_values("pointwise"), 0.2)


class GLUSwap(FunctionSwap):
    classes = (nn.GLU,)

    def function_of(self, module: nn.Module) -> Function:
        return _GLU

    def options(self, module: Any, x: Tensor) -> dict[str, Any]:
        return {"dim": module.dim}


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

    def function_of(self, module: nn.Module) -> Function:
        return _PAD

    def options(self, module: Any, x: Tensor) -> dict[str, Any]:
        mode = "reflect" if isinstance(module, nn.ReflectionPad1d) else "replicate"
        return {"pad": module.padding, "mode": mode}


_TANH, _SIGMOID = _FORMS[nn.Tanh].function, _FORMS[nn.Sigmoid].function
FUNCTIONS = (
    *(form.function for form in _FORMS.values() if form.function.saving),
    _TANH._replace(theirs=Tensor.tanh),
    _SIGMOID._replace(theirs=Tensor.sigmoid),
    _GLU,
    _PAD,
)
KINDS: tuple[type[Swap], ...] = (ActivationSwap, GLUSwap, PaddingSwap)
