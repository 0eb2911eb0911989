"""Weights that PyTorch stores in parts, under pruning, weight norm, spectral norm or weight drop."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from .._base.arrays import Array
from ._weights import Arrays


def _pruned(weight: Array, mask: Array) -> Array:
    return np.asarray(weight * mask)


def _weight_normed(length: Array, direction: Array) -> Array:
    lengths = length.shape or (1,) * direction.ndim
    if len(lengths) != direction.ndim or any(
        n not in (1, m) for n, m in zip(lengths, direction.shape, strict=True)
    ):
        raise ValueError(f"parts of shapes {length.shape} and {direction.shape} are not those of weight norm")
    axes = tuple(axis for axis, n in enumerate(lengths) if n == 1)
    norm = np.sqrt(np.square(direction, dtype=np.float64).sum(axes, keepdims=True))
    return np.asarray(direction * (length / norm), direction.dtype)


def _spectrally_normed(weight: Array, u: Array, v: Array) -> Array:
    """Which axis u belongs to is not stored. It is the first, unless only the other fits u = W v / |W v|."""
    matrix = weight.reshape(len(weight), -1).astype(np.float64)
    products = [m @ v for m in (matrix, matrix.T) if m.shape == (*u.shape, *v.shape)]
    if not products:
        raise ValueError(f"vectors of shapes {u.shape} and {v.shape} do not fit a weight of {weight.shape}")
    fits = [u @ product / np.linalg.norm(product) for product in products]
    product = products[-1] if fits[-1] > max(fits[0], 0.99) else products[0]
    return np.asarray(weight / (u @ product), weight.dtype)


# The names of a weight's parts, and how they combine.
_RULES: list[tuple[tuple[str, ...], Callable[..., Array]]] = [
    (("{}_orig", "{}_mask"), _pruned),
    (("{}_orig", "{}_u", "{}_v"), _spectrally_normed),
    (("{}_g", "{}_v"), _weight_normed),
    (("{}_raw",), np.asarray),  # weight drop, which evaluation leaves out
    (("parametrizations.{}.original0", "parametrizations.{}.original1"), _weight_normed),
    (
        ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"),
        _spectrally_normed,
    ),
]


def combined(arrays: Arrays) -> Arrays:
    """Return the weights that a module with this state dict computes with in evaluation."""
    for parts, combine in _RULES:
        for key in arrays:
            if found := re.fullmatch(parts[0].format(r"(\w+)"), key):
                names = [part.format(found[1]) for part in parts]
                if all(name in arrays for name in names):
                    rest = {name: array for name, array in arrays.items() if name not in names}
                    # Again, since one may be applied to a part of another.
                    return combined(rest | {found[1]: combine(*(arrays[name] for name in names))})
    if unknown := [name for name in arrays if name.startswith("parametrizations.")]:
        raise ValueError(
            f"a state dict does not record how the parametrization of {unknown[0]!r} computes; "
            "pass the module itself"
        )
    return arrays
