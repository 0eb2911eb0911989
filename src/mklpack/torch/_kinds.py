"""Every kind of module that `accelerate` takes. Each file lists its own."""

from __future__ import annotations

from torch import nn

from ._containers import functional_calls, sequential
from ._swaps import (
    batch_norm,
    convolution,
    cross_entropy,
    instance_norm,
    linear,
    pointwise,
    pooling,
    recurrent,
)
from ._swaps.base import Swap
from ._transformers import swaps

KINDS: tuple[type[Swap], ...] = (
    *recurrent.KINDS,
    *linear.KINDS,
    *convolution.KINDS,
    *batch_norm.KINDS,
    *instance_norm.KINDS,
    *pointwise.KINDS,
    *pooling.KINDS,
    *cross_entropy.KINDS,
    *sequential.KINDS,
    *swaps.KINDS,
    *functional_calls.KINDS,  # last: it is for modules of no other kind
)


def kind_of(module: nn.Module) -> type[Swap] | None:
    return next((kind for kind in KINDS if kind.recognises(module)), None)
