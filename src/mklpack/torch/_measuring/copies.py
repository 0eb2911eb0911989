"""Copies on which `explain` and `tune` run a model, so that the user's own is left as it was."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .._containers.called_names import content_of
from .._overrides import Override
from .._tensors import tensors_in


def stand_in(model: nn.Module, *, shares_weights: bool = False) -> nn.Module:
    """Return a copy that is not compiled. A call may write to its weights, so share only a stand-in's."""
    shared = model.parameters() if shares_weights else ()
    memo: dict[int, Any] = {id(each): each for each in shared if not nn.parameter.is_lazy(each)}
    attributes = [value for module in model.modules() for value in vars(module).values()]
    modules = {id(module) for module in model.modules()}
    closures = _closures_in(attributes, modules | {id(each) for each in model.parameters()})
    twins = {id(function): _with_own_cells(function) for function, _ in closures}

    held = [[function.__closure__[place].cell_contents for place in places] for function, places in closures]
    other, held = _copied((model, held), attributes, memo, modules)
    for (function, places), contents in zip(closures, held, strict=True):
        for place, content in zip(places, contents, strict=True):
            twins[id(function)].__closure__[place].cell_contents = twins.get(id(content), content)
    for module in other.modules():
        _put_in(twins, vars(module), spare=attributes)
        if is_compiled_wrapper(module):
            vars(module)["forward"] = module._orig_mod.__call__
    return other  # type: ignore[no-any-return]


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether it is what `torch.compile` returns."""
    return type(module).__module__.startswith("torch._dynamo.") and "_orig_mod" in module._modules


def _closures_in(attributes: list[Any], parts: set[int]) -> list[tuple[Any, list[int]]]:
    """Find the functions that hold parts of a model, each with the numbers of those cells.

    `deepcopy` shares functions, so a copy's `lambda x: self.head(x)` would call the original's layer.
    """
    found: dict[int, tuple[Any, list[int]]] = {}

    def holds_part(value: Any) -> bool:
        if type(value) is FunctionType and value.__closure__ and id(value) not in found:
            found[id(value)] = value, []
            cells = enumerate(value.__closure__)
            found[id(value)][1].extend(place for place, cell in cells if holds_part(content_of(cell)))
        if type(value) is MethodType:
            return isinstance(value.__self__, Override) or id(value.__self__) in parts
        return id(value) in parts or bool(id(value) in found and found[id(value)][1])

    for attribute in attributes:  # hooks are in dicts
        group = attribute.values() if isinstance(attribute, dict) else attribute
        for value in group if isinstance(attribute, (dict, list, tuple)) else [attribute]:
            holds_part(value)
    return [(function, places) for function, places in found.values() if places]


def _with_own_cells(function: Any) -> Any:
    """A copy, whose cells as yet hold what the original's do."""
    cells = tuple(CellType(content_of(cell)) for cell in function.__closure__)
    other = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    other.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(other, function)


def _put_in(twins: dict[int, Any], attributes: dict[str, Any], spare: list[Any]) -> None:
    """Replace functions by their twins, but not in a container that a copy shares with the original.

    Since Python 3.14, `deepcopy` does not look a function up in its memo.
    """
    for name, value in list(attributes.items()):
        members = value.values() if isinstance(value, dict) else value
        if id(value) in twins:
            attributes[name] = twins[id(value)]
        elif not isinstance(value, (dict, list, tuple)) or twins.keys().isdisjoint(map(id, members)):
            continue
        elif isinstance(value, tuple):
            make = getattr(type(value), "_make", type(value))  # a named tuple has the first
            attributes[name] = make(twins.get(id(each), each) for each in value)
        elif not any(value is each for each in spare):
            for key, each in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = twins.get(id(each), each)


class Example(NamedTuple):
    """The arguments of one call."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def fresh(self) -> Example:
        """A model may write to what it is given, as to a cache."""
        return _copied(self, [*self.arguments, *self.keywords.values()], {}, set())  # type: ignore[no-any-return]

    def run(self, model: nn.Module) -> None:
        arguments, keywords = self.fresh()
        model(*arguments, **keywords)


def _copied(whole: Any, parts: list[Any], memo: dict[int, Any], modules: set[int]) -> Any:
    """A deep copy, but for the parts that have none, such as a lock. Those are shared."""
    for tensor in tensors_in(parts):
        # deepcopy refuses these two.
        if isinstance(tensor, nn.UninitializedBuffer):
            lazy: Any = type(tensor)
            memo[id(tensor)] = lazy(device=tensor.device, dtype=tensor.dtype)
        elif not tensor.is_leaf:
            memo[id(tensor)] = tensor.detach().clone()
    with contextlib.suppress(Exception):
        return copy.deepcopy(whole, dict(memo))
    for part in parts:
        try:
            copy.deepcopy(part, memo | dict.fromkeys(modules, whole))
        except Exception:
            memo[id(part)] = part
    return copy.deepcopy(whole, memo)


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """Put the random generators of PyTorch, NumPy and Python back after a block."""
    theirs = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(theirs[0])
        np.random.set_state(theirs[1])
        random.setstate(theirs[2])
