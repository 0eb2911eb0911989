"""The swap of cross entropy on class numbers, which over a vocabulary is much of a training step."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..._bindings.torch.door import (
    Unfit,
    cross_entropy_backward,
    cross_entropy_forward,
    is_smaller,
    need_gradient,
)
from .. import _internals
from .base import Swap
from .functions import Function, least_values, number, options_of, whole
from .reasons import AS_FAST

_LEAST = least_values("pointwise", training=True)


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> Tensor:
    is_usual = weight is size_average is reduce is None and number(label_smoothing) == 0
    if not is_usual or reduction not in ("none", "sum", "mean"):
        raise Unfit
    training = need_gradient([], input)
    losses, log_softmax = cross_entropy_forward(input, target, whole(ignore_index), training)
    if training:
        losses, _ = _apply((losses, log_softmax, ignore_index), input, target)
    if reduction == "mean":
        return losses.sum() / target.ne(ignore_index).sum()
    return losses.sum() if reduction == "sum" else losses


class _Losses(torch.autograd.Function):
    """Gives gradients to each row's loss, which has been computed already.

    As in PyTorch, the scores are not kept. Second derivatives reach them through the second result.
    """

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], scores: Tensor, targets: Tensor) -> Any:
        losses, log_softmax, ctx.ignored = done
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(log_softmax, targets)
        return losses, log_softmax

    @staticmethod
    def backward(ctx: Any, dlosses: Any, dlog_softmax: Any) -> tuple[Tensor | None, ...]:
        log_softmax, targets = ctx.saved_tensors
        if dlog_softmax is None and _internals.is_plain_backward(dlosses):
            with suppress(Unfit):  # batched gradients, for one
                return None, cross_entropy_backward(dlosses, log_softmax, targets, ctx.ignored), None
        total = torch.zeros_like(log_softmax) if dlog_softmax is None else dlog_softmax
        if dlosses is not None:
            is_target = torch.arange(log_softmax.shape[1], device="cpu") == targets[:, None]
            total = total - torch.where(is_target & (targets != ctx.ignored)[:, None], dlosses[:, None], 0)
        return None, total - log_softmax.exp() * total.sum(1, keepdim=True), None


_apply = _internals.applier(_Losses)


class CrossEntropySwap(Swap):
    classes = (nn.CrossEntropyLoss,)

    def forward(self, input: Any, target: Any) -> Any:  # type: ignore[override]
        if is_dynamo_compiling():
            return self.plain(input, target)
        if is_smaller(input, _LEAST):
            return self.decline(AS_FAST, input, target)
        return self.call(input, target)

    def compute(self, module: Any, scores: Any, targets: Any) -> Any:
        options = options_of(module, "weight", "ignore_index", "reduction", "label_smoothing")
        return _cross_entropy(scores, targets, **options)


FUNCTIONS = (Function(functional.cross_entropy, _cross_entropy, _LEAST, 1, records=True),)
