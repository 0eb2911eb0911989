"""Gradients for results that were computed outside autograd, such as those of packed weights.

Until a backward pass comes, they cost no more than a node in the graph. It then repeats the call on the live
weights, in full precision.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _internals


def differentiable(results: Any, reference: Callable[..., Any], packs: Any, *inputs: Any) -> Any:
    """`results`, with the gradients of `reference(*inputs)`, which gives the same through autograd.

    `results` is a new tensor, or a tuple of those and None. `inputs` are tensors or None, and may not change
    in place before the backward pass. `packs`, if not None, is told of that pass, as the weights may change.
    """
    return _apply((results, reference, packs), *inputs)


def gradients_of(
    reference: Callable[..., Any], inputs: Sequence[Any], upstream: Sequence[Any], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Those of the `inputs` that are `needed`, given those of the results of `reference(*inputs)`."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Fresh views: one input may be another, or depend on it, and those paths are for the caller's graph.
        sources = [each.view_as(each) if need else each for each, need in zip(inputs, needed, strict=True)]
        results = reference(*sources)
    results = results if isinstance(results, (tuple, list)) else [results]
    pairs = [(y, dy) for y, dy in zip(results, upstream, strict=True) if dy is not None and y.requires_grad]
    if not pairs:
        return [None] * len(needed)
    wanted = [source for source, need in zip(sources, needed, strict=True) if need]
    ys, dys = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ys, wanted, dys, create_graph=again, materialize_grads=True))
    return [next(found) if need else None for need in needed]


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Any) -> Any:
        results, ctx.reference, ctx.packs = call
        ctx.set_materialize_grads(False)
        # A model that was made in inference mode has weights that cannot be saved in the usual way.
        ctx.unsaved = inputs if inputs[-1] is not None and inputs[-1].is_inference() else None
        if ctx.unsaved is None:
            ctx.save_for_backward(*inputs)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.unsaved or ctx.saved_tensors, ctx.needs_input_grad[1:]
        if ctx.packs is not None and any(
            need and type(each) is torch.nn.Parameter for each, need in zip(inputs, needed, strict=True)
        ):
            ctx.packs.expect_change()
        return None, *gradients_of(ctx.reference, inputs, upstream, needed)


_apply = _internals.applier(_Repeated)
