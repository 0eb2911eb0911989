"""What a recurrent layer's options come to: the engine's stack, and the names and shapes of its arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._base import backends
from .._base.arrays import Array, as_real, check_shape, copy_of
from .._bindings.numpy.engine import Backend, RecurrentStack
from .options import RecurrentOptions


def new_stack(
    options: RecurrentOptions, backend: Backend, first_input: Backend | None = None
) -> RecurrentStack:
    """`first_input` is for the first layer's input product, if that has a precision of its own."""
    return RecurrentStack(
        backend,
        first_input or backend,
        inputs=options.input_size or 0,
        hidden=options.hidden_size,
        layers=options.num_layers,
        bidirectional=options.bidirectional,
        reverse=options.reverse,
        bias=options.bias,
        layer_norm=options.layer_norm,
        clip=options.clip or 0.0,
        **options.cell(),
    )


def norm_start(name: str) -> float | None:
    """The value that a parameter of layer norm starts with. None for the others, which are drawn."""
    return 1.0 if name.startswith("gain_") else 0.0 if name.startswith("bias_cell") else None


class StackSizes:
    """`inputs`, `outputs` and `cells` are the sizes of a row of x, h and c; without a c, 0."""

    def __init__(self, options: RecurrentOptions) -> None:
        self.dtype = np.dtype(options.dtype)
        stack = new_stack(options, backends.find("native", self.dtype))
        self.inputs, self.outputs, self.cells = stack.inputs, stack.outputs, stack.cells
        self.layers, self.directions = options.num_layers, 1 + options.bidirectional
        self.first_shapes, self.later_shapes = stack.shapes(0), stack.shapes(1)

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """In the order of the state dict, which is the engine's and PyTorch's."""
        for layer in range(self.layers):
            for suffix in (f"_l{layer}", f"_l{layer}_reverse")[: self.directions]:
                for name, shape in (self.later_shapes if layer else self.first_shapes).items():
                    yield name + suffix, shape

    def new_state(
        self, name: str, state: Any, count: int, batched: bool = True
    ) -> tuple[Array, Array | None]:
        """A checked copy of a state or its gradient, as h and c of shape (L * D, N, size)."""
        if not self.cells:
            return self._part(name, state, count, self.outputs, batched), None
        if state is None:
            state = None, None
        elif not isinstance(state, (tuple, list)) or len(state) != 2:
            raise ValueError(f"{name} of an LSTM must be a pair (h, c), got {type(state).__name__}")
        h = self._part(f"{name} h", state[0], count, self.outputs, batched)
        return h, self._part(f"{name} c", state[1], count, self.cells, batched)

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
