"""TorchScript's functions, which PyTorch 2.16 has but no longer offers in `torch.jit`."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["freeze", "script", "trace"]
