"""The class that an accelerated module becomes, and which calls it leaves to PyTorch.

A module keeps its identity and changes only its class, as with `torch.nn.utils.parametrize`, so hooks,
optimisers and other references to it need no attention.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..convert._torch import has_own_forward, is_quantised
from ._autograd import Call
from ._cache import LayerCache


def swap(module: nn.RNNBase, frozen: bool) -> None:
    """Turn `module` into an accelerated one, or warn that it stays with PyTorch."""
    if not isinstance(module, Accelerated):
        if has_own_forward(module):
            _warn(module, "it has its own forward")
            return
        cls: type = type(module)
        if parametrize.is_parametrized(module):
            # remove_parametrizations expects its generated class to be the outermost one.
            module.__class__ = type(cls.__name__, (_accelerated(cls.__bases__[0]),), dict(vars(cls)))
        else:
            module.__class__ = _accelerated(cls)
    vars(module).update(_mklpack_cache=LayerCache(frozen), _mklpack_warned=False)
    if obstacle := _tensor_obstacle(list(module.parameters())):
        _warn(module, obstacle)
        vars(module)["_mklpack_warned"] = True


def warn_if_disguised(module: nn.Module) -> None:
    """Warn of a module that was an `nn.RNN`, `nn.LSTM` or `nn.GRU` until PyTorch converted it."""
    if isinstance(module, torch.jit.ScriptModule) and module.original_name in ("RNN", "LSTM", "GRU"):
        _warn(module, "TorchScript cannot call mklpack")
    elif is_quantised(module) and type(module).__name__ in ("LSTM", "GRU"):
        _warn(module, "it is quantised")


class Accelerated(nn.RNNBase):
    """Mixed in ahead of a recurrent module's own class."""

    _mklpack_base: type[nn.RNNBase]
    _mklpack_cache: LayerCache
    _mklpack_warned: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # reached only by code that builds another `type(module)`
        swap(self, frozen=False)

    def forward(self, input: Any, hx: Any = None) -> Any:
        """As the module's own `forward`."""
        # torch.compile must not look inside. It takes seconds to import, so we never import it first.
        run = _forward_uncompiled if "torch._dynamo" in sys.modules else Accelerated._mklpack_forward
        return run(self, input, hx)

    def _mklpack_forward(self, input: Any, hx: Any) -> Any:
        packed = input if isinstance(input, PackedSequence) else None
        x = input if packed is None else packed.data
        state = () if hx is None else (hx[0], hx[1]) if self.mode == "LSTM" else (hx,)
        cache = self._mklpack_cache
        # Not _flat_weights: pruning, weight norm and functional_call replace the attributes.
        weights = [getattr(self, name) for name in self._flat_weights_names]
        if obstacle := _mode_obstacle() or _tensor_obstacle((*weights, x, *state)):
            result = super().forward(input, hx)
            if not self._mklpack_warned:
                self._mklpack_warned = True
                _warn(self, obstacle)
            return result

        try:
            call = Call(cache.layer(self, weights), self._flat_weights_names, packed)
            y, *final = call.run(x, state, weights, frozen=cache.frozen)
        except ValueError:
            super().forward(input, hx)  # for a wrong shape, callers expect PyTorch's own exception
            raise
        return (
            y if packed is None else PackedSequence(y, *packed[1:]),
            tuple(final) if self.mode == "LSTM" else final[0],
        )

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._mklpack_cache.clear()
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._mklpack_cache.clear()
        super()._load_from_state_dict(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A generated class has no importable name for pickle to record.
        return _blank, (self._mklpack_base,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __prepare_scriptable__(self) -> nn.RNNBase:
        """Give `torch.jit.script` a plain module on the same Parameters."""
        plain = object.__new__(self._mklpack_base)
        vars(plain).update({k: v for k, v in vars(self).items() if not k.startswith("_mklpack")})
        _warn(plain, "TorchScript cannot call mklpack")
        return plain


_forward_uncompiled = torch._disable_dynamo(Accelerated._mklpack_forward)  # type: ignore[attr-defined]


@functools.cache
def _accelerated(base: type) -> type[nn.RNNBase]:
    # torch.fx decides by __module__ whether to call a module or to trace through it.
    attributes = {"_mklpack_base": base, "__module__": base.__module__}
    return type(f"Accelerated{base.__name__}", (Accelerated, base), attributes)


def _blank(base: type) -> nn.RNNBase:
    """Pickles of accelerated models name this function: it may not move."""
    return object.__new__(_accelerated(base))


def _warn(module: nn.Module, obstacle: str) -> None:
    name = f"{type(module).__name__}({module.extra_repr()})"
    warnings.warn(f"mklpack leaves {name} to PyTorch: {obstacle}", stacklevel=4)


def _mode_obstacle() -> str | None:
    """Name the PyTorch feature in force that has to see every operation, if there is one."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return "it is being traced or exported"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it runs under a torch.func transform or forward-mode differentiation"
    if is_in_torch_dispatch_mode():
        return "it runs under a dispatch mode, such as make_fx or a FLOP counter"
    if torch.is_autocast_enabled("cpu"):
        return "it runs under autocast"
    return None


def _tensor_obstacle(tensors: Sequence[Tensor]) -> str | None:
    """Say why NumPy cannot view these as float32 or float64 arrays of one dtype, if it cannot."""
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter):
            return f"it was given a {type(tensor).__name__}, not a plain tensor"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "it was given a sparse or nested tensor"
        if not tensor.is_cpu:
            return f"it has a tensor on {tensor.device}, not on the CPU"
        if tensor.dtype not in (torch.float32, torch.float64):
            return f"it has a {tensor.dtype} tensor, not float32 or float64"
        if tensor.dtype != tensors[0].dtype:
            return "its tensors differ in dtype"
    return None
