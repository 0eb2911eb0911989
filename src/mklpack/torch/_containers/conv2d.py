"""The 2-D convolutions of a frozen nn.Sequential.

PyTorch computes them, near the processor's peak. But with channels first it rearranges each one's input and
output, so a run of them is given channels last. And a batch norm that follows one goes into its weights.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..._bindings.torch.door import Unfit, has_channels_last, laid_out, obstacle
from .. import _internals
from .._swaps.folding import Statistics, folded
from .._swaps.packs import PackCache


def gains_by_turning(layer: nn.Conv2d) -> bool:
    """With one tap PyTorch rearranges nothing, and a few channels do not fill a vector."""
    return layer.kernel_size != (1, 1) and layer.out_channels >= 8


class ImageConvolutions:
    def __init__(self) -> None:
        self._packs: weakref.WeakKeyDictionary[nn.Module, PackCache] = weakref.WeakKeyDictionary()

    def drop(self) -> None:
        self._packs.clear()

    def convolve(
        self, layer: Any, x: Tensor, norm: Statistics | None, turns: bool, is_turned: bool
    ) -> Tensor:
        """With `turns`, the result has channels last; with `is_turned`, x has already been given them."""
        weights = _internals.stored_weights(layer, ("weight", "bias"))
        if not weights or obstacle([x, *weights]) or x.dim() != 4:
            raise Unfit
        weight = weights[0]
        # A wrong call gets PyTorch's own error, and a layout that the user chose stays.
        if (
            weight.dim() != 4
            or x.shape[1] != weight.shape[1]
            or layer.groups != 1
            or has_channels_last(weight)
        ):
            raise Unfit
        if x.dtype != torch.float32 or weight.dtype != torch.float32 or not x.numel():
            raise Unfit
        if not is_turned and has_channels_last(x):
            raise Unfit
        sources, key = (weights, None) if norm is None else (weights + norm.tensors(), norm.key())
        packs = self._packs.get(layer) or self._packs.setdefault(layer, PackCache())
        weight, bias = packs.get(sources, (key, turns), x.numel() // x.shape[1], _prepare)
        if turns and not is_turned:
            x = laid_out(x, True)
        return layer._conv_forward(x, weight, bias)  # type: ignore[no-any-return]

    @staticmethod
    def with_channels_first(x: Any) -> Any:
        if isinstance(x, tuple):  # a pool's values and indices
            return tuple(each.clone(memory_format=torch.contiguous_format) for each in x)
        return laid_out(x, False)


def _prepare(sources: list[Tensor], key: tuple[Any, bool]) -> tuple[Tensor, Tensor | None]:
    norm, turns = key
    weight, *bias = sources if norm is None else folded(sources[0], sources[1:], norm)
    return laid_out(weight, True) if turns else weight, bias[0].clone() if bias else None
