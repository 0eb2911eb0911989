"""One call of a 1-D convolution: in PyTorch's operators, in a compiled graph, and as a function."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional

from ..._bindings.torch.door import ConvolutionOptions, Unfit, convolve
from . import compiled
from .functions import Function, whole
from .weight_norm import Weight

# The arguments of ConvolutionOptions: stride, padding, dilation, groups, output_padding and edges.
Settings = tuple[Any, ...]


def by_pytorch(settings: Settings, axis: int, x: Tensor, values: Tensor, gains: Any, bias: Any) -> Tensor:
    """A call in PyTorch's operators."""
    stride, padding, dilation, groups, output_padding, edges = settings
    weight = values if gains is None else Weight(values, gains, axis).computed()
    if output_padding is not None:
        return functional.conv_transpose1d(x, weight, bias, stride, padding, output_padding, groups, dilation)
    if edges is not None:
        x, padding = functional.pad(x, edges[:2], edges[2]), 0
    return functional.conv1d(x, weight, bias, stride, padding, dilation, groups)


# ---- Under torch.compile

compiled.REFERENCES["convolution"] = lambda options, *inputs: by_pytorch(*options, *inputs)


def as_operator(swap: Any, settings: Settings, x: Tensor, weight: Weight, bias: Any) -> Tensor:
    """A call of `swap.in_graph`."""
    inputs = x, weight.values, weight.gains, bias
    return compiled.call(swap, "convolution", inputs, _as_json((settings, weight.axis)))[0]


def _as_json(value: Any) -> str:
    """Of what settings are made of. torch.compile cannot trace the json module."""
    if isinstance(value, (tuple, list)):
        return "[" + ",".join([_as_json(each) for each in value]) + "]"
    if value is None:
        return "null"
    return f'"{value}"' if isinstance(value, str) else str(value)


# ---- The functions of torch.nn.functional


def _conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    return convolve(input, weight, None, bias, ConvolutionOptions(stride, padding, dilation, groups))


def _conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    if output_padding is None:
        raise Unfit
    options = ConvolutionOptions(stride, padding, dilation, groups, output_padding)
    return convolve(input, weight, None, bias, options)


def _saving_on_sums(input: Tensor, weight: Any, *_: Any, **__: Any) -> float:
    """PyTorch is many times as slow on groups and on few channels, and no slower on one tap."""
    if not isinstance(weight, Tensor) or weight.dim() != 3 or input.dim() < 2 or not input.numel():
        return 0
    if weight.shape[0] * weight.shape[1] < 16 or min(weight.shape[:2]) == 1 < input.shape[-2]:
        nanoseconds = 0.3
    else:
        nanoseconds = 0.008 if weight.shape[2] > 1 else 0
    return nanoseconds * input.numel() / input.shape[-2] * weight.numel()


def _saving_of_conv1d(
    input: Tensor, weight: Any, bias: Any = None, stride: Any = 1, *_: Any, **__: Any
) -> float:
    step = stride[0] if isinstance(stride, (tuple, list)) and stride else stride
    return _saving_on_sums(input, weight) / max(whole(step), 1)


FUNCTIONS = (
    Function(functional.conv1d, _conv1d, 0, 1, more_saving=_saving_of_conv1d),
    Function(functional.conv_transpose1d, _conv_transpose1d, 0, 1, more_saving=_saving_on_sums),
)
