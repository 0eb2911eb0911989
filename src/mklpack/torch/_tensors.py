"""Small questions about tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def storage_of(tensor: Any) -> Any:
    """None for a kind of tensor that has none."""
    try:
        return tensor.untyped_storage() if isinstance(tensor, Tensor) else None
    except (RuntimeError, ValueError, TypeError):
        return None


def may_be_written(tensor: Tensor) -> bool:
    """One that was made in inference mode can only change there."""
    return not tensor.is_inference() or torch.is_inference_mode_enabled()
