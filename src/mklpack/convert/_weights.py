"""What every importer does with another framework's arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base import checks
from .._base.arrays import Array
from .._base.layer import Layer, from_arrays

Arrays = dict[str, Array]
Description = tuple[type[Layer[Any]], dict[str, Any]]  # a class and its constructor's keywords


def reorder_gates(array: Array, source: str, target: str) -> Array:
    """Rearrange the gates stacked along the first axis; the orders have one letter for each gate."""
    gates = dict(zip(source, np.split(array, len(source)), strict=True))
    return np.concatenate([gates[letter] for letter in target])


def build(cls: type[Layer[Any]], options: Mapping[str, Any], arrays: Arrays) -> Any:
    """Make a layer that holds `arrays`: float64 if they are, else float32, unless `options` has a dtype.

    Beside the constructor's keywords, `options` may have `untrainable`: why `forward` must refuse.
    """
    double = any(array.dtype == np.float64 for array in arrays.values())
    options = {"dtype": "float64" if double else "float32", **options}
    backend, rng = options.pop("backend", None), options.pop("rng", None)
    dropout_rng = np.random.PCG64(checks.generator(rng).integers(2**63, size=2))
    config = {"untrainable": options.pop("untrainable", None), "options": options, "rng": dropout_rng.state}
    return from_arrays(cls, config, arrays, backend)
