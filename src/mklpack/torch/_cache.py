"""Keeps an mklpack layer in step with a PyTorch module's weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from .._base.arrays import Array
from .._base.layer import from_arrays
from ..convert._torch import describe_recurrent


class _Entry(NamedTuple):
    settings: tuple[float, bool]
    layer: Any
    weights: list[Array]  # the layer's own plain copies, in the module's order


class LayerCache:
    """The layer packed from the weights last seen.

    An entry is replaced, never edited, so threads that share a module need no lock.
    """

    def __init__(self, frozen: bool) -> None:
        self.frozen = frozen
        self._entry: _Entry | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerCache, (self.frozen,)

    def clear(self) -> None:
        """Make the next call pack again."""
        self._entry = None

    def layer(self, module: nn.RNNBase, weights: Sequence[Tensor]) -> Any:
        """Return a layer that computes what `module`, in its present mode, does with `weights`."""
        dropout = module.dropout if module.training and module.num_layers > 1 else 0.0
        settings = (dropout, module.batch_first)
        entry = self._entry
        if (
            entry is not None
            and entry.settings == settings
            and (self.frozen or all(map(_same_bits, weights, entry.weights)))
        ):
            return entry.layer

        names = module._flat_weights_names
        arrays = {name: weight.numpy(force=True) for name, weight in zip(names, weights, strict=True)}
        cls, options = describe_recurrent(module)
        options.update(dropout=dropout, dtype=arrays[names[0]].dtype.name)
        layer = from_arrays(cls, {"options": options}, arrays)
        self._entry = _Entry(settings, layer, [layer._arrays()[name] for name in names])
        return layer


def _same_bits(weight: Tensor, packed: Array) -> bool:
    # PyTorch's version counter misses fused optimisers and `.data`, so only the values can tell. They
    # are compared as integers, since NaN differs from itself, and by NumPy, since torch.equal would
    # leave OpenMP's workers spinning on the cores that the layer is about to use.
    array = weight.numpy(force=True)
    bits = np.uint32 if packed.itemsize == 4 else np.uint64
    return array.dtype == packed.dtype and np.array_equal(array.view(bits), packed.view(bits))
