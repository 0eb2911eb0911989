"""A recurrent call as a node of the autograd graph.

The engine's tape hangs on the storage of a tiny tensor, its ticket, which is saved for the backward pass
like any other. So it is freed with the graph, and `torch.utils.checkpoint` drops it and makes it again.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._bindings.torch.door import Unfit, need_gradient
from .. import _internals
from .._gradients import gradients_of
from . import calls, equations
from .calls import Call, Results
from .design import OPTIONS, DesignRunner, ModuleDesign, describe, runner_for

_requires_grad = operator.attrgetter("requires_grad")


def run(
    runner: DesignRunner, weights: list[Tensor], x: Tensor, h: Tensor | None, c: Tensor | None, call: Call
) -> Results:
    """Compute from the live weights, and join the graph if one is being recorded."""
    if not need_gradient(weights, x, h, c):
        return runner.forward(weights, x, h, c, call)
    results: Results = _apply(runner, call, *to_keep(weights, x, h, c, call), *weights)
    return results


def to_keep(weights: list[Tensor], x: Tensor, h: Any, c: Any, call: Call) -> tuple[Tensor, Any, Any]:
    """What PyTorch would copy, or would not keep, the caller is free to change before the backward pass."""
    kept = all(map(_requires_grad, weights))
    steps = x.transpose(0, 1) if call.batch_first and x.dim() == 3 else x
    if not (kept and steps.is_contiguous()):
        x = x.clone(memory_format=torch.contiguous_format)
    if h is not None and not (kept and h.is_contiguous()):
        h = h.clone()
    if c is not None and not (kept and c.is_contiguous()):
        c = c.clone()
    return x, h, c


def record(runner: DesignRunner, call: Call, inputs: Sequence[Any], ticket: Any) -> Results:
    """A training pass on x, h, c and the weights."""
    x, h, c, *weights = inputs
    results, tape = runner.record(weights, x, h, c, call)
    ticket.untyped_storage().mklpack_tape = tape
    return results


def redeem(
    runner: DesignRunner,
    call: Call,
    ticket: Any,
    inputs: Sequence[Any],
    upstream: Sequence[Any],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The engine's gradients of x, h, c and the weights, where `needed`, given those of the results."""
    x, h, c, *weights = inputs
    tape = getattr(ticket.untyped_storage(), "mklpack_tape", None)
    if tape is None:  # a hook on saved tensors has put a copy in the ticket's place
        tape = runner.record(weights, x, h, c, call)[1]
    # `runner` may have been looked up again, after a change of the backend.
    return tape.runner.backward(tape, weights, upstream, needed)


def _masks(design: ModuleDesign, x: Tensor, call: Call) -> Tensor:
    """A call's masks of recurrent dropout: what one step of h' = h leaves of ones, under the same seed."""
    size, options = design.state_sizes[0], design.options
    layers = {"num_layers": options.num_layers, "bidirectional": options.bidirectional}
    probe = OPTIONS["rnn"](input_size=1, hidden_size=size, bias=False, nonlinearity="identity", **layers)
    runner, count = runner_for(describe(probe), x), calls.count_of(x, call)
    weights = [x.new_zeros(shape) for shape in runner.design.shapes.values()]
    for weight_hh in weights[1::2]:
        weight_hh.fill_diagonal_(1)
    step = Call(recurrent_dropout=call.recurrent_dropout, seed=call.seed)
    return runner.forward(
        weights, x.new_zeros(1, count, 1), x.new_ones(design.sweeps, count, size), None, step
    )[1]


def differentiate_in_pytorch(
    runner: DesignRunner, call: Call, inputs: Sequence[Any], upstream: Sequence[Any], needed: Sequence[bool]
) -> list[Tensor | None]:
    """The same gradients from PyTorch's operators, which can be differentiated again, and batched."""

    def reference(x: Tensor, h: Any, c: Any, *weights: Tensor) -> Results:
        masks = _masks(runner.design, x, call) if call.recurrent_dropout else None
        return equations.compute(runner.design, weights, x, h, c, call, masks)

    return gradients_of(reference, inputs, upstream, needed)


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: DesignRunner, call: Call, *inputs: Any) -> Results:
        ticket = inputs[0].new_empty(1, dtype=torch.uint8)
        results = record(runner, call, inputs, ticket)
        ctx.runner, ctx.call = runner, call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ticket, *inputs)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        ticket, *inputs = ctx.saved_tensors
        needed = ctx.needs_input_grad[2:]
        if upstream[0] is upstream[1] is upstream[2] is None:
            return (None,) * len(ctx.needs_input_grad)
        if _internals.is_plain_backward(upstream):
            try:
                return None, None, *redeem(ctx.runner, ctx.call, ticket, inputs, upstream, needed)
            except Unfit:  # batched gradients, for one
                pass
        return None, None, *differentiate_in_pytorch(ctx.runner, ctx.call, inputs, upstream, needed)


_apply = _internals.applier(_Recurrent)
