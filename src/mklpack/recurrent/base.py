"""The calls that RNN, LSTM and GRU share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._base import checks
from .._base.activation_spec import parse
from .._base.arrays import Array, as_real, check_shape
from .._base.layer import Gradients
from .._base.quantizable import Quantizable
from .._core.backend import Engine
from .._core.memory import empty
from . import training
from .batch import Batch
from .design import Design, public_state
from .inference import infer
from .packing import PackedLayer
from .stream import Stream
from .training import RecurrentTape


class Recurrent(Quantizable[list[PackedLayer]]):
    """T steps, N sequences, I inputs, H hidden units, L layers, D directions.

    x is (T, N, I), or (N, T, I) with `batch_first`, or (T, I) for one sequence, whose states have no N.
    A state is h, or (h, c) for an LSTM, each (L * D, N, size); None is zeros.

    `lengths` gives each sequence's steps: the padding after them is never read, and is zero in results.
    `offsets` instead takes sequences laid end to end, as (rows, I): N + 1 numbers from 0 to the row count.
    """

    input_size: int | None
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    reverse: bool
    clip: float | None

    def _configure(self, options: Any, backend: str | None) -> None:
        super()._configure(options, backend)
        cell, activations = options.cell()
        own = options.as_dict()
        self._design = Design(
            cell=cell,
            inputs=self.input_size,
            hidden=self.hidden_size,
            outputs=own.get("proj_size") or self.hidden_size,
            layers=self.num_layers,
            directions=1 + self.bidirectional,
            reverse=self.reverse,
            bias=self.bias,
            peepholes=own.get("peepholes", False),
            clip=self.clip or 0.0,
            activations=tuple(parse("activations", activation).code for activation in activations),
            dtype=self.dtype,
        )

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        return self._design.shapes()

    def _initial(self, rng: Any) -> dict[str, Array]:
        design = self._design
        first, later = (
            sum(map(math.prod, design.direction_shapes(layer).values())) + 512 for layer in (0, 1)
        )
        # Twice: plain and packed.
        size = 2 * design.directions * (first + later * (design.layers - 1)) * self.dtype.itemsize
        checks.fits_memory(
            f"input_size={design.inputs}, hidden_size={design.hidden}, num_layers={design.layers}", size
        )
        return self._uniform(rng, design.hidden**-0.5)

    def _pack(self, arrays: dict[str, Array], engine: Engine) -> list[PackedLayer]:
        return [PackedLayer(self._design, layer, arrays, engine) for layer in range(self.num_layers)]

    def _arguments(
        self, x: ArrayLike, state: Any, lengths: Any, offsets: Any
    ) -> tuple[Batch, Array, Array, Any]:
        x = as_real("x", x)
        batch = Batch(x, self._design.features, self.batch_first, lengths, offsets)
        h, c = self._design.new_state("state", state, batch.count, batch.batched)
        return batch, x, h, c

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
    ) -> Any:
        """Inference. Returns y, laid out as x with D * (proj_size or H) features, and the final state."""
        layers = self._current().packed
        batch, x, h, c = self._arguments(x, state, lengths, offsets)
        return infer(self._design, layers, batch, x, h, c), public_state(h, c, batch.batched)

    def forward(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        rng: Any = None,
    ) -> tuple[tuple[Array, Any], RecurrentTape]:
        """Training: returns (y, state) and the tape. Dropout draws from `rng`, or the layer's generator."""
        tape = RecurrentTape(self, self._require_float("forward"))
        tape._batch, x, h, c = self._arguments(x, state, lengths, offsets)
        generator = self._dropout_generator() if rng is None else checks.generator(rng)
        y = training.forward(self._design, tape, x, h, c, self.dropout, generator)
        return (y, public_state(h, c, tape._batch.batched)), tape

    def _dropout_generator(self) -> np.random.Generator | None:
        """One for each call: a long draw from the layer's own holds a lock that a fork could inherit."""
        if not self.dropout or self.num_layers == 1:
            return None
        if self._rng is None:
            self._rng = checks.generator(None)
        draw = self._rng.bit_generator.random_raw  # one number at a time keeps the GIL
        return np.random.default_rng([draw(), draw()])

    def backward(
        self,
        tape: RecurrentTape,
        dy: ArrayLike | None,
        dstate: Any = None,
        *,
        input_grad: bool = True,
        param_grad: bool = True,
        accumulate_into: Mapping[str, Array] | None = None,
    ) -> Gradients:
        """The gradients of x, the initial state and the parameters, given those of y and the final state.

        None, for `dy`, `dstate` or a part of it, is zeros.
        """
        self._check_backward(tape, param_grad, accumulate_into)
        design, batch = self._design, tape._batch
        if dy is not None:
            dy = check_shape("dy", as_real("dy", dy), (*batch.shape, design.directions * design.outputs))
        dh, dc = design.new_state("dstate", dstate, batch.count, batch.batched)
        params = {name: empty(shape, self.dtype) for name, shape in self._shapes()} if param_grad else None
        dx = training.backward(design, tape, dy, dh, dc, checks.flag("input_grad", input_grad), params)
        return self._gradients(dx, public_state(dh, dc, batch.batched), params, accumulate_into)

    def stream(self, batch: int = 1, state: Any = None) -> Stream:
        """A stream of `batch` sequences, starting from `state`."""
        return Stream(self, batch, state)
