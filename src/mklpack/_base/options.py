"""A layer's options: checked once, and then fixed."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from . import checks

Check = Callable[[str, Any], Any]  # from an option's name and given value to the value that is kept


def option(check: Check, default: Any = dataclasses.MISSING, *, since: int = 1) -> Any:
    """A field of an `Options`. `since` is the first format of files that can hold another value."""
    return dataclasses.field(default=default, metadata={"check": check, "since": since})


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

    def format_version(self) -> int:
        """The oldest format of files that can hold these values."""
        changed = (field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return max((field.metadata["since"] for field in changed), default=1)

    def stored(self) -> dict[str, Any]:
        """`as_dict` without the names that `format_version` lacks, which hold their defaults."""
        version = self.format_version()
        later = {field.name for field in dataclasses.fields(self) if field.metadata["since"] > version}
        return {name: value for name, value in self.as_dict().items() if name not in later}
