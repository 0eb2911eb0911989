"""Checks of the public functions' tensors, and the choice of rows in a pool of states."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._tensors import may_be_written

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

Shape = tuple[int | str, ...]  # a name stands for any size


def _fits(shape: torch.Size, wanted: Shape) -> bool:
    if len(shape) != len(wanted):
        return False
    for size, each in zip(shape, wanted, strict=True):
        if not isinstance(each, str) and size != each:
            return False
    return True


def _check(name: str, tensor: Any, shapes: tuple[Shape, ...], dtypes: Any, kind: str) -> torch.Size:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must hold {kind}, got {tensor.dtype}")
    if not tensor.is_cpu:
        raise ValueError(f"{name} must be on the CPU, got a tensor on {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    shape = tensor.shape
    for wanted in shapes:
        if _fits(shape, wanted):
            return shape
    if not shapes:
        return shape
    choices = " or ".join(f"({', '.join(map(str, wanted))})" for wanted in shapes)
    raise ValueError(f"{name} must have shape {choices}, got {tuple(shape)}")


def floats(name: str, tensor: Any, *shapes: Shape) -> torch.Size:
    """Return the tensor's shape, which must be one of those given, if any are."""
    return _check(name, tensor, shapes, _FLOATS, "real floating-point numbers")


def optional_floats(name: str, tensor: Any, *shapes: Shape) -> None:
    if tensor is not None:
        floats(name, tensor, *shapes)


def integers(name: str, tensor: Any, shape: Shape) -> Tensor | None:
    """Return the tensor as int64, or None for None."""
    if tensor is None:
        return None
    _check(name, tensor, (shape,), _INTEGERS, "integers")
    return tensor.long()  # type: ignore[no-any-return]


def writable(name: str, state: Tensor) -> None:
    """PyTorch would refuse these too, but without a name, and after this or another state has changed."""
    if torch.compiler.is_compiling():
        return
    if not may_be_written(state):
        raise ValueError(f"{name} was made in inference mode, and can only change there. Pass a clone")
    if state.requires_grad and state.is_leaf and torch.is_grad_enabled():
        raise ValueError(f"{name} is a leaf that requires grad, and cannot change in place. Pass a clone")
    if not state.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(state.shape, state.stride(), strict=True)
    ):
        raise ValueError(f"{name} is an expanded view, and cannot change in place. Pass a clone")


def not_empty(name: str, what: str, *sizes: int) -> None:
    if 0 in sizes:
        raise ValueError(f"{name} must have at least one {what}")


def groups_divide(name: str, groups: int, count: int, what: str) -> None:
    if groups == 0 or count % groups:
        raise ValueError(f"the {groups} groups of {name} must divide the {count} {what}")


class Rows:
    """Some rows of a pool of states, one for each sequence. A negative index marks a sequence as padding."""

    def __init__(self, name: str, indices: Tensor, pool: Tensor) -> None:
        self.pool, self.real, self.indices = pool, indices >= 0, indices.clamp(min=0)
        if not torch.compiler.is_compiling() and len(indices) and int(self.indices.max()) >= len(pool):
            raise ValueError(f"{name} must be below the state's {len(pool)} rows, got {int(indices.max())}")
        self.states = pool[self.indices]

    def _where_real(self, real: Tensor, padding: Tensor | int) -> Tensor:
        return torch.where(self.real.view(-1, *[1] * (real.dim() - 1)), real, padding)

    def put_back(self, y: Tensor) -> Tensor:
        """Store `states` in the pool, and return y with zeros for the padding."""
        if len(self.indices):
            # A compiler allows no shape that depends on the indices, so padding repeats a real write.
            source = torch.where(
                self.real, torch.arange(len(self.real), device="cpu"), self.real.byte().argmax()
            )
            self.pool[self.indices[source]] = self._where_real(self.states, self.pool[self.indices])[source]
        return self._where_real(y, 0)
