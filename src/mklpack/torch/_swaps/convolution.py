"""The swaps of nn.Conv1d and nn.ConvTranspose1d. Their backward passes are PyTorch's."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._bindings.torch.door import (
    AsFast,
    ConvolutionOptions,
    PackedConvolution,
    Unfit,
    convolve,
    dtype_of,
    need_gradient,
)
from .. import _internals
from .._gradients import differentiable
from . import compiled
from .base import FULL, Pack, Swap
from .convolution_calls import Settings, as_operator, by_pytorch
from .folding import Statistics, folded
from .functions import Activation
from .packs import PackCache
from .reasons import UNUSUAL
from .weight_norm import Weight, hooked_weight, parametrized_weight, rest_hook, resting_weight

_NEEDS_GRADIENT = "its backward pass is PyTorch's, and the call needs one"
_NAMES = "weight", "bias"
_BRIEF_MULTIPLY_ADDS = 2**16


class _Convolving(Swap):
    """What the kinds share."""

    has_products = True
    last_futile: tuple[Any, str] | None = None  # the form of the last call that would gain nothing, and why

    def form_of(self, settings: Settings, x: Any, weight: Tensor) -> tuple[Any, ...]:
        """All that decides whether a call gains."""
        if (
            type(x) is not Tensor
            or type(weight) is not nn.Parameter
            or x.is_nested
            or x.layout is not torch.strided
        ):
            return ()
        return settings, x.shape, x.stride(), weight.shape, self.precision, self.raw_input

    def settings_of(self, module: Any) -> Settings:
        edges = None
        if module.padding_mode != "zeros":
            edges = (*module._reversed_padding_repeated_twice, module.padding_mode)
        return module.stride, module.padding, module.dilation, module.groups, None, edges

    def convolve(self, settings: Settings, x: Any, weight: Weight, bias: Any) -> Any:
        """Our result or PyTorch's, from these very weights: a parametrization must not run a second time."""
        inputs = x, weight.values, weight.gains, bias
        try:
            if not need_gradient([], *inputs):
                return self.run(settings, x, weight, bias)
            if self.frozen:
                y = self.run(settings, x, weight, bias)
                return differentiable(y, partial(by_pytorch, settings, weight.axis), self.packs, *inputs)
            reason, warns = _NEEDS_GRADIENT, False
        except Unfit as unfit:
            reason, warns = str(unfit), type(unfit) is not AsFast
            if not warns and weight.gains is None and (form := self.form_of(settings, x, weight.values)):
                self.last_futile = form, reason
        self.ran_in, self.reason = None, reason or UNUSUAL
        y = by_pytorch(settings, weight.axis, *inputs)
        if reason and warns:
            self.warn_left(reason)
        return y

    def run(
        self,
        settings: Settings,
        x: Any,
        weight: Weight,
        bias: Any,
        before: Activation | None = None,
        norm: Statistics | None = None,
        after: Activation | None = None,
    ) -> Tensor:
        options = ConvolutionOptions(*settings)
        values, gains, axis = weight
        # Packing a weight that is made anew for each call pays only for the sake of a precision or a norm.
        if not (self.frozen and (self.precision or norm or type(values) is nn.Parameter)):
            if axis:
                values, gains = weight.computed(), None
            return convolve(x, values, gains, bias, options, before, after)

        sources, gains_axis = ([values], None) if gains is None else ([values, gains], axis)
        if norm is None:
            packed, _ = self.packed(sources, options.rows_of(x), (options.layer, gains_axis, None))
        else:
            sources += ([] if bias is None else [bias]) + norm.tensors()
            key = options.layer, gains_axis, norm.key()
            packed, bias = self.packed(sources, options.rows_of(x), key, folded=True)
        return convolve(x, packed, None, bias, options, before, after, saves_more=len(sources) > 1)

    def pack(self, sources: list[Tensor], key: Any) -> Pack:
        """The weight, and a bias if a norm is folded in. The key has an axis if the weight has gains."""
        (transposed, stride, dilation, groups), axis, norm = key
        has_gains = axis is not None
        weight = (Weight(sources[0], sources[1], axis) if has_gains else Weight(sources[0])).computed()
        dtype, bias = dtype_of(weight), None
        if weight.dim() != 3:
            raise Unfit
        if norm is not None:
            weight, bias = folded(weight, sources[1 + has_gains :], norm, groups if transposed else 0)

        channels, units, taps = weight.shape[1], weight.shape[0] // groups, weight.shape[2]
        if transposed:
            channels, units = units, channels
        window = taps, stride, dilation, transposed
        precision, reason = self.choose_precision("convolution", dtype, channels * taps, units, window=window)
        options = ConvolutionOptions(stride, 0, dilation, groups, 0 if transposed else None)
        room = max(1, int(self.spare_copies * weight.nbytes))
        return Pack((PackedConvolution(weight, options, precision, room), bias), precision, reason)

    def in_graph(self, x: Tensor, values: Tensor, gains: Any, bias: Any) -> Tensor:
        module = self.module()
        weight = parametrized_weight(module)
        axis = weight.axis if weight and gains is not None else 0
        return self.run(self.settings_of(module), x, Weight(values, gains, axis), bias)


class ConvolutionSwap(_Convolving):
    classes: ClassVar[tuple[type[nn.Module], ...]] = (nn.Conv1d,)
    relies_on: ClassVar[tuple[str, ...]] = ("_conv_forward",)

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.shown_weight = PackCache()  # what a resting hook of weight norm gives to the module
        self.caches.append(self.shown_weight)

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        """Any other subclass is for InnerConvolutionSwap, or for the mode that reaches functional calls."""
        return isinstance(module, cls.classes) and _own_forward(module) is None

    def compute(self, module: Any, x: Any, settings: Settings | None = None) -> Any:
        settings = settings or self.settings_of(module)
        stored = _internals.stored_weights(module, _NAMES)
        # The shortest way to PyTorch, which a model that works frame by frame would feel.
        reason = None
        if stored and need_gradient(stored) and (not self.frozen or self._is_brief(module, x, stored[0])):
            reason = _NEEDS_GRADIENT
        elif stored and self.last_futile and self.last_futile[0] == self.form_of(settings, x, stored[0]):
            reason = self.last_futile[1]
        if stored and reason:
            self.ran_in, self.reason = None, reason
            return by_pytorch(settings, 0, x, stored[0], None, stored[1] if len(stored) > 1 else None)
        weights = _stored_weights(module, stored) or (Weight(module.weight), module.bias)
        return self.convolve(settings, x, *weights)

    def _is_brief(self, module: Any, x: Any, weight: Tensor) -> bool:
        """Whether a call loses nothing in PyTorch, whose node in the graph costs less than ours."""
        if self.precision or module.groups != 1 or type(x) is not Tensor:
            return False
        return x.numel() * weight.numel() < _BRIEF_MULTIPLY_ADDS * module.in_channels  # type: ignore[no-any-return]

    def fused(
        self,
        x: Any,
        *,
        before: Activation | None = None,
        padding: tuple[int, int, str] | None = None,
        norm: Statistics | None = None,
        after: Activation | None = None,
    ) -> Tensor:
        """`after(norm(module(padding(before(x)))))`, without gradients. It raises Unfit if it will not.

        `padding` is (left, right, mode), for a module that has none of its own. `norm` is for a frozen one.
        """
        module = self.module()
        settings = self.settings_of(module)
        weights = _stored_weights(module, _internals.stored_weights(module, _NAMES))
        if weights is None:
            raise Unfit
        if padding is not None:
            settings = (*settings[:-1], padding)
        self.ran_in, self.reason = FULL, None
        return self.run(settings, x, *weights, before, norm, after)

    def plain(self, *arguments: Any) -> Any:
        module = self.module()
        if weight := resting_weight(module):
            module.weight = weight.computed()
        return super().plain(*arguments)

    def traced(self, x: Any, *more: Any) -> Any:
        module = self.module()
        if any(each is not None for each in more) or not compiled.keeps_precision(self, x):
            return self.plain(x, *more)
        weight = parametrized_weight(module) or Weight(module.weight)
        return as_operator(self, self.settings_of(module), x, weight, module.bias)

    def install(self) -> None:
        super().install()
        rest_hook(self.module(), True)

    def remove(self) -> None:
        super().remove()
        if (module := self.module()) is not None:
            rest_hook(module, False)


class TransposedConvolutionSwap(ConvolutionSwap):
    classes = (nn.ConvTranspose1d,)
    relies_on = ()

    def forward(self, input: Any, output_size: Any = None) -> Any:
        return self.traced(input, output_size) if is_dynamo_compiling() else self.call(input, output_size)

    def settings_of(self, module: Any) -> Settings:
        if (
            module.padding_mode != "zeros"
            or not isinstance(module.padding, tuple)
            or module.output_padding is None
        ):
            raise Unfit
        return module.stride, module.padding, module.dilation, module.groups, module.output_padding, None

    def compute(self, module: Any, x: Any, output_size: Any = None) -> Any:
        if output_size is None:
            return super().compute(module, x)
        stride, padding, dilation, groups, _, _ = self.settings_of(module)
        extra = module._output_padding(x, output_size, stride, padding, module.kernel_size, 1, dilation)
        return super().compute(module, x, (stride, padding, dilation, groups, extra, None))


class InnerConvolutionSwap(_Convolving):
    """For a subclass with a `forward` of its own, which pads, say, and then has nn.Conv1d do the rest."""

    entry = "_conv_forward"

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        own = _own_forward(module) if isinstance(module, nn.Conv1d) else None
        return own is not None and "conv1d" not in getattr(getattr(own, "__code__", None), "co_names", ())

    def forward(self, input: Any, weight: Any, bias: Any) -> Any:  # type: ignore[override]
        return self.traced(input, weight, bias) if is_dynamo_compiling() else self.call(input, weight, bias)

    def compute(self, module: Any, x: Any, weight: Any, bias: Any) -> Any:
        return self.convolve(self.settings_of(module), x, Weight(weight), bias)

    def traced(self, x: Any, weight: Any, bias: Any) -> Any:
        if not compiled.keeps_precision(self, x):
            return self.plain(x, weight, bias)
        return as_operator(self, self.settings_of(self.module()), x, Weight(weight), bias)


def _own_forward(module: nn.Module) -> Any:
    """The `forward` of its class, if that is not the one that it would inherit from PyTorch's."""
    forward = type(module).forward
    return None if forward in (nn.Conv1d.forward, nn.ConvTranspose1d.forward) else forward


def _stored_weights(module: nn.Module, both: list[Any] | None) -> tuple[Weight, Any] | None:
    """The weight and the bias, unless something other than weight norm computes one.

    `both` are the module's attributes of those names, if it stores them.
    """
    weight = hooked_weight(module) if module._forward_pre_hooks else None
    if weight is None and both:
        return Weight(both[0]), both[1] if len(both) > 1 else None
    weight, bias = weight or parametrized_weight(module), _internals.stored_weights(module, ("bias",))
    return None if weight is None or bias is None else (weight, bias[0] if bias else None)
