"""Times each module of a model. It uses the tripwires of a first call, as hooks would change a call's way."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._base.dataflow import Features
from .._dataflow import first_call
from .._swaps.base import FULL, installed_swap
from .copies import Example

Outcome = tuple[str | None, str | None]  # a swap's `ran_in` and `reason`


class Stopwatch(first_call.Watch):
    """A watch that learns no dataflow. It charges each stretch of time to the innermost module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.seconds: dict[nn.Module, float] = defaultdict(float)
        self.operations: dict[nn.Module, Counter[str]] = defaultdict(Counter)  # seconds, by function
        self._outcomes: dict[nn.Module, Counter[Outcome]] = defaultdict(Counter)  # seconds, likewise
        self._stack = [model]
        self._since = 0.0

    def time(self, examples: Sequence[Example], seeing: bool = False) -> Stopwatch:
        """`seeing` is for `operations`. It slows the run, and may change its way."""
        for arguments, keywords in [example.fresh() for example in examples]:
            first_call.watches[threading.get_ident()] = self
            try:
                if seeing:
                    self.join()
                self._since = time.perf_counter()
                self._stack[0](*arguments, **keywords)
                self._charge(self._stack[0])
            finally:
                self.stop()
        return self

    def outcome_of(self, module: nn.Module) -> Outcome:
        """That of the calls that took most of its time."""
        if outcomes := self._outcomes.get(module):
            return outcomes.most_common(1)[0][0]
        swap = installed_swap(module)  # its `forward` may have been called directly
        return (swap.ran_in, swap.reason) if swap else (None, None)

    def _charge(self, module: nn.Module) -> float:
        elapsed = time.perf_counter() - self._since
        self.seconds[module] += elapsed
        return elapsed

    def _finish(self, module: nn.Module, unswapped: Outcome = (None, None)) -> None:
        elapsed, swap = self._charge(module), installed_swap(module)
        self._outcomes[module][(swap.ran_in, swap.reason) if swap else unswapped] += elapsed  # type: ignore[assignment]
        self._since = time.perf_counter()

    def enter(self, module: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self._charge(self._stack[-1])
        self._stack.append(module)
        self._since = time.perf_counter()
        try:
            return module._call_impl(*arguments, **keywords)
        finally:
            self._finish(self._stack.pop())

    def run_swap(self, swap: Any, arguments: Sequence[Any]) -> Any:
        with self.paused():
            return swap.call(*arguments)

    def before(self, layers: Sequence[nn.Module], x: Any) -> Features:
        self._charge(self._stack[-1])
        self._since = time.perf_counter()
        return Features.RAW

    def after(self, layers: Iterable[nn.Module], features: Features, x: Any, result: Any) -> None:
        """Of layers that have run as one, the first with weights is charged for all."""
        chief, *others = sorted(layers, key=lambda layer: next(layer.parameters(), None) is None)
        for layer in chief, *others:
            self._finish(layer, (None, None) if isinstance(chief, nn.Conv2d) else (FULL, None))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return function(*arguments, **(keywords or {}))
        start = time.perf_counter()
        result = function(*arguments, **(keywords or {}))
        if (name := getattr(function, "__name__", "").strip("_")) != "get":  # of an attribute
            self.operations[self._stack[-1]][name] += time.perf_counter() - start  # type: ignore[assignment]
        return result

    def saw(self, *_: Any) -> None:
        pass
