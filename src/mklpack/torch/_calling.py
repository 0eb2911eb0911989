"""What stands between a call of a module and its `forward`. PyTorch does not promise to keep any of it."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules import module as modules

from ._dataflow import first_call

# The method that runs a module's hooks and its `forward`, and the code of that.
CALLER = "_call_impl"
CALLERS_CODE = nn.Module._call_impl.__code__

_CALL = nn.Module._wrapped_call_impl


def is_called_directly(module: Any) -> bool:
    """Whether a call without gradients is only one of its `forward`, given that there are no global hooks."""
    attributes = module.__dict__
    return type(module).__call__ is _CALL and not (
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or not first_call.is_called_as_usual(module)
        or CALLER in attributes
    )


def has_global_hooks() -> bool:
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)
