"""A recurrent call as a pair of custom operators, which torch.compile and torch.export keep in their graphs.

An operator takes tensors, numbers and text, so the design travels as its JSON, and the tape as its ticket.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import autograd
from .calls import Call, Results
from .design import design_from, runner_for


def serves(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float32, torch.float64) and x.numel() > 0


def run(
    design: str, weights: list[Tensor], x: Tensor, h: Tensor | None, c: Tensor | None, call: Call, seed: Any
) -> Results:
    """As `autograd.run`, on x that is not packed. `seed` is a tensor, or None without recurrent dropout."""
    inputs = [each for each in (x, h, c, *weights) if each is not None]
    record = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    settings = call.lengths, call.resets, seed, design, call.batch_first, call.recurrent_dropout
    y, h, *rest, _ = _forward(x, h, c, weights, *settings, record)
    return y, h, rest[0] if rest else None


def _call(lengths: Any, resets: Any, seed: Any, batch_first: bool, dropout: float) -> Call:
    number = 0 if seed is None else int(seed)
    return Call(batch_first, lengths=lengths, resets=resets, recurrent_dropout=dropout, seed=number)


@torch.library.custom_op("mklpack::recurrent", mutates_args=(), device_types="cpu")
def _forward(
    x: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    seed: Tensor | None,
    design: str,
    batch_first: bool,
    recurrent_dropout: float,
    record: bool,
) -> list[Tensor]:
    """Returns y, h, an LSTM's c, and a ticket."""
    runner, call = runner_for(design, x), _call(lengths, resets, seed, batch_first, recurrent_dropout)
    ticket = x.new_zeros(1, dtype=torch.uint8)
    if record:
        results = autograd.record(runner, call, (x, h, c, *weights), ticket)
    else:
        results = runner.forward(weights, x, h, c, call)
    return [*(result for result in results if result is not None), ticket]


@_forward.register_fake
def _forward_shapes(x: Tensor, *arguments: Any) -> list[Tensor]:
    *_, text, batch_first, _, _ = arguments
    design = design_from(text)
    width = design.directions * design.state_sizes[0]
    if batch_first and x.dim() == 3:
        steps, batch = x.shape[1], x.shape[:1]
        y = x.new_empty_strided((*batch, steps, width), (width, batch[0] * width, 1))
    else:
        y, batch = x.new_empty(*x.shape[:-1], width), x.shape[1:-1]
    state = (x.new_empty(design.sweeps, *batch, size) for size in design.state_sizes)
    return [y, *state, x.new_empty(1, dtype=torch.uint8)]


@torch.library.custom_op("mklpack::recurrent_backward", mutates_args=(), device_types="cpu")
def _backward(
    inputs: list[Tensor | None],
    upstream: list[Tensor | None],
    needed: list[bool],
    ticket: Tensor,
    lengths: Tensor | None,
    resets: Tensor | None,
    seed: Tensor | None,
    design: str,
    batch_first: bool,
    recurrent_dropout: float,
) -> list[Tensor]:
    """Returns the gradients of those of x, h, c and the weights that are `needed`."""
    x: Any = inputs[0]
    runner, call = runner_for(design, x), _call(lengths, resets, seed, batch_first, recurrent_dropout)
    return [
        each for each in autograd.redeem(runner, call, ticket, inputs, upstream, needed) if each is not None
    ]


@_backward.register_fake
def _backward_shapes(inputs: list[Any], upstream: Any, needed: list[bool], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, need in zip(inputs, needed, strict=True) if need]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, h, c, weights, lengths, resets, seed, *ctx.settings, _ = inputs
    ctx.save_for_backward(output[-1], lengths, resets, seed, x, h, c, *weights)


def _differentiate(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    ticket, lengths, resets, seed, *inputs = ctx.saved_tensors
    needed = [*ctx.needs_input_grad[:3], *ctx.needs_input_grad[3]]
    upstream = [*gradients[:-1], None][:3]
    if torch.is_grad_enabled():
        design, *settings = ctx.settings
        runner, call = runner_for(design, inputs[0]), _call(lengths, resets, seed, *settings)
        dx, dh, dc, *dweights = autograd.differentiate_in_pytorch(runner, call, inputs, upstream, needed)
    else:
        found = iter(_backward(inputs, upstream, needed, ticket, lengths, resets, seed, *ctx.settings))
        dx, dh, dc, *dweights = (next(found) if need else None for need in needed)
    return dx, dh, dc, dweights, *[None] * 7


_forward.register_autograd(_differentiate, setup_context=_keep)
