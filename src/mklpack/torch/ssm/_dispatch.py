"""Takes a call of one of the engine's scan operators by the quickest way that serves it.

That is the door itself; an autograd function around it; a custom operator, for a compiler or an exporter;
or PyTorch's own operations, for whatever has to see inside.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._bindings.torch.door import NotInMemory, scan_needs
from .. import _internals

Tensors = tuple[Any, ...]  # each a tensor of floats or None, but the first, which sets the result's dtype


def unobserved(*tensors: Any) -> bool:
    return not (is_dynamo_compiling() or _internals.observer(*tensors))


class Operator:
    """`door` is a class that takes the arguments in `signature`: `count` tensors of floats, then others.

    `shapes` takes the same and returns empty results. The gradients of the tensors at the places in `strided`
    have their layout, and the others are contiguous. With `reads_result`, the door's backward pass does.
    """

    def __init__(
        self,
        name: str,
        signature: str,
        count: int,
        door: Callable[..., Any],
        equations: Callable[..., list[Tensor]],
        shapes: Callable[..., list[Tensor]],
        strided: Sequence[int] = (),
        reads_result: bool = False,
    ) -> None:
        self.count, self.door, self.equations = count, door, equations
        self.strided, self.reads_result = strided, reads_result

        def define(name: str, signature: str, function: Any, shapes: Any) -> Any:
            torch.library.define(f"mklpack::{name}", f"({signature}) -> Tensor[]", tags=_EXACT_STRIDES)
            torch.library.register_kernel(f"mklpack::{name}", "cpu", function)
            torch.library.register_fake(f"mklpack::{name}", shapes)
            return getattr(torch.ops.mklpack, name).default

        self.forward_operator = define(name, signature, self._forward_kernel, shapes)
        self.backward_operator = define(
            f"{name}_backward",
            f"Tensor[] upstream, {signature}",
            self._backward_kernel,
            self._gradient_shapes,
        )
        torch.library.register_autograd(f"mklpack::{name}", self.differentiate, setup_context=self.keep)

    def __call__(self, tensors: Tensors, *others: Any) -> list[Tensor]:
        if unobserved(tensors):
            needs = scan_needs(tensors)
            if needs is None:
                return self.door(*tensors, *others).forward()  # type: ignore[no-any-return]
            if needs == "gradient":
                return list(_Recorded.apply(self, *tensors, *others))  # type: ignore[no-untyped-call]
        return self._convert_and_call(tensors, others)

    def _convert_and_call(self, tensors: Tensors, others: tuple[Any, ...]) -> list[Tensor]:
        double = any(each is not None and each.dtype == torch.float64 for each in tensors)
        dtype = torch.float64 if double else torch.float32
        wide = tuple(None if each is None else each.to(dtype) for each in tensors)
        if unobserved(wide) and scan_needs(wide) != "conversion":
            results = self(wide, *others)
        elif tensors[0].is_cpu and (is_dynamo_compiling() or _internals.takes_operators()):
            results = self.forward_operator(*wide, *others)
        else:
            results = self.equations(*wide, *others)
        return [results[0].to(tensors[0].dtype), *results[1:]]

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.others = [None if isinstance(each, Tensor) else each for each in inputs]
        tensors = [each if isinstance(each, Tensor) else None for each in inputs]
        ctx.save_for_backward(*tensors, *(output if self.reads_result else ()))

    def differentiate(self, ctx: Any, upstream: Sequence[Tensor]) -> tuple[Any, ...]:
        """A gradient or None for each argument."""
        saved = ctx.saved_tensors
        inputs = [other if each is None else each for each, other in zip(saved, ctx.others, strict=False)]
        places = [place for place in range(self.count) if inputs[place] is not None]
        gradients = None
        # With gradients enabled, these will be differentiated in their turn.
        if not torch.is_grad_enabled() and (unobserved(upstream) or _internals.takes_operators()):
            plain = unobserved(upstream) and scan_needs((*upstream, *inputs[: self.count])) is None
            backward = self._run_backward if plain else self.backward_operator
            with contextlib.suppress(NotInMemory):  # batched gradients, for one
                gradients = backward([*upstream, *saved[len(inputs) :]], *inputs)
        if gradients is None:
            gradients = self._differentiate_equations(inputs, places, upstream)
        found = dict(zip(places, gradients, strict=True))
        return tuple(found.get(place) for place in range(len(inputs)))

    def _differentiate_equations(
        self, inputs: list[Any], places: list[int], upstream: Sequence[Tensor]
    ) -> Any:
        def function(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(places, tensors, strict=True))
            return self.equations(*(given.get(place, each) for place, each in enumerate(inputs)))

        return torch.func.vjp(function, *(inputs[place] for place in places))[1](list(upstream))

    def _forward_kernel(self, *inputs: Any) -> Any:
        return self.door(*map(_as_plain, inputs)).forward()

    def _backward_kernel(self, upstream: list[Tensor], *inputs: Any) -> list[Tensor]:
        return self._run_backward(list(map(_as_plain, upstream)), *map(_as_plain, inputs))

    def _run_backward(self, upstream: list[Tensor], *inputs: Any) -> list[Tensor]:
        return [each for each in self.door(*inputs).backward(*upstream) if each is not None]

    def _gradient_shapes(self, upstream: list[Tensor], *inputs: Any) -> list[Tensor]:
        return [
            torch.empty_like(each) if place in self.strided else each.new_empty(each.shape)
            for place, each in enumerate(inputs[: self.count])
            if each is not None
        ]


def _as_plain(value: Any) -> Any:
    """A subclass that reaches a kernel has had its say, and holds its values as any tensor does."""
    return value.as_subclass(Tensor) if isinstance(value, Tensor) and type(value) is not Tensor else value


# A result's layout follows its input's, so a compiler must not choose another.
_EXACT_STRIDES = (torch.Tag.needs_fixed_stride_order,)


class _Recorded(torch.autograd.Function):
    """Several times quicker to call than a custom operator."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, *inputs: Any) -> tuple[Tensor, ...]:
        results = operator.door(*inputs).forward()
        ctx.operator = operator
        operator.keep(ctx, inputs, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Any, ...]:
        return None, *ctx.operator.differentiate(ctx, upstream)
