"""The swap of batch norm, forward and backward, and the folding of one into the product before it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..._bindings.torch.door import BatchNormCall, Unfit, is_smaller, need_gradient
from .. import _internals
from .._gradients import gradients_of
from .base import AS_FAST, Swap
from .functions import Activation, LightSwap, least_values, number

_MEAN, _VAR, _BATCHES = "running_mean", "running_var", "num_batches_tracked"


class Statistics(NamedTuple):
    """All of a batch norm that uses its running statistics."""

    mean: Tensor
    var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def tensors(self) -> list[Tensor]:
        return [each for each in self[:4] if isinstance(each, Tensor)]

    def key(self) -> tuple[Any, ...]:
        """With `tensors`, all that a folded weight depends on."""
        return self.weight is not None, self.bias is not None, self.eps

    def fits(self, weight: Tensor) -> bool:
        """Whether it can follow a product whose weight has its outputs first."""
        like = weight.shape[:1], weight.dtype, weight.device
        return all((each.shape, each.dtype, each.device) == like for each in self.tensors())


def scale_and_bias(vectors: list[Tensor], key: tuple[Any, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What folds a norm into each output of a product, from the product's bias, if any, and the `tensors`."""
    has_gain, has_shift, eps = key
    count = 2 + has_gain + has_shift
    bias = vectors[:-count]
    mean, var, *affine = (each.double() for each in vectors[-count:])
    scale = (affine[0] if has_gain else 1) / torch.sqrt(var + eps)
    shift = ((bias[0] if bias else 0) - mean) * scale + (affine[-1] if has_shift else 0)
    return scale.to(dtype), shift.to(dtype)


def folded(sources: list[Tensor], key: tuple[Any, ...]) -> list[Tensor]:
    """A weight and bias that do a norm's work too, from a weight, any bias, and the norm's `tensors`."""
    weight, *vectors = sources
    scale, bias = scale_and_bias(vectors, key, weight.dtype)
    return [weight * scale.view(-1, *[1] * (weight.dim() - 1)), bias]


class BatchNormSwap(LightSwap):
    classes = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    relies_on = ("_check_input_dim",)
    weight_names = "weight", "bias"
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
        if mean is None or type(module).forward is not self._methods[0][1]:
            return self.plain(input)
        module._check_input_dim(input)
        return functional.batch_norm(
            input, mean, var, weight, bias, False, module.momentum or 0.0, module.eps
        )

    def compute(self, module: Any, x: Any, after: Activation | None = None, in_place: bool = False) -> Any:
        weights = self.stored_weights(module)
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
        weights = self.stored_weights(module)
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
    return buffer is None or not (
        buffer.requires_grad or (buffer.is_inference() and not torch.is_inference_mode_enabled())
    )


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
        if not (torch.is_grad_enabled() or _internals.observer(dy)):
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

KINDS: tuple[type[Swap], ...] = (BatchNormSwap,)
