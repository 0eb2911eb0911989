"""Turns callers' arrays into what the core takes: aligned, C-contiguous, and of one float type."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._bindings.numpy.engine import empty

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


def as_array(name: str, value: Any) -> Array:
    """An array, from whatever NumPy reads or a PyTorch tensor."""
    if type(value) is np.ndarray:
        return value
    try:
        return np.asarray(_readable(value))
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from None


def _readable(value: Any) -> Any:
    """Left to itself, NumPy reads what a mask hides, and no tensor that needs a gradient or is bfloat16."""
    if isinstance(value, (list, tuple, deque)):
        return value if set(map(type, value)) <= {int, float} else [_readable(item) for item in value]
    if _is_masked(value):
        raise TypeError("it has masked entries; give them values with filled()")
    if hasattr(value, "detach") and hasattr(value, "is_floating_point"):
        narrow = value.is_floating_point() and value.element_size() < 4
        return (value.float() if narrow else value).numpy(force=True)
    return value


def _is_masked(value: Any) -> bool:
    return hasattr(value, "_mask") and bool(np.ma.is_masked(value))  # np.ma is slow to import


def as_real(name: str, value: Any) -> Array:
    """An array of real numbers, of any type and layout."""
    array = as_array(name, value)
    # bfloat16 and its like come from outside NumPy, and have no kind of their own.
    if array.dtype.kind not in "fiub" and not np.can_cast(array.dtype, FLOAT64):
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    return array


def natural_dtype(array: Array) -> DType:
    """float64 stays float64, and so does anything wider; the rest is float32."""
    return FLOAT64 if array.dtype.kind == "f" and array.itemsize >= 8 else FLOAT32


def copy_of(array: Array, dtype: DType) -> Array:
    result = empty(array.shape, dtype)
    if array.dtype == dtype:
        result[...] = array
    else:
        with np.errstate(all="ignore"):  # too large for the type is inf
            result[...] = array
    return result


def contiguous(array: Array, dtype: DType) -> Array:
    """The array itself if the core can read it, else a copy."""
    flags = array.flags
    return array if array.dtype == dtype and flags.c_contiguous and flags.aligned else copy_of(array, dtype)


def check_shape(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def as_integers(name: str, value: Any, low: int = -(2**63), high: int = 2**63 - 1) -> Array:
    """One axis of whole numbers from low to high, as a new intp array."""
    array = np.array(as_array(name, value))  # a copy, so that nobody changes it between its check and its use
    if array.dtype.kind == "f":
        if not (whole := np.isfinite(array) & (array == np.floor(array))).all():
            raise ValueError(f"{name} must hold integers, got {array[~whole][0]}")
    elif array.size and array.dtype.kind not in "iu":
        error = ValueError if array.dtype.kind == "b" else TypeError
        raise error(f"{name} must hold integers, got dtype {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{name} must have one axis, got shape {array.shape}")
    if not array.size:
        return np.zeros(0, np.intp)
    for extreme in int(array.min()), int(array.max()):
        if not low <= extreme <= high:
            raise ValueError(f"{name} must be from {low} to {high}, got {extreme}")
    return array.astype(np.intp, copy=False)


def check_out(out: Any, shape: tuple[int, ...], dtype: DType, name: str = "out") -> Array:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, got {type(out).__name__}")
    if _is_masked(out):
        raise TypeError(f"{name} must have no masked entries")
    check_shape(name, out, shape)
    if out.dtype != dtype:
        raise ValueError(f"{name} must have dtype {dtype}, got {out.dtype}")
    if not out.flags.writeable:
        raise ValueError(f"{name} must be writable, got a read-only array")
    return out


def compute_into(
    out: Any,
    shape: tuple[int, ...],
    dtype: DType,
    inputs: tuple[Array, ...],
    compute: Callable[[Array], object],
    *,
    reads_out: bool = False,
) -> Array:
    """Has `compute` fill a contiguous array that overlaps no input, and returns it, as `out` if given."""
    if out is None:
        result = empty(shape, dtype)
        compute(result)
        return result
    result = check_out(out, shape, dtype)
    plain = np.asarray(result)
    if plain.flags.carray and not any(np.may_share_memory(plain, array) for array in inputs):
        compute(plain)
    else:
        target = copy_of(plain, dtype) if reads_out else empty(shape, dtype)
        compute(target)
        plain[...] = target
    return result
