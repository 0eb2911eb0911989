"""Pickles from earlier versions name this module."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from ._kinds import kind_of
from ._shadows import fill
from ._swap import Swap


def swap_for(module: nn.Module, frozen: bool, precision: str | None) -> Swap:
    kind = kind_of(module)
    assert kind is not None
    swap = kind(module)
    swap.frozen, swap.precision = frozen, precision
    return swap


def _blank(cls: type[nn.Module]) -> nn.Module:
    module = object.__new__(cls)
    vars(module)["__setstate__"] = partial(_fill, module)
    return module


def _fill(module: Any, state: dict[str, Any]) -> None:
    swap = state.get("_mklpack") or swap_for(module, state["_mklpack_cache"].frozen, None)
    fill(module, ({name: value for name, value in state.items() if not name.startswith("_mklpack")}, swap))
