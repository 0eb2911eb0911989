"""Reads a module's code, without running it, for the functions that it may call."""

from __future__ import annotations

import types
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

_LIBRARIES = "torch.", "numpy.", "mklpack.torch."


def names_in(module: nn.Module, functions: Collection[Any]) -> Iterator[str]:
    """The names in a module's `forward`, and in the Python functions that it can be seen to call.

    Any of `functions` that it has imported under another name is given by its own too.
    """
    waiting: list[tuple[Any, int]] = [(getattr(type(module), "forward", None), 0)]
    seen: set[types.FunctionType] = set()
    while waiting:
        function, depth = waiting.pop()
        if not isinstance(function, types.FunctionType) or function in seen or depth > 4:
            continue
        seen.add(function)
        # A decorator keeps the function that it wraps in its closure.
        near = [content_of(cell) for cell in function.__closure__ or ()]
        if not f"{function.__globals__.get('__name__')}.".startswith(_LIBRARIES):
            names = set(_names_of(function.__code__))
            yield from names
            spaces = [function.__globals__, vars(module), *map(vars, type(module).__mro__)]
            near += [space[name] for space in spaces for name in names if name in space]
            spaces = [vars(each) for each in near if type(each) is types.ModuleType]
            near += [space[name] for space in spaces for name in names if name in space]
            yield from (each.__name__ for each in near if any(each is known for known in functions))
        for each in near:
            is_method = type(each) in (staticmethod, classmethod, types.MethodType)
            waiting.insert(0, (each.__func__ if is_method else each, depth + 1))


def _names_of(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_of(constant)


def content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been set yet
        return None
