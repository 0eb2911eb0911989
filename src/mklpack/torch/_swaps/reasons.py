"""Why a module or a call is left to PyTorch, in the words of warnings and of `explain`."""

from __future__ import annotations

import torch
from torch import nn

from ...convert._torch import is_quantised

AS_FAST = "PyTorch is as fast on a call of this size"
NEEDS_GRADIENT = "it needs a backward pass"
NOT_IN_TORCHSCRIPT = "TorchScript cannot call mklpack. Accelerate and run the Python model instead"
QUANTISED = "PyTorch has quantised it. Load the model unquantised, and give accelerate a precision instead"
UNUSUAL = "the engine does not take these arguments"


def own_method(name: str) -> str:
    return f"it has its own {name}. Move that code into a module around it, or into a hook"


def out_of_reach(module: nn.Module) -> str | None:
    """What has turned a module into one that no swap can stand in for, if anything has."""
    if isinstance(module, torch.jit.ScriptModule):
        return NOT_IN_TORCHSCRIPT
    return QUANTISED if is_quantised(module) else None


def class_name(module: nn.Module) -> str:
    """For a scripted module, that of its original."""
    return getattr(module, "original_name", type(module).__name__)


def name_of(module: nn.Module, path: str) -> str:
    return f"{path} ({class_name(module)})" if path else f"this {class_name(module)}"
