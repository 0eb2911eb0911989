"""A layer's options: checked once, and then fixed."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from . import checks

Check = Callable[[str, Any], Any]  # from an option's name and given value to the value that is kept


def option(check: Check, default: Any = dataclasses.MISSING, *, rare: bool = False) -> Any:
    """A field of an `Options`. A `rare` one is listed only where it differs from its default."""
    return dataclasses.field(default=default, metadata={"check": check, "rare": rare})


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def fraction(name: str, value: Any) -> float:
    return checks.real(name, value, 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A layer's arguments without `backend` and `rng`, as JSON values. Each kind of layer has a subclass."""

    dtype: Any = option(lambda _, value: checks.float_dtype(value).name, "float32")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            checked = field.metadata["check"](field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, checked)

    def as_dict(self) -> dict[str, Any]:
        values = copy.deepcopy(vars(self))
        values["dtype"] = values.pop("dtype")  # last, as in the constructors
        return values

    def listed(self) -> dict[str, Any]:
        """`as_dict` without the rare options that hold their defaults."""
        values = self.as_dict()
        for field in dataclasses.fields(self):
            if field.metadata["rare"] and values[field.name] == field.default:
                del values[field.name]
        return values
