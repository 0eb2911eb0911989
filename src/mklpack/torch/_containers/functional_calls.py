"""Reaches the calls that a user's module makes to `torch.nn.functional`, which no swap of layers can.

Only a function mode sees those, and it costs microseconds for each operation that it sees. So a module gets
one only if its code names a function that the engine has, and keeps it only for inputs on which it takes
a call. What it takes goes by counts and sizes, never by timing, so an input gives the same bits every time.
"""

from __future__ import annotations

import math
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._bindings.torch.door import Unfit, is_smaller, need_gradient
from .. import _internals
from .._dataflow import first_call
from .._overrides import copies_itself
from .._swaps import convolution_calls, cross_entropy, instance_norm, linear, pointwise, pooling
from .._swaps.base import FULL, Swap
from .._swaps.functions import Function
from .._swaps.reasons import AS_FAST
from .called_names import names_in

FUNCTIONS: dict[Any, Function] = {
    function.theirs: function
    for source in (convolution_calls, linear, cross_entropy, instance_norm, pointwise, pooling)
    for function in source.FUNCTIONS
}
# The others gain too little to be a reason for the mode.
_NAMES = frozenset(function.theirs.__name__ for function in FUNCTIONS.values() if function.saving > 0.5)
# In nanoseconds: the cost of seeing one operation, the least that a call must save to be taken, and the loss
# at which a mode gives up. If it cannot be taken off then and loses ten times that, it is not tried again.
_COST_TO_SEE, _LEAST_SAVING, _MOST_LOSS = 3e3, 1e5, 3e5


class FunctionalSwap(Swap):
    """It stands around the whole call, so that the module's `forward` and its signature stay as they are."""

    entry = _internals.CALLER
    is_layer = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        # Without gradients and with: the inputs that get no mode, and the smallest for which it took a call.
        self.futile_bytes, self.fruitful_bytes = [-1.0, -1.0], [math.inf, math.inf]

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return (
            not cls.refusal(module)
            and not copies_itself(module, "__copy__", "__deepcopy__", "__prepare_scriptable__")
            and (
                isinstance(module, nn.ConvTranspose1d)  # a subclass, since no other kind has taken it
                or not _NAMES.isdisjoint(set(names_in(module, FUNCTIONS)) - module._modules.keys())
            )
            and not any(isinstance(each, _internals.ATTENTION) for each in module.modules())
        )

    def forward(self, /, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        usual = getattr(type(module), self.entry)
        if is_dynamo_compiling():
            return usual(module, *arguments, **keywords)
        size, with_gradients = _bytes_of(arguments, keywords), torch.is_grad_enabled()
        if size <= self.futile_bytes[with_gradients] or self.removed:
            return usual(module, *arguments, **keywords)
        call = partial(usual, module, *arguments, **keywords)
        if self.obstacle(module) is _internals.UNDER_OWN_MODE:
            return _internals.outside_own_mode(self._watched, call, size, with_gradients)
        return self._watched(call, size, with_gradients)

    def _watched(self, call: Callable[[], Any], size: int, with_gradients: bool) -> Any:
        if reason := self.obstacle(self.module()):
            self.ran_in, self.reason = None, reason
            return call()
        with _Mode(self.module()) as mode:
            result = call()
        self.ran_in, self.reason = (FULL, None) if mode.has_taken else (None, AS_FAST)
        fruitful = self.fruitful_bytes[with_gradients]
        if mode.balance < -10 * _MOST_LOSS and mode.has_taken:
            self.futile_bytes[with_gradients] = size
        elif mode.has_taken:
            self.fruitful_bytes[with_gradients] = min(fruitful, size)
        else:  # twice, or an input that grows would be tried at every call
            self.futile_bytes[with_gradients] = min(2 * size, fruitful - 1)
        return result


def _bytes_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int:
    total = 0
    for each in (*arguments, *keywords.values()) if keywords else arguments:
        if type(each) is Tensor and each.layout is torch.strided:
            total += each.nbytes
    return total


class _Mode(_internals.OwnMode):
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.balance = 0.0  # the nanoseconds that it has saved, less those that it has cost
        self.has_taken = False

    def __exit__(self, *exception: Any) -> None:
        if self.is_on:
            super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, theirs: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        if not is_dynamo_compiling():
            self.balance -= _COST_TO_SEE
            self.is_spent = self.balance < -_MOST_LOSS
            function = FUNCTIONS.get(theirs)
            if function is not None and arguments and not self.is_spent:
                try:
                    return self._take(function, arguments, keywords)
                except (Unfit, TypeError):  # the second is for keywords that only PyTorch's function has
                    pass
        return theirs(*arguments, **keywords)

    def _take(self, function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        x = arguments[0]
        if type(x) is not Tensor or is_smaller(x, function.least):
            raise Unfit
        saving = function.saving * x.numel()
        if function.more_saving:
            saving += function.more_saving(*arguments, **keywords)
        if saving < _LEAST_SAVING:
            raise Unfit
        tensors = [each for each in (*arguments, *keywords.values()) if isinstance(each, Tensor)]
        if _internals.claim_on(self.module, tensors) or (need_gradient(tensors) and not function.records):
            raise Unfit
        if not _is_own_call():
            raise Unfit
        if watch := first_call.current():  # a narrowed model's first call
            with watch.paused():
                result = function.ours(*arguments, **keywords)
            watch.saw(function.theirs, arguments, keywords, result)
        else:
            result = function.ours(*arguments, **keywords)
        self.balance, self.has_taken = self.balance + saving, True
        return result


def _is_own_call() -> bool:
    """Whether the module's own code is calling, not that of a layer in it, which may have been left alone.

    A checkpoint is left too: it must save the same tensors when it repeats a call, mode or no mode.
    """
    frame: types.FrameType | None = sys._getframe()
    modules, is_inside = 0, True
    while frame is not None and (is_inside or torch.is_grad_enabled()):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return False
        is_inside = is_inside and frame.f_code is not FunctionalSwap._watched.__code__
        modules += is_inside and frame.f_code is _internals.CALLERS_CODE
        frame = frame.f_back
    return modules == 1
