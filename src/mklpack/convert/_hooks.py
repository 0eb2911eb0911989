"""Reads a PyTorch module's weights where hooks or wrappers compute them at each call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def evaluation_weights(module: Any, names: Iterable[str], parent: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the tensors that `module` would use after `eval()`, and what is assumed about them.

    Raises `TypeError` for a hook that may change the result. No trial could show that it never does.
    """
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
            raise TypeError(
                f"{type(module).__name__} runs the forward hook {name}, which a layer cannot; "
                "remove the hook, or to take only the weights, pass the state_dict()"
            )

    tensors = {}
    with _evaluating(module, known):
        for hook in reversed(known.values()):  # a later one makes a part of an earlier one's weight
            hook(module, ())
        listed = _flat_weights(module)
        for name in names:
            raw = getattr(module, f"{name}_raw", getattr(parent, f"{name}_raw", None))
            tensors[name] = listed.get(name, getattr(module, name)) if raw is None else raw
            if raw is not None:
                doubts.append(f"it seems to be under weight drop, so {name} is taken from {name}_raw")
            elif vars(module).get(name) is not None and name not in known:
                doubts.append(
                    f"{name} is not a parameter, so other code may set it at each call, as weight drop does"
                )
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}, doubts


def _flat_weights(module: Any) -> dict[str, Any]:
    """An `nn.RNNBase` computes with a list of its own, which users edit, until a weight is assigned anew."""
    if not hasattr(module, "_flat_weights") or module._weights_have_changed():
        return {}
    names, weights = module._flat_weights_names, module._flat_weights
    if len(names) != len(weights):
        raise ValueError(f"the module's _flat_weights has {len(weights)} entries for {len(names)} names")
    return dict(zip(names, weights, strict=True))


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
