"""The layers that are one call of `torch.nn.functional`, which the engine can make.

They run on the engine when no gradient is needed. In a frozen model they do so anyway, and a backward pass
repeats them in PyTorch.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._bindings.numpy.engine import reason_to_leave
from ..._bindings.torch.door import AsFast, Unfit, is_smaller, layout_of, need_gradient
from .._gradients import differentiable
from .base import Swap
from .reasons import AS_FAST, NEEDS_GRADIENT

Activation = tuple[int, float, float]  # the engine's: kind, alpha and beta


class Function(NamedTuple):
    """One of PyTorch's functions, and the engine's form of it."""

    theirs: Callable[..., Any]
    ours: Callable[..., Any]  # it has the same parameters, and raises Unfit for a call that it leaves
    least: int  # an input of fewer values is left to PyTorch
    saving: float  # about how many nanoseconds it saves on each value of its input
    options: tuple[str, ...] = ()  # the attributes of its module that it takes as keywords
    keeps_input: bool = True  # for the backward pass, in PyTorch. Only then can a call be repeated.
    records: bool = False  # whether `ours` joins the autograd graph
    more_saving: Callable[..., float] | None = None  # in a whole call, from its arguments


def least_values(kind: str, **facts: Any) -> int:
    """The fewest that the engine's rule takes. `saves_more` is for what PyTorch computes slowly."""
    sizes = range(1, 1 << 30)
    return sizes[
        bisect_left(sizes, True, key=lambda n: not reason_to_leave("pytorch", kind, rows=n, **facts))
    ]


class FunctionSwap(Swap):
    """For a module that only calls a Function. It sends small calls straight to PyTorch."""

    functions: ClassVar[Mapping[type[nn.Module], Function]]  # by the class of the module
    weight_names: ClassVar[tuple[str, ...]] = ()
    least_unless_contiguous = 0  # values in an input
    # The layout of the last input that was not worth taking, and why. Finding that out takes time.
    left: tuple[Any, str] | None = None

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.function = next(self.functions[cls] for cls in type(module).__mro__ if cls in self.functions)
        self.least = self.function.least

    def options(self, module: Any, x: Tensor) -> dict[str, Any]:
        """The function's keywords, apart from the weights."""
        return options_of(module, *self.function.options)

    def forward(self, input: Any) -> Any:
        # Written out, since a small call would feel each further step.
        if not is_dynamo_compiling():
            if not is_smaller(input, self.least, self.least_unless_contiguous):
                return self.call(input)
            self.ran_in, self.reason = None, AS_FAST
        module = self.module()
        return type(module).forward(module, input)

    def compute(self, module: Any, x: Any, **fusion: Any) -> Any:  # type: ignore[override]
        """`fusion` is for a function that can work in place, or apply the activation that follows it."""
        if self.left and not fusion and self.left[0] == layout_of(x):
            return self.decline(self.left[1], x)
        function, weights = self.function, named_weights(module, self.weight_names)
        if not need_gradient(list(weights.values()), x):
            try:
                return function.ours(x, **self.options(module, x), **weights, **fusion)
            except AsFast as reason:
                self.left = layout_of(x), str(reason)
                raise
        if not (self.frozen and function.keeps_input) or getattr(module, "inplace", False):
            return self.decline(NEEDS_GRADIENT, x)
        options = self.options(module, x)

        def reference(x: Tensor, *values: Tensor) -> Any:
            return function.theirs(x, **options, **dict(zip(weights, values, strict=True)))

        with torch.no_grad():
            y = function.ours(x, **options, **weights)
        return differentiable(y, reference, None, x, *weights.values())


def named_weights(module: Any, names: tuple[str, ...]) -> dict[str, Tensor]:
    """Those that are not None. One that is computed is PyTorch's to evaluate, and only once."""
    weights = {}
    for name in names:
        if name not in module._parameters:
            raise Unfit
        if (weight := module._parameters[name]) is not None:
            weights[name] = weight
    return weights


def options_of(module: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def number(value: Any) -> float:
    """Anything else is for PyTorch to convert, or to refuse."""
    if type(value) not in (float, int) or not abs(value) < 1e30:
        raise Unfit
    return float(value)


def whole(value: Any) -> int:
    if type(value) is not int or not abs(value) < 1 << 62:
        raise Unfit
    return value
