"""One call of a recurrent layer on tensors, and its node in the autograd graph.

Tensors and arrays share memory both ways, and whatever must be rearranged is rearranged by NumPy: a
PyTorch operation would wake OpenMP's workers, which then compete with mklpack's own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._base.arrays import Array

_FROZEN = "this module was accelerated with frozen=True, which is for inference only; to train, leave it out"
_TWICE = (
    "mklpack does not support double backward; take second derivatives on a model that is not accelerated"
)
_BATCHED = "mklpack does not support batched gradients; leave out vectorize=True or is_grads_batched=True"


class Call:
    """A layer, and the translation between its arrays and the tensors of one call."""

    def __init__(self, layer: Any, names: Sequence[str], packed: PackedSequence | None) -> None:
        self._layer = layer
        self._names = names
        self._offsets: Array | None = None
        self._rows: Array | None = None
        if packed is not None:
            self._offsets, self._rows = _end_to_end(packed)
        self._tape: Any = None

    def run(
        self, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], *, frozen: bool
    ) -> tuple[Tensor, ...]:
        """Return y and the parts of the final state, joined to the graph if one is being recorded."""
        inputs = (x, *state, *weights)
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
            return self.forward(x, state, keep_tape=False)
        if frozen:
            return _refuse_backward(_FROZEN, self.forward(x, state, keep_tape=False), inputs)
        outputs: tuple[Tensor, ...] = _Recurrent.apply(self, len(state), *inputs)  # type: ignore[no-untyped-call]
        return outputs

    def forward(self, x: Tensor, state: Sequence[Tensor], *, keep_tape: bool) -> tuple[Tensor, ...]:
        """Return y and the parts of the final state."""
        layer = self._layer
        arguments = self._steps_in(x), _state_in(state)
        if keep_tape or layer.dropout:
            # Seeded from PyTorch's generator, so that manual_seed and checkpointing repeat the masks.
            seed = int(torch.randint(2**62, (), device="cpu")) if layer.dropout else None
            (y, final), self._tape = layer.forward(*arguments, offsets=self._offsets, rng=seed)
        else:
            y, final = layer(*arguments, offsets=self._offsets)
        return self._steps_out(y), *_state_out(final)

    def backward(
        self, dy: Tensor | None, dstate: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """Return the gradients of x, the given parts of the state and the weights, where `needed`."""
        parts = len(needed) - len(self._names) - 1
        g = self._layer.backward(
            self._tape,
            None if dy is None else self._steps_in(dy),
            _state_in(dstate),
            input_grad=needed[0],
            param_grad=any(needed[1 + parts :]),
        )
        gradients = [
            self._steps_out(g.input) if needed[0] else None,
            *_state_out(g.state)[:parts],
            *(torch.from_numpy(g.params[name]) if g.params else None for name in self._names),
        ]
        return [gradient if need else None for gradient, need in zip(gradients, needed, strict=True)]

    def _steps_in(self, tensor: Tensor) -> Array:
        array = tensor.numpy(force=True)
        if self._rows is None:
            return array
        rearranged = np.empty(array.shape, array.dtype)
        rearranged[self._rows] = array
        return rearranged

    def _steps_out(self, array: Array) -> Tensor:
        return torch.from_numpy(array if self._rows is None else array.take(self._rows, axis=0))


def _end_to_end(packed: PackedSequence) -> tuple[Array, Array]:
    """Lay the sequences end to end, in the caller's order, which is also the order of the states.

    Returns their offsets, and for each row of `packed.data` its row in that layout.
    """
    sizes = packed.batch_sizes.numpy()
    if sizes.sum() != len(packed.data) or (np.diff(sizes) > 0).any():
        raise ValueError("input.batch_sizes must not increase, and must add up to the rows of input.data")
    step = np.repeat(np.arange(len(sizes)), sizes)
    sequence = np.arange(len(step)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    if packed.sorted_indices is not None:
        sequence = packed.sorted_indices.numpy()[sequence]
    offsets = np.concatenate(([0], np.cumsum(np.bincount(sequence))))
    return offsets, offsets[sequence] + step


def _state_in(parts: Sequence[Tensor | None]) -> Any:
    arrays = tuple(None if part is None else part.numpy(force=True) for part in parts)
    return arrays[0] if len(arrays) == 1 else arrays or None


def _state_out(state: Any) -> list[Tensor]:
    return [torch.from_numpy(part) for part in (state if isinstance(state, tuple) else (state,))]


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, parts: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return call.forward(inputs[0], inputs[1 : 1 + parts], keep_tape=True)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors  # raises PyTorch's usual error if the graph has been freed
        if any(dy is not None and not torch._C._has_storage(dy) for dy in upstream):
            raise RuntimeError(_BATCHED)
        gradients = ctx.call.backward(upstream[0], upstream[1:], ctx.needs_input_grad[2:])
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.call  # or the tape would live as long as the loss does
        if torch.is_grad_enabled():
            # once_differentiable would let a gradient penalty pass as a constant when dy is one.
            gradients = _refuse_backward(_TWICE, gradients, (*inputs, *upstream))
        return None, None, *gradients


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, results: Sequence[Any], *sources: Tensor | None) -> tuple[Any, ...]:
        ctx.message = message
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise RuntimeError(ctx.message)


def _refuse_backward(message: str, results: Sequence[Any], sources: Sequence[Any]) -> tuple[Any, ...]:
    """Return `results` as functions of `sources` whose differentiation raises `message`."""
    return tuple(_Refusal.apply(message, results, *sources))  # type: ignore[no-untyped-call]
