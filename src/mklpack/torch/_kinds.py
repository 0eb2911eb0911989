"""Every kind of module that `accelerate` takes."""

from __future__ import annotations

from torch import nn

from . import _pickles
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
from ._transformers import swaps as transformers

# By their names in pickles. A module is of the first kind that recognises it.
KINDS: dict[str, type[Swap]] = {
    "recurrent": recurrent.RecurrentSwap,
    "cell": recurrent.CellSwap,
    "linear": linear.LinearSwap,
    "inner convolution": convolution.InnerConvolutionSwap,
    "convolution": convolution.ConvolutionSwap,
    "transposed convolution": convolution.TransposedConvolutionSwap,
    "batch norm": batch_norm.BatchNormSwap,
    "instance norm": instance_norm.InstanceNormSwap,
    "activation": pointwise.ActivationSwap,
    "padding": pointwise.PaddingSwap,
    "pooling": pooling.PoolingSwap,
    "cross entropy": cross_entropy.CrossEntropySwap,
    "sequential": sequential.SequentialSwap,
    "mixer": transformers.MixerSwap,
    "rms norm": transformers.RMSNormSwap,
    "gated rms norm": transformers.GatedRMSNormSwap,
    "functional": functional_calls.FunctionalSwap,
}
_pickles.MAKERS |= KINDS


def kind_of(module: nn.Module) -> type[Swap] | None:
    return next((kind for kind in KINDS.values() if kind.recognises(module)), None)
