"""Weight norm in PyTorch's two forms, so that a swap can read its parts and need not compute the weight.

The weight is `gains * direction / |direction|`, with a length for each index along one axis.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..._bindings.torch.door import Unfit
from .. import _internals, _pickles
from .base import swap_of


class Weight(NamedTuple):
    """A weight as it is stored. Without gains, `values` are the weight itself."""

    values: Tensor
    gains: Tensor | None = None
    axis: int = 0

    def computed(self) -> Tensor:
        return self.values if self.gains is None else torch._weight_norm(self.values, self.gains, self.axis)


def parametrized_weight(module: nn.Module) -> Weight | None:
    """The parts of a weight whose one parametrization is weight norm, if nobody watches it being computed."""
    parametrizations = module._modules.get("parametrizations")
    chain = None if parametrizations is None else parametrizations._modules.get("weight")
    if chain is None or len(chain._modules) != 1 or parametrize._cache_enabled:
        return None
    norm = chain._modules.get("0")
    if type(norm) is not _WeightNorm:
        return None
    if _internals.has_hooks(chain) or _internals.has_hooks(norm) or _internals.has_global_hooks():
        return None
    # A checkpoint must save the same tensors twice, though a FLOP counter's hooks may be there only once.
    if torch.is_grad_enabled() and not is_dynamo_compiling() and _internals.in_checkpoint():
        return None
    values, gains = chain._parameters.get("original1"), chain._parameters.get("original0")
    return None if values is None or gains is None else Weight(values, gains, norm.dim)


# ---- The older form is a hook, which sets `module.weight` before each call


def hooked_weight(module: nn.Module) -> Weight | None:
    """The parts of a weight whose hook has been told to rest, if no other hook could change it."""
    hooks = module._forward_pre_hooks
    if len(hooks) != 1:
        return None
    (hook,) = hooks.values()
    if type(hook) is not WeightNorm or type(vars(hook).get("compute_weight")) is not _Resting:
        return None
    values, gains = module._parameters.get("weight_v"), module._parameters.get("weight_g")
    return None if values is None or gains is None else Weight(values, gains, hook.dim)


def resting_weight(module: nn.Module) -> Weight | None:
    """The same, if the hook does rest in this call. For a gradient it has to compute the weight."""
    return None if torch.is_grad_enabled() or is_dynamo_compiling() else hooked_weight(module)


def rest_hook(module: nn.Module, rests: bool) -> None:
    """Have a module's hook compute the weight only after a change, or again for every call."""
    for hook in module._forward_pre_hooks.values():
        if type(hook) is WeightNorm and hook.name == "weight":
            vars(hook).pop("compute_weight", None)
            if rests:
                vars(hook)["compute_weight"] = _Resting(hook.dim)


class _Resting:
    """Stands for the hook's `compute_weight`. The swap never reads the result, but others may."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.reduced(_Resting, self.axis)

    def __call__(self, module: Any) -> Tensor:
        if (weight := resting_weight(module)) and (swap := swap_of(module)):
            try:
                if not _internals.observer(module):
                    return swap.shown_weight.get([weight.values, weight.gains], None, 1, self._compute)  # type: ignore[attr-defined, no-any-return]
            except Unfit:
                pass
        return self._compute([module.weight_v, module.weight_g])

    def _compute(self, parts: list[Tensor], key: None = None) -> Tensor:
        return torch._weight_norm(parts[0], parts[1], self.axis)


_pickles.MAKERS["weight norm"] = _Resting
