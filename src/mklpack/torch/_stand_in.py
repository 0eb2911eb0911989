"""Copies on which `explain` and `tune` run a model, so that the user's own is left as it was."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ._dataflow import tensors_in


def stand_in(model: nn.Module) -> nn.Module:
    """Return a model on the same Parameters, with buffers and other state of its own."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        changes_its_weights = getattr(module, "max_norm", None) is not None
        for parameter in module.parameters(False):
            if not (changes_its_weights or nn.parameter.is_lazy(parameter)):
                memo[id(parameter)] = parameter
    attributes = [value for module in model.modules() for value in vars(module).values()]
    return _copied(model, attributes, memo, {id(module) for module in model.modules()})  # type: ignore[no-any-return]


class Example(NamedTuple):
    """The arguments of one call."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def fresh(self) -> Example:
        """A model may write to what it is given, as to a cache."""
        return _copied(self, [*self.arguments, *self.keywords.values()], {}, set())  # type: ignore[no-any-return]


def _copied(whole: Any, parts: list[Any], memo: dict[int, Any], modules: set[int]) -> Any:
    """A deep copy, but for the parts that have none, such as a lock. Those are shared."""
    for tensor in tensors_in(parts):
        if not tensor.is_leaf:  # deepcopy refuses these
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
