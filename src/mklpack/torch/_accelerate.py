"""Finds the modules of a model that mklpack can run, and swaps them."""

from __future__ import annotations

import warnings
from typing import TypeVar

import torch
from torch import nn

from .._base import backends, checks
from .._bindings.torch.door import obstacle
from ..convert._torch import has_own_forward, is_quantised
from ._forwards import CellSwap, LinearSwap, RecurrentSwap
from ._layers import Recurrent
from ._module import ATTRIBUTE, kind_of_swap, name_of

_Model = TypeVar("_Model", bound=nn.Module)

_RECURRENT_NAMES = [cls.__name__ for cls in (*RecurrentSwap.classes, *CellSwap.classes)]


def accelerate(
    model: _Model, *, frozen: bool = False, precision: str | None = None, linear: bool | None = None
) -> _Model:
    """Make every `nn.RNN`, `nn.LSTM` and `nn.GRU` in `model`, and their cells, run on mklpack; return it.

    The modules change in place, and keep their class, Parameters, state-dict keys and hooks. Every call reads
    the weights afresh. What mklpack cannot serve, such as another device or dtype, stays with PyTorch, with
    one warning for each such module.

    `frozen=True` is for inference. Weights are packed at the first call, and only `load_state_dict`, `to` and
    another `accelerate` are sure to bring in new ones. A backward pass through a frozen RNN, LSTM or GRU
    raises; a cell or Linear can still be trained.

    `precision` is "int16", "bfloat16" or "int8", and implies `frozen`. `linear` covers `nn.Linear` too, and
    needs `frozen`; it defaults to whether there is a `precision`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if precision is not None:
        precision = checks.choice("precision", precision, backends.PRECISIONS)
    frozen = checks.flag("frozen", frozen) or precision is not None
    linear = precision is not None if linear is None else checks.flag("linear", linear)
    if linear and not frozen:
        raise ValueError(
            "linear=True needs frozen=True or a precision: only packed weights beat PyTorch's Linear"
        )

    served, left = False, []
    for module in model.modules():
        kind, swap, reason = kind_of_swap(module), vars(module).get(ATTRIBUTE), None
        if kind is None:
            served |= isinstance(module, Recurrent)
            reason = _disguise(module)
        # For one output, a packed product would compute a vector's width of them.
        elif kind is LinearSwap and not (linear and module.out_features != 1):
            if swap is not None:
                swap.frozen = False  # for whoever still holds its forward
                swap.remove(vars(module))
        elif swap is None and has_own_forward(module):
            reason = "it has its own forward or permute_hidden"
        else:
            swap = swap or kind(module, frozen, precision)
            swap.frozen, swap.precision = frozen, precision
            swap.install()
            reason = obstacle([weight for weight in module.parameters() if type(weight) is nn.Parameter])
            served, swap.warned = True, reason is not None
        if reason:
            left.append(f"{name_of(module)} to PyTorch: {reason}")

    if not served:
        whole = f"all of this {type(model).__name__} to PyTorch: {_why_nothing(model, linear)}"
        left = [", and ".join(left) or whole]
    for each in left:
        warnings.warn(f"mklpack leaves {each}", stacklevel=2)
    return model


def _disguise(module: nn.Module) -> str | None:
    """What has hidden a module that was recurrent, if anything has."""
    if (
        isinstance(module, torch.jit.ScriptModule)
        and getattr(module, "original_name", "") in _RECURRENT_NAMES
    ):
        return "TorchScript cannot call mklpack"
    if is_quantised(module) and type(module).__name__ in _RECURRENT_NAMES:
        return "it is quantised"
    return None


def _why_nothing(model: nn.Module, linear: bool) -> str:
    if isinstance(model, torch.jit.ScriptModule):
        return "TorchScript cannot call mklpack"
    nor_linear = ", and no nn.Linear with several outputs" if linear else ""
    return f"it has no nn.RNN, nn.LSTM or nn.GRU, and none of their cells{nor_linear}"
