"""Everything of PyTorch's that this package uses and that PyTorch does not promise to keep."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .._bindings.torch.door import find_threads, look_up

# The methods through which `to` and `load_state_dict` reach each module of a model.
WEIGHT_SETTERS = ("_apply", "_load_from_state_dict")
# The method with which DataParallel makes its shallow copies.
REPLICATOR = "_replicate_for_data_parallel"

find_threads(torch._C.__file__)

# A tensor's changes in place, but for those through `.data` and by fused optimisers.
count_edits = operator.attrgetter("_version")

_function_modes = torch._C._len_torch_function_stack
_is_tracing = torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active


def observer() -> str | None:
    """Name the PyTorch feature in force that has to see every operation, if there is one."""
    if _is_tracing():
        return "it is being traced"
    if _is_transforming() or forward_ad._current_level >= 0:
        return "it runs under a torch.func transform or forward-mode differentiation"
    if is_in_torch_dispatch_mode():
        return "it runs under a dispatch mode, such as export, make_fx or a FLOP counter"
    return None


def intercepted() -> bool:
    """Whether a function mode waits for PyTorch's own call. That of a default device only sees factories."""
    return _function_modes() > 0 and not all(
        isinstance(mode, DeviceContext)
        for mode in torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    )


def takes_operators() -> bool:
    """Whether an `observer` is content with a custom operator that has shapes and a gradient."""
    differentiating = _is_transforming() or forward_ad._current_level >= 0
    return not (differentiating or _is_tracing() or torch.onnx.is_in_onnx_export())


def stored_weights(module: nn.Module, names: Sequence[str]) -> list[Any] | None:
    """The attributes so named that are not None, in a tenth of `getattr`'s time. None if one is computed."""
    attributes = module.__dict__
    return look_up(attributes, attributes["_parameters"], names)


def recurrent_weights(module: nn.RNNBase) -> list[Any]:
    """The weights that a module's own `forward` would use, in its order."""
    weights = stored_weights(module, module._flat_weights_names)
    # A parametrization may keep state or draw numbers, so it must run as often as PyTorch runs it. And some
    # programs put other weights straight into the list that PyTorch reads.
    if weights is None or any(map(operator.is_not, weights, module._flat_weights)):
        module._update_flat_weights()
        return list(module._flat_weights)
    return weights


def lasting_node(result: torch.Tensor) -> Any:
    """A node that every backward pass from `result` meets. A view's own is dropped by a change in place."""
    return (result if result._base is None else result._base).grad_fn


def applier(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, less the microseconds that it spends on transforms, which `observer` rules out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def compiler_takes_rnns() -> bool:
    """Whether torch.compile, which must be running, would trace an `nn.LSTM` and not break its graph."""
    return torch._dynamo.config.allow_rnn


# torch.compiler.disable would import the compiler, which takes seconds.
@torch._disable_dynamo  # type: ignore[attr-defined]
def uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that torch.compile must not look into."""
    return function(*arguments)
