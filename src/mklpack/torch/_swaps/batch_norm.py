"""The swap of batch norm, forward and backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..._bindings.torch.door import BatchNormCall, Unfit, is_smaller, need_gradient
from .. import _internals
from .._gradients import gradients_of
from .._tensors import may_be_written
from .base import Swap
from .folding import Statistics
from .functions import Activation, least_values, named_weights, number
from .reasons import AS_FAST

_WEIGHTS = "weight", "bias"
_MEAN, _VAR, _BATCHES = "running_mean", "running_var", "num_batches_tracked"


class BatchNormSwap(Swap):
    classes = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    relies_on = ("_check_input_dim",)
    least, least_in_training = least_values("norm"), least_values("norm", training=True)

    def forward(self, input: Any) -> Any:
        if is_dynamo_compiling():
            return self.plain(input)
        if not is_smaller(input, self.least_in_training if torch.is_grad_enabled() else self.least):
            return self.call(input)
        self.ran_in, self.reason = None, AS_FAST
        module = self.module()
        if module.training:
            return type(module).forward(module, input)
        # A frame goes straight to PyTorch's function. That wins back the time of asking.
        try:
            buffers, weights = module._buffers, module._parameters
            mean, var, weight, bias = buffers[_MEAN], buffers[_VAR], weights["weight"], weights["bias"]
        except KeyError:
            mean = None
        if mean is None or type(module).forward is not self.original:
            return self.plain(input)
        module._check_input_dim(input)
        return functional.batch_norm(
            input, mean, var, weight, bias, False, module.momentum or 0.0, module.eps
        )

    def compute(self, module: Any, x: Any, after: Activation | None = None, in_place: bool = False) -> Any:
        weights = named_weights(module, _WEIGHTS)
        recording = need_gradient(list(weights.values()), x)
        weight, bias = weights.get("weight"), weights.get("bias")
        mean, var, batches = _buffers(module)
        call = BatchNormCall(x, module.training or mean is var is None, number(module.eps))
        module._check_input_dim(x)

        momentum = 0.0 if module.momentum is None else number(module.momentum)
        counts = module.training and module.track_running_stats and batches is not None
        if module.training and not module.track_running_stats:
            mean = var = None
        if module.training and not all(map(_can_change, (mean, var, batches))):
            raise Unfit
        if counts and module.momentum is None:  # the mean over all batches so far
            momentum = 1 / (float(batches) + 1)
        if recording:
            y = _apply((call, mean, var, momentum), x, weight, bias)
        else:
            y = call.forward(x, weight, bias, mean, var, momentum, after, in_place)
        if counts:
            batches.add_(1)
        return y

    def statistics(self, module: Any) -> Statistics:
        """Raises Unfit if it would use those of the batch."""
        weights = named_weights(module, _WEIGHTS)
        mean, var, _ = _buffers(module)
        if module.training or mean is None or var is None or not number(module.eps) > 0:
            raise Unfit
        return Statistics(mean, var, weights.get("weight"), weights.get("bias"), module.eps)


def _buffers(module: Any) -> list[Any]:
    try:
        return [module._buffers[name] for name in (_MEAN, _VAR, _BATCHES)]
    except KeyError:
        raise Unfit from None


def _can_change(buffer: Tensor | None) -> bool:
    return buffer is None or (may_be_written(buffer) and not buffer.requires_grad)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], x: Tensor, weight: Any, bias: Any) -> Tensor:
        call, mean, var, momentum = settings
        if not call.of_batch and (mean.requires_grad or var.requires_grad):
            raise Unfit
        y: Tensor = call.forward(x, weight, bias, mean, var, momentum)
        ctx.call, ctx.running = call, (None, None) if call.of_batch else (mean, var)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed, call = ctx.saved_tensors, ctx.needs_input_grad[1:], ctx.call
        if _internals.is_plain_backward(dy):
            try:
                return None, *call.backward(dy, x, weight, needed)
            except Unfit:  # batched gradients, for one
                pass

        mean, var = ctx.running

        def reference(x: Tensor, weight: Tensor | None) -> Tensor:
            return functional.batch_norm(x, mean, var, weight, None, call.of_batch, 0, call.eps)

        dbias = dy.sum([0, *range(2, x.dim())]) if needed[2] else None
        return None, *gradients_of(reference, (x, weight), [dy], needed[:2]), dbias


_apply = _internals.applier(_BatchNorm)
