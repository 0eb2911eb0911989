"""The swap of nn.Linear: on live weights, or frozen on packed ones. A backward pass reads live ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..._bindings.numpy import engine
from ..._bindings.torch.door import (
    LiveLinear,
    PackedLinear,
    Unfit,
    dtype_of,
    is_usual_call,
    linear_backward,
    need_gradient,
    reason_to_leave_linear,
    rows_of,
)
from .. import _internals
from . import compiled
from .base import FULL, Pack, Swap
from .folding import Statistics, folded
from .functions import Activation, Function
from .reasons import UNUSUAL

_NAMES = "weight", "bias"


class LinearSwap(Swap):
    classes = (nn.Linear,)
    has_products = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.live = LiveLinear()
        self.is_always_left = False  # for torch.compile, which cannot ask the engine

    def install(self) -> None:
        super().install()
        sizes = {"inputs": self.module().in_features, "outputs": self.module().out_features}
        self.is_always_left = engine.reason_to_leave("pytorch", "dense", **sizes) is not None

    def forward(self, input: Any) -> Any:
        if is_dynamo_compiling():
            return self.traced(input)
        # A frame-by-frame model feels every step, so the two commonest ways of a call are written out.
        module = self.module()
        weights = _internals.stored_weights(module, _NAMES)
        if weights and type(module).forward is self.original and not self.removed:
            frozen = self.frozen
            reason = reason_to_leave_linear(input, weights[0], frozen, self.precision, self.raw_input, False)
            if reason:
                self.ran_in, self.reason = None, reason
                return functional.linear(input, *weights)
            if not torch.is_grad_enabled() and is_usual_call(module, self.methods, _internals.PROBES):
                try:
                    if frozen:
                        return self.packed(weights, rows_of(input)).forward(input)
                    self.ran_in, self.reason = FULL, None
                    return self.live.forward(input, weights)
                except Unfit:  # it is raised again below, where it is dealt with
                    pass
        return self.call(input, weights)

    def plain(self, *arguments: Any) -> Any:
        return super().plain(arguments[0])

    def compute(self, module: Any, x: Any, stored: list[Any] | None) -> Any:
        if stored:
            return self._run(x, stored, self.frozen)
        # A parametrization may keep state, so PyTorch must not evaluate it again. And to find out whether its
        # values are still those of a pack takes as long as reading them live.
        weights = _internals.weights(module, _NAMES)
        packed = self.precision is not None
        reason = reason_to_leave_linear(x, weights[0], packed, self.precision, self.raw_input, False)
        if reason is None:
            try:
                return self._run(x, weights, packed)
            except Unfit as unfit:
                if reason := str(unfit):
                    self.warn_left(reason)
        self.ran_in, self.reason = None, reason or UNUSUAL
        return functional.linear(x, *weights)

    def _run(self, x: Any, weights: list[Any], packed: bool) -> Any:
        if recording := need_gradient(weights, x):
            x = _kept(x)
        y = self.packed(weights, rows_of(x)).forward(x) if packed else self.live.forward(x, weights)
        return _apply((y, self.packs if packed else None), x, *weights) if recording else y

    def fused(self, x: Tensor, *, norm: Statistics | None = None, after: Activation | None = None) -> Any:
        """The layer, a batch norm if it is frozen, and an activation, where no gradient is needed."""
        weights = _internals.stored_weights(self.module(), _NAMES)
        if not weights:
            raise Unfit
        if reason_to_leave_linear(x, weights[0], self.frozen, self.precision, self.raw_input, True):
            raise Unfit
        if not self.frozen:
            self.ran_in, self.reason = FULL, None
            return self.live.forward(x, weights, after)
        if norm is None:
            return self.packed(weights, rows_of(x)).forward(x, after)
        if x.dim() != 2:
            raise Unfit
        return self.packed(weights + norm.tensors(), rows_of(x), norm.key(), folded=True).forward(x, after)

    def in_graph(self, x: Tensor, *weights: Tensor) -> Any:
        return self.packed(list(weights), rows_of(x)).forward(x)

    def pack(self, sources: list[Tensor], key: Any) -> Pack:
        if sources[0].dim() != 2:
            raise Unfit
        outputs, inputs = sources[0].shape
        precision, reason = self.choose_precision("dense", dtype_of(sources[0]), inputs, outputs)
        weights = sources if key is None else folded(sources[0], sources[1:], key)
        return Pack(PackedLinear(weights, precision), precision, reason)

    def traced(self, x: Any) -> Any:
        module = self.module()
        if not compiled.keeps_precision(self, x) or self.is_always_left:
            return self.plain(x)
        weights = [each for each in (module.weight, module.bias) if each is not None]
        return compiled.call(self, "linear", [x, *weights])[0]


def _kept(x: Tensor) -> Tensor:
    """For the backward pass. If x is not contiguous, PyTorch too keeps a copy and lets x change."""
    rows_of(x)
    return x.contiguous()


class _Linear(torch.autograd.Function):
    """Gives gradients to a result that has been computed already."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], x: Tensor, weight: Tensor, *bias: Tensor) -> Any:
        y, ctx.packs = done
        ctx.inputs = x.shape[-1]
        # As in PyTorch, what no gradient needs is free to change.
        ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad
        wants_bias = len(needed) > 3 and needed[3]
        if ctx.packs is not None and (needed[2] or wants_bias):
            ctx.packs.expect_change()
        return (None, *_gradients(dy, x, weight, ctx.inputs, wants_bias))[: len(needed)]


def _gradients(
    dy: Tensor, x: Tensor | None, weight: Tensor | None, inputs: int, wants_bias: bool
) -> tuple[Tensor | None, ...]:
    if _internals.is_plain_backward(dy):
        try:
            return linear_backward(dy, x, weight, inputs, wants_bias)
        except Unfit:  # batched gradients, for one
            pass
    rows = dy.reshape(-1, dy.shape[-1])
    return (
        None if weight is None else dy @ weight,
        None if x is None else rows.T @ x.reshape(-1, inputs),
        rows.sum(0) if wants_bias else None,
    )


_apply = _internals.applier(_Linear)
_shared = LiveLinear()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    weights = [weight] if bias is None else [weight, bias]
    if reason_to_leave_linear(input, weight, False, None, False, False):
        raise Unfit
    if not need_gradient(weights, input):
        return _shared.forward(input, weights)
    x = _kept(input)
    return _apply((_shared.forward(x, weights), None), x, *weights)


def _saving_on_sums(input: Tensor, weight: Any, bias: Any = None) -> float:
    return 0.002 * input.numel() * len(weight) if isinstance(weight, Tensor) and weight.dim() == 2 else 0


compiled.REFERENCES["linear"] = lambda _, *inputs: functional.linear(*inputs)

FUNCTIONS = (Function(functional.linear, _linear, 0, 1, records=True, more_saving=_saving_on_sums),)
