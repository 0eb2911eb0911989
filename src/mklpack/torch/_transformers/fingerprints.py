"""Recognises another library's functions by what their source says, whatever its comments and layout.

A swap repeats the equations of the code that it replaces. So it must know that code, and not just its name.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from torch import nn


def fingerprint(function: Any, helpers: tuple[str, ...] = ()) -> str | None:
    """A hash of a function's body, and of each that it calls, however deeply, whose name starts with one of
    `helpers`. None if any has no source to read."""
    digest = hashlib.sha256()
    waiting, seen = [function], set()
    while waiting:
        function = _undecorated(waiting.pop())
        words = _words_of(function) if inspect.isfunction(function) else None
        if words is None:
            return None
        digest.update(" ".join(words).encode())
        for name in function.__code__.co_names:
            if name.startswith(helpers) and name in function.__globals__ and name not in seen:
                seen.add(name)
                waiting.append(function.__globals__[name])
    return digest.hexdigest()[:12]


def _undecorated(function: Any) -> Any:
    """The `kernels` package, where it is installed, hides a function in the `forward` of a module."""
    if isinstance(function, nn.Module):
        held = inspect.getclosurevars(type(function).forward).nonlocals.values()
        function = next(filter(inspect.isfunction, held), None)
    return inspect.unwrap(function)


@functools.lru_cache(maxsize=256)
def _words_of(function: Any) -> tuple[str, ...] | None:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef):
        return None
    return tuple(_words_in(definition.body[ast.get_docstring(definition) is not None :]))


def _words_in(node: Any) -> Iterator[str]:
    """Unlike `ast.dump`, this leaves out empty fields, which differ between versions of Python."""
    if isinstance(node, ast.AST):
        yield type(node).__name__
        for _, field in ast.iter_fields(node):
            yield from _words_in(field)
        yield ")"
    elif isinstance(node, list):
        for each in node:
            yield from _words_in(each)
    elif node is not None:
        yield repr(node)
