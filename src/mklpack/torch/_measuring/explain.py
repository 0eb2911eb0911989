"""Times each module of a model, and finds who ran it. It uses tripwires, as hooks change a call's way."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._base.dataflow import Features
from ..._base.report import NO_SUCH_OPERATOR, Timed
from ..._base.tuning import rounds
from ...convert._torch import is_quantised
from .._accelerate import QUANTISED, paths_of
from .._dataflow import first_call
from .._kinds import kind_of
from .._swaps.base import FULL, NOT_IN_TORCHSCRIPT, installed_swap
from .copies import Example, is_compiled_wrapper

Outcome = tuple[str | None, str | None]  # a swap's `ran_in` and `reason`

_NOT_ACCELERATED = "it has not been accelerated. Call accelerate on the model"
_COMPILED = "torch.compile compiles it as PyTorch's. This time is mklpack's: compare the uncompiled model"
_NOT_RAW = (
    ". Whole numbers would lose the small ones. If they are all of a size, as embeddings are, give "
    "accelerate raw_features=False; otherwise let tune choose"
)
_FAST_PATH = ". After torch.backends.mha.set_fastpath_enabled(False), it calls linear1 and linear2"


def profile(model: nn.Module, examples: Sequence[Example], *, names_operations: bool = False) -> list[Timed]:
    """Return each module's least time over a few rounds of all the examples. Give it a stand-in."""
    for example in examples:  # it learns its dataflow, and packs
        _call(model, example)
    layers = {module: names[0] for module, names in paths_of(model).items() if not _holds_weights(names[0])}
    for module in layers:
        first_call.arm(module)
        if swap := installed_swap(module):
            swap.ran_in = swap.reason = None
    try:
        watches = [_Stopwatch(model).time(examples) for _ in rounds()]
        outcomes = {module: watches[-1].outcome_of(module) for module in layers}
        operations = _Stopwatch(model).time(examples, seeing=True).operations if names_operations else {}
    finally:
        for module in layers:
            first_call.disarm(module)

    timed = []
    for module, name in layers.items():
        kind = getattr(module, "original_name", type(module).__name__)
        if module in watches[-1].seconds or any(outcomes[module]):
            precision, reason = _of_called(module, outcomes[module], operations.get(module, Counter()))
        elif reason := _hidden(module):  # its time is its parent's
            precision = None
        elif not module._modules.keys() - {"parametrizations"}:
            precision, reason = _of_uncalled(model, name, watches[-1], outcomes)
        else:
            continue
        timed.append(
            Timed(name, kind, precision, min(each.seconds.get(module, 0) for each in watches), reason)
        )
    return timed


def as_compiled(model: nn.Module, layers: Iterable[Timed]) -> Iterator[Timed]:
    """Correct what a stand-in has shown, for the layers that torch.compile takes from mklpack."""
    compiled = {
        layer
        for module in model.modules()
        if is_compiled_wrapper(module) or not first_call.is_called_as_usual(module)
        for layer in module.modules()
    }
    for layer in layers:
        module = model.get_submodule(layer.name)
        swap = installed_swap(module)
        is_ours = swap is None or swap.precision or isinstance(module, nn.RNNBase) or hasattr(module, "A_log")
        is_taken = module in compiled and layer.precision and not is_ours
        yield layer._replace(precision=None, reason=_COMPILED) if is_taken else layer


def _call(model: nn.Module, example: Example) -> Any:
    arguments, keywords = example.fresh()
    return model(*arguments, **keywords)


def _holds_weights(name: str) -> bool:
    """Whether a module is only a part of a parametrized or quantised layer."""
    return not {"parametrizations", "_packed_params", "_all_weight_values"}.isdisjoint(name.split("."))


def _hidden(module: nn.Module) -> str:
    """What has put a module out of our reach, if anything has."""
    if isinstance(module, torch.jit.ScriptModule):
        return NOT_IN_TORCHSCRIPT
    return QUANTISED if is_quantised(module) else ""


def _of_called(module: nn.Module, outcome: Outcome, operations: Counter[str]) -> tuple[str | None, str]:
    """Return the precision in which mklpack has run it, if it has, and a reason."""
    swap, kind = installed_swap(module), kind_of(module)
    precision, reason = outcome
    if reason and "raw features" in reason:
        reason += _NOT_RAW
    if precision is not None:
        dtype = next((each.dtype for each in module.parameters(False)), None)
        return "float64" if precision == FULL and str(dtype) == "torch.float64" else precision, reason or ""
    if type(module).__module__.startswith("mklpack.") and swap is None:
        return FULL, ""
    if swap is not None and swap.is_layer:
        return None, reason or "its forward has been replaced. Wrap the accelerated one instead"
    if swap is None and kind is not None and kind.is_layer:
        return None, kind.refusal(module) or _NOT_ACCELERATED
    if reason := _hidden(module):
        return None, reason
    if type(module).__module__.startswith("torch.") or not operations:
        return None, NO_SUCH_OPERATOR
    most = ", ".join(name for name, _ in operations.most_common(3))
    return None, f"{NO_SUCH_OPERATOR}. Its own code spends most in {most}"


def _of_uncalled(
    model: nn.Module, name: str, watch: _Stopwatch, outcomes: dict[nn.Module, Outcome]
) -> tuple[str | None, str]:
    while name:
        name = name.rpartition(".")[0]
        if (parent := model.get_submodule(name)) in watch.seconds:
            break
    else:
        parent = model
    swap, kind = installed_swap(parent), type(parent).__name__
    if outcomes[parent][0] and swap and swap.is_layer:
        return FULL, f"it is never called: mklpack does its work within the {kind} around it"
    if outcomes[parent][0] and isinstance(parent, nn.Sequential):
        return None, "it is skipped, as it does nothing"
    if isinstance(parent, first_call.ATTENTION):
        reason = f"it is never called: the {kind} around it does its work in one of PyTorch's operators"
        return None, reason + ("" if isinstance(parent, nn.MultiheadAttention) else _FAST_PATH)
    return None, "it is never called on this input, though other code may read its weights"


class _Stopwatch(first_call.Watch):
    """A watch that learns no dataflow. It charges each stretch of time to the innermost module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.seconds: dict[nn.Module, float] = defaultdict(float)
        self.operations: dict[nn.Module, Counter[str]] = defaultdict(Counter)  # seconds, by function
        self._outcomes: dict[nn.Module, Counter[Outcome]] = defaultdict(Counter)  # seconds, likewise
        self._stack = [model]
        self._since = 0.0

    def time(self, examples: Sequence[Example], seeing: bool = False) -> _Stopwatch:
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
