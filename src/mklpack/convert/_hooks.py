"""Reads a PyTorch module's weights where hooks or wrappers compute them at each call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def evaluation_weights(module: Any, names: Iterable[str], parent: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the tensors that `module` would use after `eval()`, and what they may leave out."""
    from torch.nn.modules import module as everywhere
    from torch.nn.utils.prune import BasePruningMethod
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.nn.utils.weight_norm import WeightNorm

    known, doubts = {}, []
    for hook in (
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *everywhere._global_forward_pre_hooks.values(),
        *everywhere._global_forward_hooks.values(),
    ):
        if isinstance(hook, (BasePruningMethod, SpectralNorm, WeightNorm)):
            known[hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name] = hook
        else:
            name = getattr(hook, "__qualname__", type(hook).__qualname__)
            doubts.append(f"its forward hook {name} is not carried over")
    if type(module).__call__ is not everywhere.Module.__call__:
        doubts.append("its own __call__ is not carried over")

    tensors = {}
    with _evaluating(module, known):
        for hook in reversed(known.values()):  # a later one makes a part of an earlier one's weight
            hook(module, ())
        for name in names:
            raw = getattr(module, f"{name}_raw", getattr(parent, f"{name}_raw", None))
            tensors[name] = getattr(module, name) if raw is None else raw
            if raw is not None:
                doubts.append(f"it seems to be under weight drop, so {name} is taken from {name}_raw")
            elif vars(module).get(name) is not None and name not in known:
                doubts.append(
                    f"{name} is not a parameter, so other code may set it at each call, as weight drop does"
                )
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}, doubts


@contextmanager
def _evaluating(module: Any, computed: Iterable[str]) -> Iterator[None]:
    """In training, to read a weight may be to thin it, or to move spectral norm's vectors."""
    before = {name: getattr(module, name) for name in computed}
    modes = [(part, part.training) for part in module.modules()]
    try:
        for part, _ in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes:
            part.training = mode
        for name, tensor in before.items():
            setattr(module, name, tensor)
