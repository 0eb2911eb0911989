"""Every kind of module that `accelerate` takes. Each file lists its own."""

from __future__ import annotations

from torch import nn

from . import (
    _batch_norm,
    _convolution,
    _functional,
    _linear,
    _loss,
    _norm,
    _pointwise,
    _pooling,
    _recurrent,
    _sequential,
    _transformers,
)
from ._swap import Swap

KINDS: tuple[type[Swap], ...] = (
    *_recurrent.KINDS,
    *_linear.KINDS,
    *_convolution.KINDS,
    *_batch_norm.KINDS,
    *_norm.KINDS,
    *_pointwise.KINDS,
    *_pooling.KINDS,
    *_loss.KINDS,
    *_sequential.KINDS,
    *_transformers.KINDS,
    *_functional.KINDS,  # last: it is for modules of no other kind
)


def kind_of(module: nn.Module) -> type[Swap] | None:
    return next((kind for kind in KINDS if kind.recognises(module)), None)
