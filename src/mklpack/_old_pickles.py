"""All that is here only to read the pickles of earlier versions. It stands in for the modules they name.

Pickles also name `_base.layer.Gradients`, `torch._pickles.rebuild`, and the classes of `torch._layers` and
`torch.ssm._modules`. Whoever moves one of those adds its old module here.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from ._base.layer import Gradients

__all__ = ["Gradients", "LayerCache", "swap_for"]

for _name in ("mklpack.layer", "mklpack.torch._cache", "mklpack.torch._module"):
    sys.modules[_name] = sys.modules[__name__]


class LayerCache:
    """All that the first release kept of how a module was accelerated."""

    def __init__(self, frozen: bool) -> None:
        self.frozen = frozen


def swap_for(module: Any, frozen: bool, precision: str | None) -> Any:
    """And all that the second did."""
    from .torch._kinds import kind_of

    kind: Any = kind_of(module)
    swap = kind(module)
    swap.frozen, swap.precision = frozen, precision
    return swap


def _blank(cls: Any) -> Any:
    module = object.__new__(cls)
    vars(module)["__setstate__"] = partial(_fill, module)
    return module


def _fill(module: Any, state: dict[str, Any]) -> None:
    from .torch._overrides import fill

    swap = state.get("_mklpack") or swap_for(module, state["_mklpack_cache"].frozen, None)
    fill(module, ({name: value for name, value in state.items() if not name.startswith("_mklpack")}, swap))
