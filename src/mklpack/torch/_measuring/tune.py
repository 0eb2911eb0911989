"""`tune`: a PyTorch model as the subject of the search."""

from __future__ import annotations

import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..._base import tuning
from ..._base.outputs import outputs_in
from ..._base.plans import Plan
from ..._base.tuning import Layer, Run, Runner
from .. import _internals
from .._accelerate import accelerate, check_model, restore
from .._dataflow.first_call import swap_with_products
from .._kinds import kind_of
from .._tensors import storage_of, tensors_in
from .copies import Example, keeping_generators, stand_in
from .explain import profile

_ROUNDING = "ceil", "floor", "round", "trunc", "int", "long"
_CASTS = "to", "type", "type_as"


def tune(model: nn.Module, examples: Iterable[Any], *, tolerance: float = 1e-2) -> Plan:
    """Find the fastest plan of precisions that keeps a model's outputs within a tolerance.

    It runs uncompiled copies of the model, without gradients, so nothing changes.

    Parameters
    ----------
    model : torch.nn.Module
        Any module, accelerated or not. Its output must be the same on every run, so call `eval()` first.
    examples : iterable
        A few real calls: each a tuple of arguments, a dict of keywords, or one tensor.
    tolerance : float
        It bounds the relative L2 error of each floating-point output on each example, against plain
        PyTorch. Shapes and other outputs must stay equal.

    Returns
    -------
    dict
        A precision for each layer, by name. It is for the `precision` of `accelerate`, and can be kept as
        JSON.

    Raises
    ------
    ValueError
        If there are no examples, if the output has NaN or changes from run to run, or if even float32 misses
        the tolerance.

    Notes
    -----
    A plan does worse on inputs that it was not fitted to, so one that mixes precisions keeps 30% of the
    tolerance in reserve. Layers that no example reaches stay in float32. So do those whose results go on to
    be rounded to whole numbers, as the durations of speech are.
    """
    check_model(model)
    tolerance = tuning.checked_tolerance(tolerance)
    if isinstance(examples, (Tensor, PackedSequence, Mapping, str)) or not isinstance(examples, Iterable):
        kind = type(examples).__name__
        raise TypeError(f"examples must be an iterable of calls, got {kind}. For one call, give [example]")
    with keeping_generators(), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mklpack ")  # the user's own call of accelerate will say the same
        calls = [_example(each).fresh() for each in examples]
        if not calls:
            raise ValueError("examples is empty: tune needs at least one example of a real input")
        return tuning.tune(_Subject(model, calls), tolerance)


def _example(given: Any) -> Example:
    if isinstance(given, Mapping):
        return Example((), dict(given))
    # A DataLoader gives a list for a tuple. A named tuple, such as a PackedSequence, is one argument.
    return Example(tuple(given) if type(given) in (tuple, list) else (given,), {})


class _Subject:
    def __init__(self, model: nn.Module, examples: list[Example]) -> None:
        self.model, self.examples, self.count = restore(stand_in(model)), examples, len(examples)

    def _copy(self) -> nn.Module:
        return stand_in(self.model, shares_weights=True)

    def plain(self) -> Runner:
        return self._runner(self._copy())

    def accelerated(self, plan: Plan) -> Runner:
        return self._runner(accelerate(self._copy(), precision=plan))

    def _runner(self, model: nn.Module) -> Runner:
        def run(number: int) -> Run:
            arguments, keywords = self.examples[number].fresh()
            start = time.perf_counter()
            result = model(*arguments, **keywords)
            seconds = time.perf_counter() - start
            return Run(outputs_in(result, _as_array), seconds)

        return run

    def layers(self) -> list[Layer]:
        """Those that the examples never call stay in float32, since nothing is known of their errors."""
        model = accelerate(self._copy(), precision="int8")
        for example in self.examples:
            example.run(model)
        return [
            (name,)
            for name, module in model.named_modules()
            if (swap := swap_with_products(module)) and (swap.ran_in or swap.reason)
        ]

    def decisive(self) -> set[str]:
        model = self._copy()
        sources = _Sources(model)
        with sources:
            for arguments, keywords in [example.fresh() for example in self.examples]:
                model(*arguments, **keywords)
        return sources.rounded

    def profile(self, plan: Plan) -> dict[str, float]:
        model = accelerate(self._copy(), precision=plan)
        return {layer.name: layer.seconds for layer in profile(model, self.examples)}


def _as_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.is_nested:
        return list(value.unbind())
    return (value.float() if value.dtype is torch.bfloat16 else value).to_dense().numpy(force=True)


class _Sources(torch.overrides.TorchFunctionMode):
    """Follows which layers each tensor has come through, to find those whose results are rounded."""

    def __init__(self, model: nn.Module) -> None:
        self.rounded: set[str] = set()
        self._layers: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()
        for name, module in model.named_modules():
            if (kind := kind_of(module)) and kind.has_products:
                self._add(list(module.parameters()), frozenset([name]))

    def _add(self, tensors: Any, layers: frozenset[str]) -> None:
        for tensor in tensors_in(tensors):
            storage = storage_of(tensor)
            if storage is not None and not _is_whole(tensor):
                self._layers[storage] = layers | self._layers.get(storage, layers)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        name = getattr(function, "__name__", "")
        if "_like" in name or name.startswith("new_"):
            return result
        with _internals.unseen():
            operands = list(tensors_in(arguments[:1] if name in _CASTS else [arguments, keywords]))
            storages = [storage for each in operands if (storage := storage_of(each)) is not None]
            layers = frozenset[str]().union(*(self._layers.get(each, ()) for each in storages))
            is_cast = name in _CASTS and isinstance(result, Tensor) and result.dtype is not torch.bool
            if name.strip("_") in _ROUNDING or (is_cast and _is_whole(result)):
                self.rounded |= layers
            self._add(arguments[0] if name == "__setitem__" else result, layers)
        return result


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
