"""The calls that RNN, LSTM and GRU share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._base import backends, checks
from .._base.arrays import Array, as_real, contiguous
from .._base.layer import Gradients, Snapshot, Tape
from .._base.quantizable import QuantizableStack
from .._bindings.numpy import engine
from .._bindings.numpy.engine import Backend, EngineTape, PackedStack, empty
from . import initial_state
from .batch import Batch
from .sizes import StackSizes, new_stack, norm_start, public_state
from .stream import Stream


class RecurrentTape(Tape[PackedStack]):
    _batch: Batch
    _record: EngineTape
    _learned: tuple[str, ...]  # the names of the learned states that the call started from


class Recurrent(QuantizableStack[PackedStack]):
    """T steps, N sequences, I inputs, H hidden units, L layers, D directions.

    x is (T, N, I), or (N, T, I) with `batch_first`, or (T, I) for one sequence, whose states have no N.
    A state is h, or (h, c) for an LSTM, each (L * D, N, size). None is zeros, or with
    `initial_states` the parameters `initial_h` and `initial_c`, each (L * D, initial_states, size).

    `lengths` gives each sequence's steps: the padding after them is never read, and is zero in results.
    `offsets` instead takes sequences laid end to end, as (rows, I): N + 1 numbers from 0 to the row count.
    `resets`, booleans shaped as x without its features, zero a sequence's state before those steps.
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
    layer_norm: bool
    recurrent_dropout: float
    initial_states: int
    default_lengths: tuple[int, ...] | None
    flip_output: bool

    def _configure(self, options: Any, backend: str | None) -> None:
        super()._configure(options, backend)
        self._sizes = StackSizes(options)

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from self._sizes.shapes()
        yield from initial_state.shapes(self._sizes, self.initial_states).items()

    def _initial(self, rng: Any) -> dict[str, Array]:
        sizes = self._sizes
        first, later = (
            sum(map(math.prod, shapes.values())) + 512 for shapes in (sizes.first_shapes, sizes.later_shapes)
        )
        # Twice: plain and packed.
        size = 2 * sizes.directions * (first + later * (sizes.layers - 1)) * self.dtype.itemsize
        checks.fits_memory(
            f"input_size={self.input_size}, hidden_size={self.hidden_size}, num_layers={self.num_layers}",
            size,
        )
        states = initial_state.shapes(sizes, self.initial_states).values()
        checks.fits_memory(
            f"initial_states={self.initial_states}", sum(map(math.prod, states)) * self.dtype.itemsize
        )
        arrays = self._uniform(rng, self.hidden_size**-0.5)
        for name, array in arrays.items():
            if (value := norm_start(name)) is not None:
                array.fill(value)
            elif name in initial_state.NAMES:
                array.fill(0)
        return arrays

    def _pack(self, arrays: dict[str, Array], backend: Backend) -> PackedStack:
        stack = new_stack(
            self._options, backend, backends.find(self.backend, self.dtype, self.input_precision)
        )
        return PackedStack(stack, tuple(arrays[name] for name, _ in self._sizes.shapes()))

    def _require_plain_calls(self, user: str) -> None:
        """For those who take the packed weights and run the engine themselves."""
        for name in "initial_states", "default_lengths", "flip_output":
            if getattr(self, name):
                raise ValueError(f"layer has {name}={getattr(self, name)}, which {user} cannot follow")

    def _arguments(
        self,
        weights: Snapshot[PackedStack],
        x: ArrayLike,
        state: Any,
        lengths: Any,
        offsets: Any,
        resets: Any,
    ) -> tuple[Batch, tuple[Array, Array, Array, Array | None, Array | None]]:
        """The batch, and what the engine takes of every call: x, y, h, c and resets."""
        sizes, x = self._sizes, as_real("x", x)
        if lengths is None and offsets is None:
            lengths = self.default_lengths
        batch = Batch(x, sizes, self.batch_first, lengths, offsets)
        h, c = sizes.new_state("state", state, batch.count, batch.batched)
        if self.initial_states:
            initial_state.fill(weights.arrays, state, h, c)
        resets = batch.resets(resets, self._options)
        return batch, (contiguous(x, self.dtype), batch.new(sizes.directions * sizes.outputs), h, c, resets)

    def _infer(
        self, x: ArrayLike, state: Any, lengths: Any, offsets: Any, resets: Any, with_cells: bool
    ) -> Any:
        weights = self._current()
        batch, arrays = self._arguments(weights, x, state, lengths, offsets, resets)
        cells = batch.new(self._sizes.directions * self._sizes.cells) if with_cells else None
        engine.forward(weights.packed, batch.layout, *arrays, cells)
        _, y, h, c, _ = arrays
        if self.flip_output:
            y, cells = batch.flipped(y), None if cells is None else batch.flipped(cells)
        result = y, public_state(h, c, batch.batched)
        return (*result, cells) if with_cells else result

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        resets: ArrayLike | None = None,
    ) -> Any:
        """Inference. Returns y, laid out as x with D * (proj_size or H) features, and the final state."""
        return self._infer(x, state, lengths, offsets, resets, False)

    def forward(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        rng: Any = None,
    ) -> tuple[tuple[Array, Any], RecurrentTape]:
        """Training: returns (y, state) and the tape. Dropout draws from `rng`, or the layer's generator."""
        tape = RecurrentTape(self, self._require_float("forward"))
        self._require_trainable()
        batch, arrays = self._arguments(tape._weights, x, state, lengths, offsets, resets)
        dropouts = self.dropout, self.recurrent_dropout, self._dropout_seed(rng)
        tape._batch = batch
        tape._learned = initial_state.wanted(tape._weights.arrays, state)
        tape._record = engine.forward(tape._weights.packed, batch.layout, *arrays, None, True, *dropouts)
        _, y, h, c, _ = arrays
        return (batch.flipped(y) if self.flip_output else y, public_state(h, c, batch.batched)), tape

    def _dropout_seed(self, rng: Any) -> int:
        """All of a call's masks come from one draw."""
        generator = None if rng is None else checks.generator(rng)
        if not (self.recurrent_dropout or (self.dropout and self.num_layers > 1)):
            return 0
        if generator is not None:
            return int(generator.integers(2**64, dtype=np.uint64))
        if self._rng is None:
            self._rng = checks.generator(None)
        return int(self._rng.bit_generator.random_raw())  # this keeps the GIL, so no fork inherits its lock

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
        sizes, batch = self._sizes, tape._batch
        if dy is not None:
            dy = batch.like_x("dy", dy, sizes.directions * sizes.outputs)
            if self.flip_output:
                dy = batch.flipped(dy)
        dh, dc = sizes.new_state("dstate", dstate, batch.count, batch.batched)
        dx = batch.new(sizes.inputs) if checks.flag("input_grad", input_grad) else None
        params = {name: empty(shape, self.dtype) for name, shape in sizes.shapes()} if param_grad else None
        wanted = None if params is None else tuple(params.values())
        engine.backward(tape._weights.packed, tape._record, batch.layout, dy, dx, dh, dc, wanted)
        if params is not None and self.initial_states:
            params |= initial_state.gradients(tape._weights.arrays, tape._learned, dh, dc)
        return self._gradients(dx, public_state(dh, dc, batch.batched), params, accumulate_into)

    def stream(self, batch: int = 1, state: Any = None) -> Stream:
        """A stream of `batch` sequences, starting from `state`."""
        return Stream(self, batch, state)
