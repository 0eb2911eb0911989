"""Run a PyTorch model's recurrent modules on mklpack, for inference and through autograd."""

from __future__ import annotations

from typing import TypeVar

from .._base import checks
from .._base.extras import require

require("torch", extra="torch")

from torch import nn  # noqa: E402

from ._module import swap, warn_if_disguised  # noqa: E402

__all__ = ["accelerate"]

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model, *, frozen: bool = False) -> _Model:
    """Make every `nn.RNN`, `nn.LSTM` and `nn.GRU` in `model` run on mklpack, and return `model`.

    The modules change in place and keep their Parameters, state-dict keys and hooks. Each call compares
    the weights with the packed ones, bit for bit, and packs again if they differ. What mklpack cannot
    serve (another device or dtype, a subclass with its own `forward`) stays with PyTorch, with one
    warning for each such module.

    `frozen=True` is for inference. It packs on the first call and skips the comparison, so only
    `load_state_dict`, `to` and another `accelerate` bring in new weights; a backward pass raises.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    frozen = checks.flag("frozen", frozen)
    for module in model.modules():
        if isinstance(module, (nn.RNN, nn.LSTM, nn.GRU)):
            swap(module, frozen)
        else:
            warn_if_disguised(module)
    return model
