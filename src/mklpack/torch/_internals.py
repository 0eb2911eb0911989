"""Everything of PyTorch's that this package uses and that PyTorch does not promise to keep."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves

from .._bindings.torch.door import are_same, find_threads
from .._bindings.torch.door import stored_weights as stored_weights

find_threads(torch._C.__file__)

# ---- A module's methods and hooks

# The method that runs its hooks and its `forward`, and the code of that.
CALLER = "_call_impl"
CALLERS_CODE = nn.Module._call_impl.__code__
# The attribute that its `__call__` prefers to that method, and that no copy or pickle keeps.
CALL_INSTEAD = "_compiled_call_impl"
USUAL_CALL = nn.Module._wrapped_call_impl
# The methods through which `to` and `load_state_dict` reach each module of a model.
WEIGHT_SETTERS = ("_apply", "_load_from_state_dict")
# The method with which DataParallel makes its shallow copies.
REPLICATOR = "_replicate_for_data_parallel"
# These take another path under any function mode: a slower one, with other results in the padding.
ATTENTION = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


# ---- What is in force around a call

# Each of these is about the calling thread alone.
_function_modes = torch._C._len_torch_function_stack
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active
_saved_tensor_hooks: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)

# By the id of a checkpoint that may yet be repeated: why PyTorch made its calls, by the ids of their modules.
_left_in_checkpoints: dict[int, dict[int, str]] = {}

# Unless one of these answers true, `claim_on` would find nothing.
PROBES = (
    *(_function_modes, _dispatch_modes, _is_tracing, _is_transforming, torch._C._is_any_autocast_enabled),
    *(lambda: forward_ad._current_level >= 0, _left_in_checkpoints.__len__),
)

_DISPATCH_MODE = "it runs under a dispatch mode, such as export, make_fx or a FLOP counter"
_TRANSFORM = "it runs under a torch.func transform or forward-mode differentiation"
_OUTSIDE = ". Only calls outside that are accelerated"


def observer(*tensors: Any) -> str | None:
    """Name the PyTorch feature in force that has to see every operation on these, if there is one.

    They may be nested in sequences, and a module stands for its weights.
    """
    if _is_tracing():
        return "it is being traced" + _OUTSIDE
    # All threads share the level of forward-mode differentiation.
    if _is_transforming() or (forward_ad._current_level >= 0 and _have_tangents(tensors)):
        return _TRANSFORM + _OUTSIDE
    if _dispatch_modes() or (
        _function_modes() and torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
    ):
        return _DISPATCH_MODE + _OUTSIDE
    return None


def _have_tangents(things: Any) -> bool:
    for each in tree_leaves(things):
        if isinstance(each, nn.Module) and _have_tangents(list(vars(each).values())):
            return True
        if isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None:  # type: ignore[no-untyped-call]
            return True
    return False


def claim_on(module: nn.Module, arguments: Any) -> str | None:
    """Name an `observer`, or any other feature in force that waits for PyTorch's own call."""
    modes = _function_modes()
    if modes and isinstance(torch._C._get_function_stack_at(modes - 1), OwnMode):
        return UNDER_OWN_MODE
    return as_at_first(module, observer(module, arguments) or _interceptor())


def _interceptor() -> str | None:
    # The mode of a default device only sees factories.
    if _function_modes() and not all(
        isinstance(mode, (DeviceContext, OwnMode, Onlooker)) for mode in _modes()
    ):
        return "it runs under a TorchFunctionMode" + _OUTSIDE
    return "it runs under autocast" + _OUTSIDE if torch.is_autocast_enabled("cpu") else None


def in_checkpoint() -> bool:
    """Whether `torch.utils.checkpoint` is making a call, or repeating one."""
    hooks = _saved_tensor_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def as_at_first(module: nn.Module, reason: str | None) -> str | None:
    """`reason` for leaving a call; or if `torch.utils.checkpoint` is repeating it, the first one's.

    Both must save the same tensors, though a mode may have been in force for only one.
    """
    if not ((reason or _left_in_checkpoints) and in_checkpoint()):
        return reason
    known = inspect.getclosurevars(inspect.unwrap(_saved_tensor_hooks(False)[0])).nonlocals
    if "target_frame_ref" in known:
        return _left_in_checkpoints.get(id(known["target_frame_ref"]()), {}).get(id(module))
    if reason and "frame" in known:
        number = id(known["frame"])
        if number not in _left_in_checkpoints:
            weakref.finalize(known["frame"], _left_in_checkpoints.pop, number)
        _left_in_checkpoints.setdefault(number, {})[id(module)] = reason
    return reason


def takes_operators() -> bool:
    """Whether an `observer` is content with a custom operator that has shapes and a gradient."""
    differentiating = _is_transforming() or forward_ad._current_level >= 0
    return not (differentiating or _is_tracing() or torch.onnx.is_in_onnx_export())


def is_being_captured(arguments: Any) -> bool:
    """Whether a tracer has a hand in this call."""
    return any(isinstance(each, torch.fx.Proxy) for each in arguments) or bool(observer())


# ---- Our own function modes

unseen = torch._C.DisableTorchFunction  # for a block whose operations no function mode sees


class OwnMode(torch.overrides.TorchFunctionMode):
    """A function mode of mklpack's. A swapped module steps out of it, as it slows each look at a tensor."""

    is_spent = False  # then the next such module leaves it off, as a mode cannot take itself off
    is_on = True


UNDER_OWN_MODE = "it runs under mklpack's own function mode"


def outside_own_mode(function: Callable[..., Any], *arguments: Any) -> Any:
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(*arguments)
    finally:
        mode.is_on = not mode.is_spent
        if mode.is_on:
            torch._C._push_on_torch_function_stack(mode)


class Onlooker(torch.overrides.TorchFunctionMode):
    """A function mode that changes nothing. It lies under the others, so it may come and go at any time."""

    def is_on(self) -> bool:
        return self in _modes()

    def join(self) -> None:
        modes = _modes()
        modes.insert(sum(isinstance(mode, DeviceContext) for mode in modes), self)  # which must be lowest
        _set_modes(modes)

    def leave(self) -> None:
        _set_modes([mode for mode in _modes() if mode is not self])


def _modes() -> list[Any]:
    return [torch._C._get_function_stack_at(place) for place in range(_function_modes())]


def _set_modes(modes: list[Any]) -> None:
    while _function_modes():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


# ---- Weights and gradients


def weights(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """The attributes so named that are not None. One that is computed is evaluated once, as by `forward`."""
    return stored_weights(module, names) or [
        weight for name in names if (weight := getattr(module, name)) is not None
    ]


def recurrent_weights(module: nn.RNNBase) -> list[Any]:
    """The weights that a module's own `forward` would use, in its order."""
    weights = stored_weights(module, module._flat_weights_names)
    # A parametrization may keep state or draw numbers, so it must run as often as PyTorch runs it. And some
    # programs put other weights straight into the list that PyTorch reads.
    if weights is None or not are_same(weights, module._flat_weights):
        module._update_flat_weights()
        return list(module._flat_weights)
    return weights


def count_holders(storage: torch.UntypedStorage) -> int:
    """It grows by one for each tensor that lies on the storage, and so for each NumPy array too."""
    return torch._C._storage_Use_Count(storage._cdata)


def is_plain_backward(*upstream: Any) -> bool:
    """Whether a backward pass is neither differentiated in its turn nor observed, as the engine needs."""
    return not (torch.is_grad_enabled() or observer(upstream))


def applier(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, less the microseconds that it spends on transforms, which `observer` rules out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# ---- torch.compile


def compiler_takes_rnns() -> bool:
    """Whether torch.compile, which must be running, would trace an `nn.LSTM` and not break its graph."""
    return torch._dynamo.config.allow_rnn


# torch.compiler.disable would import the compiler, which takes seconds.
@torch._disable_dynamo  # type: ignore[attr-defined]
def uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that torch.compile must not look into."""
    return function(*arguments)


# It sets the thread's compiler and returns the one before. A compiled model has one even in the frames that
# it leaves as they are. There is a getter too, but that of PyTorch 2.7 frees what it returns.
exchange_compiler = torch._C._dynamo.eval_frame.set_eval_frame


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which the compiler of older releases takes to be always true."""
    return torch.compiler.is_exporting()


# It is then called, and not traced. torch.compiler.assume_constant_result would import the compiler.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def amend_node(tensor: torch.Tensor, amend: Callable[[torch.fx.Node], None]) -> None:
    """Call `amend`, as the graph is made, with the node that gives `tensor`."""
    torch._dynamo.comptime.comptime(_amend_node)
    del tensor, amend  # the compiler forgets a variable that is never mentioned


def given_for(placeholder: torch.fx.Node) -> Any:
    """The real value of one of a graph's inputs."""
    return getattr(placeholder.meta.get("grapharg"), "example", None)


def _amend_node(context: Any) -> None:
    context.get_local("amend").as_python_constant()(context.get_local("tensor").as_proxy().node)
