"""A stack whose layers differ, which no one layer can hold."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from .._base.arrays import Array
from ..recurrent.base import Recurrent


class Chain(tuple[Recurrent, ...]):
    """A tuple of recurrent layers, which a call runs in turn. Its state has an entry for each of them."""

    __slots__ = ()

    def __call__(
        self, x: ArrayLike, state: Any = None, *, lengths: Any = None, resets: Any = None
    ) -> tuple[Array, tuple[Any, ...]]:
        """Inference. Returns the last layer's y, and the final state."""
        starts = [None] * len(self) if state is None else state
        if not isinstance(starts, (tuple, list)):
            raise TypeError(f"state must be a tuple of the layers' states, got {type(state).__name__}")
        if len(starts) != len(self):
            raise ValueError(f"state must have an entry for each of {len(self)} layers, got {len(starts)}")
        y: Any = x
        finals = []
        for layer, start in zip(self, starts, strict=True):
            y, final = layer(y, start, lengths=lengths, resets=resets)
            finals.append(final)
        return y, tuple(finals)
