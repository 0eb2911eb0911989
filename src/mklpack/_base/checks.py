"""Checks of scalar arguments. Each returns a plain Python value, or raises an error naming the argument."""

import math
import numbers
import operator
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from . import system


def integer(name: str, value: Any, minimum: int = 1, maximum: int = sys.maxsize) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {number}")
    return number


def real(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """A finite number within the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    plain: Any = value.item() if isinstance(value, np.generic) else value
    if not -sys.float_info.max <= plain <= sys.float_info.max:
        raise ValueError(f"{name} must be finite, got {value}")
    if not minimum <= float(value) <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum}, got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, (np.bool_, numbers.Integral)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """The option that `value` spells, in any case and with or without underscores, as in "LeakyReLU"."""
    if isinstance(value, str):
        for option in options:
            if value.lower().replace("_", "") == option.replace("_", ""):
                return option
    raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def float_dtype(value: Any) -> np.dtype[Any]:
    """float32 or float64, in this machine's byte order. None is float32."""
    try:
        dtype = np.dtype(np.float32 if value is None else value).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"dtype must be float32 or float64, got {value!r}") from None
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, got {dtype}")
    return np.dtype(dtype.type)


def generator(value: Any) -> "np.random.Generator":
    try:
        return np.random.default_rng(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be a seed or a numpy.random.Generator, got {value!r}") from None


def fits_memory(what: str, size: int) -> None:
    """Refuses at once what could never be held, where the system would allocate it and kill us later."""
    memory = system.memory_bytes()
    if size > memory:
        raise MemoryError(f"{what} would take {size // 2**20} MiB; this machine has {memory // 2**20} MiB")
