"""The orders in which PyTorch lays a tensor's axes out. Only large calls ask, so none of this is compiled."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .refusals import Unfit

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes


@functools.lru_cache(maxsize=256)
def usual_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    axes, strides, stride = list(range(len(shape))), [1] * len(shape), 1
    if channels_last:
        axes.append(axes.pop(1))
    for axis in reversed(axes):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def has_channels_last(x: Tensor) -> bool:
    """Whether PyTorch would give a layer's output that layout. It raises Unfit where that is not plain."""
    if x.dim() not in CHANNELS_LAST:
        return False
    if x.is_contiguous(memory_format=CHANNELS_LAST[x.dim()]):
        if x.stride() == usual_strides(x.shape, False):
            return False
        if x.stride() == usual_strides(x.shape, True) and not x.is_contiguous():
            return True
    elif x.is_contiguous():
        return False
    raise Unfit


def fills_its_memory(x: Tensor) -> bool:
    """Whether x has neither gaps nor overlaps, in whatever order its axes lie."""
    expected = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
