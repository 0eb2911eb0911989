"""Folds a batch norm into the weights of the product before it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._bindings.torch.door import Unfit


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


def folded(
    weight: Tensor, vectors: list[Tensor], key: tuple[Any, ...], transposed_groups: int = 0
) -> list[Tensor]:
    """A weight and a bias that do a norm's work too. `vectors` are any bias, and then the norm's `tensors`.

    The weight has its outputs first, unless it is that of a transposed convolution with so many groups.
    """
    outputs = weight.shape[1] * transposed_groups if transposed_groups else len(weight)
    if any(each.shape != (outputs,) or each.dtype != weight.dtype for each in vectors):
        raise Unfit
    has_gain, has_shift, eps = key
    count = 2 + has_gain + has_shift
    bias = vectors[:-count]
    mean, var, *affine = (each.double() for each in vectors[-count:])
    scale = (affine[0] if has_gain else 1) / torch.sqrt(var + eps)
    shift = ((bias[0] if bias else 0) - mean) * scale + (affine[-1] if has_shift else 0)

    scale = scale.to(weight.dtype)
    if transposed_groups:
        by_group = torch.unflatten(weight, 0, (transposed_groups, -1))
        weight = (by_group * scale.view(transposed_groups, 1, -1, 1)).flatten(0, 1)
    else:
        weight = weight * scale.view(-1, *[1] * (weight.dim() - 1))
    return [weight, shift.to(weight.dtype)]
