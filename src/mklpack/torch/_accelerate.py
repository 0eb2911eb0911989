"""Finds the modules of a model that mklpack can run, and swaps them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from .._base import checks, plans
from ._containers.functional_calls import FunctionalSwap
from ._dataflow import first_call
from ._kinds import kind_of
from ._layers import Recurrent
from ._overrides import make_ordinary
from ._swaps.base import installed_swap
from ._swaps.reasons import NOT_IN_TORCHSCRIPT, class_name, name_of, out_of_reach
from ._swaps.recurrent import CellSwap, RecurrentSwap

_Model = TypeVar("_Model", bound=nn.Module)

_RECURRENT_NAMES = [cls.__name__ for cls in RecurrentSwap.classes + CellSwap.classes]


def accelerate(
    model: _Model,
    *,
    frozen: bool = False,
    precision: str | Mapping[str, str] | None = None,
    linear: bool | None = None,
    raw_features: bool = True,
) -> _Model:
    """Make each layer of a model that mklpack is faster at run on mklpack.

    The modules change in place, and keep their class, Parameters, state-dict keys and hooks. Sums are taken
    in another order, so float32 results agree with PyTorch's to about 1e-5. Another call replaces the
    settings, and `restore` undoes it.

    Parameters
    ----------
    model : torch.nn.Module
        Any module.
    frozen : bool
        For weights that seldom change: pack them once, and again after a change. Otherwise each call reads
        them afresh.
    precision : str or dict, optional
        `"float32"`, `"int16"`, `"bfloat16"` or `"int8"`, for the products. Any but float32 implies `frozen`.
        Or a plan, such as `tune` gives: a dict from the names of `named_modules()` to those. A name covers
        all below it, `""` is the whole model, the longest match wins, and the rest stays in float32.
    linear : bool, optional
        False leaves each `nn.Linear` alone.
    raw_features : bool
        Whether the model may be given features of very different sizes, as a spectrum has. The products
        that meet those are kept wider than `precision`. False narrows them like the others.

    Returns
    -------
    torch.nn.Module
        The same model.

    Raises
    ------
    ValueError
        If a precision is unknown, or a name in a plan matches no module.

    Warns
    -----
    UserWarning
        Once, with the module's name and the cause, if a recurrent layer or a precision is lost.

    Notes
    -----
    **Calls that stay with PyTorch because it is as fast.** Outside the recurrent layers, these are calls on
    a few values, a `Linear` with under 16 outputs, and on Intel's processors most float32 `Linear`s. So are
    2-D convolutions, and a 1-D one that needs a gradient, unless it is frozen.

    **Neighbouring layers.** Without gradients, an `nn.Sequential` with large results runs a product together
    with the padding and activations around it. Frozen, it also folds each batch norm into the `Linear` or
    convolution before it. A layer that has a hook is never joined to another. Large calls of
    `torch.nn.functional` in your own modules, such as `conv1d`, `pad` and `cross_entropy`, run on mklpack
    too, in full precision. Large results get huge pages, so fresh memory costs few page faults.

    **Frozen weights.** All threads share one pack. Together, a model's are at most about twice the size
    of its weights. Whatever PyTorch counts as a change is seen at the next call. So is
    a write that it does not count, as through `.data` or NumPy, even to one value: the module compares all
    its weights after it has been asked for one, and in every call for as long as you keep a view of one. That
    can triple the time of a short call, so let such views go. Other calls compare a sample, which shows
    any change to a whole tensor. It may take up to about 4,000 short calls to meet an uncounted write to a
    few values that comes by no such way: through a Parameter that you took earlier, a view that is older than
    `accelerate`, or another process; or amid code that asks for a weight in every call.

    **Raw features.** With a precision, the first call shows how the data flows, and takes longer. Later calls
    are not traced, unless they reach a module that has not run yet. What a part of the model is given from
    outside counts as raw, and a layer that has once met raw features stays wider.

    **Where mklpack cannot compute something, PyTorch does:**

    - The backward pass under `create_graph=True`, as in a gradient penalty or MAML, and batched gradients.
    - Calls on another device, in a dtype other than float32 and float64, under autocast, or on subclasses of
      `Tensor`.
    - Calls under `torch.jit.trace`, `torch.export`, ONNX export, `torch.func`, forward-mode derivatives,
      function modes other than a default device, and dispatch modes such as a FLOP counter. That holds for
      their thread alone. An exported program has only PyTorch's operators, on the float weights.
    - Under `torch.compile`, an RNN, LSTM or GRU breaks the graph, as it always does, and runs on mklpack;
      with `allow_rnn` it is compiled as PyTorch's. So is any other layer, unless it has a `precision`: then
      it runs on mklpack inside the graph.
    - `torch.jit.script` gives the model its plain modules back.
    - A layer with a `forward` of your own, and one that is already scripted or quantised, is left alone.
    - A clone made by copying a module's `__dict__` is a plain module. `copy.copy`, `copy.deepcopy` and
      `pickle` give accelerated ones.
    """
    check_model(model)
    frozen = checks.flag("frozen", frozen)
    linear = linear is None or checks.flag("linear", linear)
    raw_features = checks.flag("raw_features", raw_features)
    plan, paths = plans.as_plan(precision), paths_of(model)
    plans.check_names(plan, (name for names in paths.values() for name in names))
    frozen = frozen or any(each != "float32" for each in plan.values())

    spare_copies = _spare_copies(model)
    served, warned = False, set[str]()
    left: dict[str, list[str]] = {}  # names, by reason
    for module, names in paths.items():
        kind, swap, reason = kind_of(module), installed_swap(module), None
        if kind is None:
            served |= isinstance(module, Recurrent)
            reason = out_of_reach(module) if class_name(module) in _RECURRENT_NAMES else None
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
                swap.spare_copies = spare_copies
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
    """Undo `accelerate`, in place.

    Parameters
    ----------
    model : torch.nn.Module
        A model or any part of one, accelerated or not.

    Returns
    -------
    torch.nn.Module
        The same model, which PyTorch now runs alone.
    """
    check_model(model)
    for module in model.modules():
        _remove_swap(module)
        _disarm(module)
    return model


def _spare_copies(model: nn.Module) -> float:
    """A model's packs are at most two copies of its weights. Only convolutions gain from the second."""

    def values_in(module: nn.Module) -> int:
        return sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))

    convolutions = [each for each in model.modules() if isinstance(each, (nn.Conv1d, nn.ConvTranspose1d))]
    return max(1.0, values_in(model) / max(1, sum(map(values_in, convolutions))))


def paths_of(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each module's names. One that is shared has several."""
    paths: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        paths.setdefault(module, []).append(name)
    return paths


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
    if not installed_swap(module):
        make_ordinary(module)


def _listed(names: list[str], most: int = 8) -> str:
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
