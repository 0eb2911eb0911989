"""The swaps of max and average pooling, along one axis or two."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ..._bindings.torch.door import Unfit, pool
from .functions import Function, FunctionSwap, least_values


def _windows(axes: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> list[tuple[Any, ...]]:
    """For each axis: its taps, stride, padding and dilation."""
    options = kernel_size, kernel_size if stride is None else stride, padding, dilation
    sizes = [each if isinstance(each, (tuple, list)) else [each] * axes for each in options]
    if any(len(each) != axes for each in sizes):
        raise Unfit
    return list(zip(*sizes, strict=True))


def _max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Tensor:
    if return_indices or type(ceil_mode) is not bool:
        raise Unfit
    return pool(input, "max", _windows(axes, kernel_size, stride, padding, dilation), ceil_mode)


def _avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Tensor:
    if divisor_override is not None or type(ceil_mode) is not bool or type(count_include_pad) is not bool:
        raise Unfit
    kind = "padded mean" if count_include_pad else "mean"
    return pool(input, kind, _windows(axes, kernel_size, stride, padding, 1), ceil_mode)


_WINDOW = "kernel_size", "stride", "padding", "ceil_mode"
_MAX, _MEAN = (*_WINDOW, "dilation", "return_indices"), (*_WINDOW, "count_include_pad")
_LEAST = least_values("pooling", saves_more=True)
_FUNCTIONS: dict[type[nn.Module], Function] = {
    nn.MaxPool1d: Function(functional.max_pool1d, partial(_max_pool, 1), least_values("pooling"), 0.1, _MAX),
    nn.MaxPool2d: Function(functional.max_pool2d, partial(_max_pool, 2), _LEAST, 2, _MAX),
    nn.AvgPool1d: Function(functional.avg_pool1d, partial(_avg_pool, 1), _LEAST, 2, _MEAN),
    nn.AvgPool2d: Function(
        functional.avg_pool2d, partial(_avg_pool, 2), _LEAST, 0.8, (*_MEAN, "divisor_override")
    ),
}


class PoolingSwap(FunctionSwap):
    classes, functions = tuple(_FUNCTIONS), _FUNCTIONS

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        is_slow = isinstance(module, nn.MaxPool2d)  # in PyTorch, with channels last
        self.least_unless_contiguous = least_values("pooling", saves_more=is_slow, transposed=True)


FUNCTIONS = tuple(_FUNCTIONS.values())
