"""What a recurrent layer's options come to: its cell, its sizes, and the names and shapes of its arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._base.arrays import Array, DType, as_real, check_shape, copy_of

_GATES = {"rnn": 1, "lstm": 4, "lstm_projected": 4, "gru": 3, "gru_reset_first": 3}


class Design(NamedTuple):
    cell: str  # a key of _GATES
    inputs: int | None  # None: already projected
    hidden: int
    outputs: int  # of one direction: the projection's size, or else hidden
    layers: int
    directions: int
    reverse: bool
    bias: bool
    peepholes: bool
    clip: float  # 0 for none
    activations: tuple[tuple[int, float, float], ...]  # gates, candidate, cell output
    dtype: DType

    @property
    def gates(self) -> int:
        return _GATES[self.cell]

    @property
    def features(self) -> int:
        """The last axis of x."""
        return self.inputs or self.gates * self.hidden

    @property
    def has_c(self) -> bool:
        return self.cell.startswith("lstm")

    def suffixes(self, layer: int) -> tuple[str, ...]:
        return (f"_l{layer}", f"_l{layer}_reverse")[: self.directions]

    def direction_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The arrays of one direction, without their suffix, in PyTorch's order."""
        columns = self.gates * self.hidden
        inputs = self.directions * self.outputs if layer else self.inputs
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (columns, inputs)} if inputs else {}
        shapes["weight_hh"] = columns, self.outputs
        if self.bias:
            shapes["bias_ih"] = shapes["bias_hh"] = (columns,)
        if self.cell == "lstm_projected":
            shapes["weight_hr"] = self.outputs, self.hidden
        if self.peepholes:
            shapes["weight_peephole"] = 3, self.hidden
        return shapes

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for layer in range(self.layers):
            for suffix in self.suffixes(layer):
                for name, shape in self.direction_shapes(layer).items():
                    yield name + suffix, shape

    def new_state(
        self, name: str, state: Any, count: int, batched: bool = True
    ) -> tuple[Array, Array | None]:
        """A checked copy of a state or its gradient, as h and c of shape (L * D, N, size)."""
        if not self.has_c:
            return self._part(name, state, count, self.outputs, batched), None
        if state is None:
            state = None, None
        elif not isinstance(state, (tuple, list)) or len(state) != 2:
            raise ValueError(f"{name} of an LSTM must be a pair (h, c), got {type(state).__name__}")
        h = self._part(f"{name} h", state[0], count, self.outputs, batched)
        return h, self._part(f"{name} c", state[1], count, self.hidden, batched)

    def _part(self, name: str, value: Any, count: int, size: int, batched: bool) -> Array:
        shape = self.layers * self.directions, count, size
        if value is None:
            return np.zeros(shape, self.dtype)
        array = check_shape(name, as_real(name, value), shape if batched else shape[::2])
        return copy_of(array.reshape(shape), self.dtype)


def public_state(h: Array, c: Array | None, batched: bool = True) -> Any:
    """A state as the caller sees it."""
    if not batched:
        h, c = h[:, 0].copy(), None if c is None else c[:, 0].copy()
    return h if c is None else (h, c)
