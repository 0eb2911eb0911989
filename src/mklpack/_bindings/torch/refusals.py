"""How the door declines a call. It does so before anything is computed, so that PyTorch can make it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch


class Unfit(Exception):
    """The engine cannot take a call's tensors. There is no message if PyTorch will have a better one."""


class AsFast(Unfit):
    """The engine could take a call, and would gain nothing."""


class NotInMemory(ValueError):
    """A tensor only stands for values, or for a batch of them."""


def obstacle(tensors: Iterable[Any]) -> str | None:
    """Say why the engine cannot take these as float32 or float64 arrays, if it cannot."""
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return f"it was given a {type(tensor).__name__}, not a plain tensor"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "it was given a sparse or nested tensor"
        if not tensor.is_cpu:
            return f"it has a tensor on {tensor.device}, not on the CPU"
        if tensor.dtype not in (torch.float32, torch.float64):
            return f"it has a {tensor.dtype} tensor, not float32 or float64"
    return None
