"""Plans: plain dicts that give a precision to each part of a model, by name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from .._bindings.numpy.engine import PRECISIONS
from . import checks

Plan = dict[str, str]


def as_plan(precision: Any) -> Plan:
    """A `precision=` argument, checked. It may be None, one precision for the whole model, or a plan."""
    if precision is None:
        return {}
    if not isinstance(precision, Mapping):
        return {"": checks.choice("precision", precision, PRECISIONS)}
    for name in precision:
        if not isinstance(name, str):
            raise TypeError(f"the keys of precision must be the names of layers, got {name!r}")
    return {
        name: checks.choice(f"precision[{name!r}]", value, PRECISIONS) for name, value in precision.items()
    }


def covering(name: str, separators: str = ".") -> list[str]:
    """The names that cover a layer, from its own to the whole model's. "a.b" is below "a"; "ab" is not."""
    names = [name]
    for end in reversed(range(len(name))):
        if name[end] in separators:
            names += name[: end + 1], name[:end]
    return [*names, ""]


def precision_of(plan: Plan, *names: str, separators: str = ".") -> str:
    """That of the longest match for a layer, which has several names if it is shared. float32 if none."""
    matches = [each for name in names for each in covering(name, separators) if each in plan]
    return plan[max(matches, key=len)] if matches else "float32"


def check_names(plan: Plan, names: Iterable[str], separators: str = ".") -> None:
    """Refuse a plan with a name that covers none of these layers."""
    known = {"", *(each for name in names for each in covering(name, separators))}
    for name in plan:
        if name not in known:
            close = difflib.get_close_matches(name, sorted(known), 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"precision names {name!r}, which matches no layer of the model{hint}")
