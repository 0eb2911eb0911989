"""The one function that the pickle of an accelerated model names, so that all else is free to move.

Stored data holds the keys of MAKERS, the arguments of each, and `Swap.settings`. None of those may change.
"""

from collections.abc import Callable
from typing import Any

MAKERS: dict[str, Callable[..., Any]] = {}


def rebuild(name: str, *arguments: Any) -> Any:
    return MAKERS[name](*arguments)


def reduced(maker: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns for an object that `maker(*arguments)` makes again."""
    name = next(name for name, each in MAKERS.items() if each is maker)
    return rebuild, (name, *arguments)
