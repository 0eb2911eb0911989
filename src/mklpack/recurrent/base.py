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
    """The base of the three layers. `LSTM` describes their options, and the letters that shapes use."""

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
        """Run whole sequences, for inference.

        Parameters
        ----------
        x : array_like
            (T, N, I), or (N, T, I) with `batch_first`, or (T, I) for one sequence, or (rows, I) with
            `offsets`.
        state : array_like, optional
            The initial `h`: (L * D, N, H), or (L * D, H) for one sequence. The default is zeros, or the
            learned state of a layer with `initial_states`.
        lengths : array_like, optional
            N integers from 0 to T, in any order: the steps of each sequence. The padding after them is never
            read. A reverse direction starts at each sequence's own last step, and an empty sequence returns
            its initial state.
        offsets : array_like, optional
            In place of `lengths`, for sequences that are laid end to end: their N + 1 boundaries, from 0 to
            the number of rows.
        resets : array_like, optional
            Booleans, or 0 and 1, shaped as `x` without I. Where one is true, that sequence's state is zero in
            every layer before that step. No value or gradient crosses a reset, not even NaN, and one in the
            padding does nothing. A layer with `reverse`, `bidirectional` or `initial_states` refuses it.

        Returns
        -------
        y : ndarray
            The last layer's output, laid out as `x` with D * P features. It is zero in the padding.
        state : ndarray
            Each sequence's state after its own last step, shaped as the initial one.
        """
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
        """Run whole sequences for training: apply both kinds of dropout, and record a tape for `backward`.

        Parameters
        ----------
        x, state, lengths, offsets, resets
            As for a call of the layer.
        rng : int or numpy.random.Generator, optional
            The source of this call's dropout masks. The default is the layer's own generator.

        Returns
        -------
        result : tuple
            `(y, state)`, as from a call of the layer.
        tape : object
            It keeps the weights that it ran on and its own copy of the data, so it stays right after an edit,
            and serves any number of `backward` calls on this layer. Its memory grows with T.

        Raises
        ------
        ValueError
            If the layer is quantised, or came from a Keras layer that would train differently.
        """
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
        """Compute the gradients of a `forward` call.

        Parameters
        ----------
        tape : object
            What this layer's `forward` returned.
        dy : array_like or None
            The loss's gradient with respect to `y`, in its shape. None is zeros. The padding is never read.
        dstate : array_like or tuple, optional
            Its gradient with respect to the final state, in that form. None, for a part too, is zeros.
        input_grad : bool
            False skips the gradient of `x`.
        param_grad : bool
            False skips the gradients of the parameters.
        accumulate_into : dict, optional
            The `params` of an earlier result, to which the new gradients are added in place.

        Returns
        -------
        Gradients
            The gradients of `x`, which is zero in the padding, of the initial state and of the parameters.

        Notes
        -----
        To train through a long sequence in chunks, give each chunk the final state of the one before. Going
        back, pass each result's `state` as the `dstate` of the chunk before, or leave it out to truncate.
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
        """Make a stream, which holds the state between calls, for input that arrives bit by bit.

        Parameters
        ----------
        batch : int
            N, the number of sequences.
        state : array_like or tuple, optional
            `h`, or `(h, c)` for an LSTM, each (L, N, size). The default is the layer's initial state.

        Returns
        -------
        Stream

        Raises
        ------
        ValueError
            If the layer has `reverse`, `bidirectional`, `default_lengths`, or `initial_states` above 1.
        """
        return Stream(self, batch, state)
