"""`explain`: each module's time, who ran it, and why."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from ..._base.report import NO_SUCH_OPERATOR, Report, Timed
from ..._base.tuning import rounds
from .. import _internals
from .._accelerate import check_model, paths_of
from .._dataflow import first_call
from .._kinds import kind_of
from .._swaps.base import FULL, installed_swap
from .._swaps.reasons import class_name, out_of_reach
from .copies import Example, is_compiled_wrapper, keeping_generators, stand_in
from .stopwatch import Outcome, Stopwatch

_NOT_ACCELERATED = "it has not been accelerated. Call accelerate on the model"
_COMPILED = "torch.compile compiles it as PyTorch's. This time is mklpack's: compare the uncompiled model"
_NOT_RAW = (
    ". Whole numbers would lose the small ones. If they are all of a size, as embeddings are, give "
    "accelerate raw_features=False; otherwise let tune choose"
)
_FAST_PATH = ". After torch.backends.mha.set_fastpath_enabled(False), it calls linear1 and linear2"


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Run a model, and report who runs each layer, in what precision and time, and why.

    It runs a few times, on a copy, so nothing changes. Gradients are on or off as they are around this call.

    Parameters
    ----------
    model : torch.nn.Module
        Any module, accelerated or not.
    *args, **kwargs
        The arguments of one real call of the model.

    Returns
    -------
    Report
        A `Row` for each module, the costliest first. Of layers that run as one, the first with weights has
        the time of all.
    """
    check_model(model)
    with keeping_generators(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mklpack ")  # its rows say the same
        layers = profile(stand_in(model), [Example(args, kwargs)], names_operations=True)
    return Report("PyTorch", _as_compiled(model, layers))


def profile(model: nn.Module, examples: Sequence[Example], *, names_operations: bool = False) -> list[Timed]:
    """Return each module's least time over a few rounds of all the examples. Give it a stand-in."""
    for example in examples:  # it learns its dataflow, and packs
        example.run(model)
    layers = {module: names[0] for module, names in paths_of(model).items() if not _holds_weights(names[0])}
    for module in layers:
        first_call.arm(module)
        if swap := installed_swap(module):
            swap.ran_in = swap.reason = None
    try:
        watches = [Stopwatch(model).time(examples) for _ in rounds()]
        outcomes = {module: watches[-1].outcome_of(module) for module in layers}
        operations = Stopwatch(model).time(examples, seeing=True).operations if names_operations else {}
    finally:
        for module in layers:
            first_call.disarm(module)

    timed = []
    for module, name in layers.items():
        if module in watches[-1].seconds or any(outcomes[module]):
            precision, reason = _of_called(module, outcomes[module], operations.get(module, Counter()))
        elif cause := out_of_reach(module):  # its time is its parent's
            precision, reason = None, cause
        elif not module._modules.keys() - {"parametrizations"}:
            precision, reason = _of_uncalled(model, name, watches[-1], outcomes)
        else:
            continue
        seconds = min(each.seconds.get(module, 0) for each in watches)
        timed.append(Timed(name, class_name(module), precision, seconds, reason))
    return timed


def _as_compiled(model: nn.Module, layers: Iterable[Timed]) -> Iterator[Timed]:
    """Correct what a stand-in has shown, for the layers that torch.compile takes from mklpack."""
    compiled = {
        layer
        for module in model.modules()
        if is_compiled_wrapper(module) or not first_call.is_called_as_usual(module)
        for layer in module.modules()
    }
    for layer in layers:
        module = model.get_submodule(layer.name)
        swap = installed_swap(module)
        is_ours = swap is None or swap.precision or isinstance(module, nn.RNNBase) or hasattr(module, "A_log")
        is_taken = module in compiled and layer.precision and not is_ours
        yield layer._replace(precision=None, reason=_COMPILED) if is_taken else layer


def _holds_weights(name: str) -> bool:
    """Whether a module is only a part of a parametrized or quantised layer."""
    return not {"parametrizations", "_packed_params", "_all_weight_values"}.isdisjoint(name.split("."))


def _of_called(module: nn.Module, outcome: Outcome, operations: Counter[str]) -> tuple[str | None, str]:
    """Return the precision in which mklpack has run it, if it has, and a reason."""
    swap, kind = installed_swap(module), kind_of(module)
    precision, reason = outcome
    if reason and "raw features" in reason:
        reason += _NOT_RAW
    if precision is not None:
        dtype = next((each.dtype for each in module.parameters(False)), None)
        return "float64" if precision == FULL and str(dtype) == "torch.float64" else precision, reason or ""
    if type(module).__module__.startswith("mklpack.") and swap is None:
        return FULL, ""
    if swap is not None and swap.is_layer:
        return None, reason or "its forward has been replaced. Wrap the accelerated one instead"
    if swap is None and kind is not None and kind.is_layer:
        return None, kind.refusal(module) or _NOT_ACCELERATED
    if reason := out_of_reach(module):
        return None, reason
    if type(module).__module__.startswith("torch.") or not operations:
        return None, NO_SUCH_OPERATOR
    most = ", ".join(name for name, _ in operations.most_common(3))
    return None, f"{NO_SUCH_OPERATOR}. Its own code spends most in {most}"


def _of_uncalled(
    model: nn.Module, name: str, watch: Stopwatch, outcomes: dict[nn.Module, Outcome]
) -> tuple[str | None, str]:
    while name:
        name = name.rpartition(".")[0]
        if (parent := model.get_submodule(name)) in watch.seconds:
            break
    else:
        parent = model
    swap, kind = installed_swap(parent), type(parent).__name__
    if outcomes[parent][0] and swap and swap.is_layer:
        return FULL, f"it is never called: mklpack does its work within the {kind} around it"
    if outcomes[parent][0] and isinstance(parent, nn.Sequential):
        return None, "it is skipped, as it does nothing"
    if isinstance(parent, _internals.ATTENTION):
        reason = f"it is never called: the {kind} around it does its work in one of PyTorch's operators"
        return None, reason + ("" if isinstance(parent, nn.MultiheadAttention) else _FAST_PATH)
    return None, "it is never called on this input, though other code may read its weights"
