"""How far a model's outputs are from its plain ones. This is what a tolerance bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Outputs = dict[str, NDArray[Any]]  # by where each lies in the result, such as "output[0]"


class Difference(NamedTuple):
    error: float  # the largest relative L2 error of an output; inf if there is a `change`
    change: str = ""  # one that no tolerance allows


def outputs_in(result: Any, as_array: Callable[[Any], Any] = lambda value: value) -> Outputs:
    """Return a copy of each array, number and string in a result. `as_array` converts a door's tensors."""

    def walk(place: str, value: Any, around: frozenset[int]) -> Iterator[tuple[str, NDArray[Any]]]:
        value = as_array(value)
        if isinstance(value, (np.ndarray, np.generic, int, float, complex, str, bytes)):
            yield place, np.array(value)
        elif id(value) not in around and not callable(value):
            for step, part in _parts_of(value):
                yield from walk(place + step, part, around | {id(value)})

    return dict(walk("output", result, frozenset()))


def _parts_of(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())]
    return [(f".{name}", getattr(value, name, None)) for name in dict.fromkeys(names)]


def difference(got: Outputs, right: Outputs) -> Difference:
    """Return that of the output which is furthest off."""
    if got.keys() != right.keys():
        return Difference(math.inf, f"there are {len(got)} outputs, for {len(right)} plain ones")
    return max((_difference(place, got[place], right[place]) for place in right), default=Difference(0.0))


def _difference(place: str, got: NDArray[Any], right: NDArray[Any]) -> Difference:
    if got.shape != right.shape:
        return Difference(math.inf, f"{place} has the shape {got.shape}, not {right.shape}")
    if right.dtype.kind not in "fc":
        count = np.count_nonzero(got != right)
        return (
            Difference(math.inf, f"{count} of the {right.size} values of {place} differ")
            if count
            else Difference(0.0)
        )
    finite = np.isfinite(got) & np.isfinite(right)
    if not np.array_equal(got[~finite], right[~finite], equal_nan=True):
        return Difference(math.inf, f"{place} has NaN or infinity in other places")
    wide = right[finite].astype(np.result_type(right, np.float64))
    distance, length = _length(got[finite] - wide), _length(wide)
    if distance and not length:
        return Difference(math.inf, f"{place} is no longer zero")
    return Difference(distance / length if distance else 0.0)


def _length(values: NDArray[Any]) -> float:
    """np.linalg.norm would wake the threads of BLAS, which spin while the next run is timed."""
    return math.sqrt(np.square(np.abs(values)).sum())
