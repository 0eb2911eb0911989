"""Finds the modules of a model that mklpack can run, and swaps them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from .._base import checks, plans
from ..convert._torch import is_quantised
from ._containers.functional_calls import FunctionalSwap
from ._dataflow import first_call
from ._kinds import kind_of
from ._layers import Recurrent
from ._overrides import Attributes, make_ordinary
from ._swaps import recurrent
from ._swaps.base import NOT_IN_TORCHSCRIPT, installed_swap, name_of

_Model = TypeVar("_Model", bound=nn.Module)

_RECURRENT_NAMES = [cls.__name__ for kind in recurrent.KINDS for cls in kind.classes]
QUANTISED = "PyTorch has quantised it. Load the model unquantised, and give accelerate a precision instead"


def accelerate(
    model: _Model,
    *,
    frozen: bool = False,
    precision: str | Mapping[str, str] | None = None,
    linear: bool | None = None,
    raw_features: bool = True,
) -> _Model:
    """Make each layer of `model` that mklpack is faster at run on mklpack, and return the model.

    The modules change in place, and keep their class, Parameters, state-dict keys and hooks. What mklpack
    cannot serve, such as another device or dtype, stays with PyTorch. Another call replaces the settings.

    Args:
        model: Any module.
        frozen: For weights that seldom change: pack them once, and again after a change. Otherwise each call
            reads them afresh.
        precision: "float32", "int16", "bfloat16" or "int8", for the products; or a plan, which is a dict from
            names of modules to those. A name covers all below it, "" is the whole model, the longest match
            wins, and what no name covers stays in float32. A layer that is narrower than that is frozen.
        linear: False leaves each `nn.Linear` alone.
        raw_features: Whether the model may be given features of very different sizes, as a spectrum has. The
            products that meet those are kept wider than `precision`. False narrows them like the others.
    """
    check_model(model)
    frozen = checks.flag("frozen", frozen)
    linear = linear is None or checks.flag("linear", linear)
    raw_features = checks.flag("raw_features", raw_features)
    plan, paths = plans.as_plan(precision), paths_of(model)
    plans.check_names(plan, (name for names in paths.values() for name in names))
    frozen = frozen or any(each != "float32" for each in plan.values())

    served, warned = False, set[str]()
    left: dict[str, list[str]] = {}  # names, by reason
    for module, names in paths.items():
        kind, swap, reason = kind_of(module), installed_swap(module), None
        if kind is None:
            served |= isinstance(module, Recurrent)
            reason = disguise(module)
        elif isinstance(module, nn.Linear) and not linear:
            _remove_swap(module)
        else:
            asked = plans.precision_of(plan, *names)
            narrow = asked if kind.has_products and asked != "float32" else None
            reason = None if swap else kind.refusal(module)
            if reason is None:
                swap = swap or kind(module)
                swap.frozen, swap.precision, swap.path, swap.warned = frozen, narrow, names[0], warned
                swap.minds_raw, swap.raw_input = raw_features, None if raw_features else False
                swap.ran_in = swap.reason = None
                swap.weights_were_set()
                swap.install()
                served |= kind.is_layer or kind is FunctionalSwap
                reason = swap.weights_obstacle()
                if reason:
                    warned |= {reason, f"module {swap.path}"}
            if not (kind.warns or narrow):
                reason = None
        if reason:
            left.setdefault(reason, []).append(name_of(module, names[0]))

    narrowed = any(getattr(installed_swap(module), "precision", None) for module in paths)
    for module in paths:
        (first_call.arm if narrowed and raw_features else _disarm)(module)

    if not served and not left:
        scripted = isinstance(model, torch.jit.ScriptModule)
        reason = NOT_IN_TORCHSCRIPT if scripted else "it has no layer that mklpack can run"
        left[reason] = [f"all of {name_of(model, '')}"]
    for reason, names in left.items():
        warnings.warn(f"mklpack leaves {_listed(names)} to PyTorch: {reason}", stacklevel=2)
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate` in place, on a model or on any part of one, and return it."""
    check_model(model)
    for module in model.modules():
        _remove_swap(module)
        _disarm(module)
    return model


def paths_of(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each module's names. One that is shared has several."""
    paths: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        paths.setdefault(module, []).append(name)
    return paths


def disguise(module: nn.Module) -> str | None:
    """What has hidden a module that was recurrent, if anything has."""
    if isinstance(module, torch.jit.ScriptModule):
        return NOT_IN_TORCHSCRIPT if getattr(module, "original_name", "") in _RECURRENT_NAMES else None
    return QUANTISED if is_quantised(module) and type(module).__name__ in _RECURRENT_NAMES else None


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _remove_swap(module: nn.Module) -> None:
    if swap := installed_swap(module):
        swap.removed = True
        swap.weights_were_set()
        swap.remove()
        swap.module = lambda: module  # as a bound method would hold it
        make_ordinary(module)


def _disarm(module: nn.Module) -> None:
    first_call.disarm(module)
    if type(vars(module)) is Attributes and not installed_swap(module):
        make_ordinary(module)


def _listed(names: list[str], most: int = 8) -> str:
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
