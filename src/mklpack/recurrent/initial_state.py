"""A learned initial state: the parameters that a layer starts from where its caller gives no state.

Each is (L * D, 1, size) if all sequences start alike, or (L * D, N, size) for a batch of exactly N.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base.arrays import Array
from .sizes import StackSizes

NAMES = "initial_h", "initial_c"


def shapes(sizes: StackSizes, count: int) -> dict[str, tuple[int, ...]]:
    """The parameters of a layer that holds `count` initial states."""
    parts = zip(NAMES, (sizes.outputs, sizes.cells), strict=True)
    return {name: (sizes.layers * sizes.directions, count, size) for name, size in parts if count and size}


def wanted(arrays: Mapping[str, Array], state: Any) -> tuple[str, ...]:
    """The names among a layer's `arrays` that stand in for the parts that a checked `state` leaves out."""
    parts = state if state is not None and "initial_c" in arrays else (state, state)
    return tuple(name for name, part in zip(NAMES, parts, strict=True) if name in arrays and part is None)


def fill(arrays: Mapping[str, Array], state: Any, h: Array, c: Array | None) -> None:
    """Writes those parts into h and c, the call's own copy of `state`."""
    for name, part in zip(NAMES, (h, c), strict=True):
        if part is not None and name in wanted(arrays, state):
            held, count = arrays[name].shape[1], part.shape[1]
            if held not in (1, count):
                raise ValueError(
                    f"state must be given for {count} sequences: this layer's {name} is for a batch of {held}"
                )
            part[...] = arrays[name]


def gradients(
    arrays: Mapping[str, Array], used: tuple[str, ...], dh: Array, dc: Array | None
) -> dict[str, Array]:
    """Those of the parameters, from those of each sequence's state. One that was not `used` has zeros."""
    result = {}
    for name, part in zip(NAMES, (dh, dc), strict=True):
        if part is None:
            continue
        if name not in used:
            result[name] = np.zeros_like(arrays[name])
        elif arrays[name].shape[1] == 1:
            with np.errstate(all="ignore"):
                result[name] = part.sum(axis=1, keepdims=True)
        else:
            result[name] = part.copy()
    return result
