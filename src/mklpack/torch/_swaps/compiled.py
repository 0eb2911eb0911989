"""A frozen module's call as a custom operator, so that torch.compile does not drop its precision.

The operator finds the module by a tensor that holds a number. A plain one would be a constant of the graph,
and each of a model's like blocks would be compiled anew.
"""

import itertools
import json
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.dataflow import Features
from ..._bindings.torch.door import Unfit
from .. import _internals
from .._dataflow import first_call
from .._dataflow.compiled_graph import features_of
from .._gradients import gradients_of
from .._tensors import tensors_in
from .reasons import UNUSUAL

_RAW = int(Features.RAW)
_numbers = itertools.count()
_swaps: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

# By name, each kind's call in PyTorch's operators, for shapes and gradients: `function(options, *inputs)`.
REFERENCES: dict[str, Callable[..., Any]] = {}


def handle_for(swap: Any) -> Tensor:
    number = next(_numbers)
    _swaps[number] = swap
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(number))


def keeps_precision(swap: Any, x: Any) -> bool:
    """Whether a call that is being traced should become the operator."""
    return (
        swap.precision is not None
        and not swap.removed
        and not _internals.is_exporting()
        and isinstance(x, Tensor)
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and getattr(type(swap.module()), swap.entry) is swap.original
    )


def call(swap: Any, reference: str, inputs: Sequence[Any], options: str = "null") -> list[Tensor]:
    """The tensors that `swap.in_graph(*inputs)` gives, made contiguous.

    `inputs` are tensors or None, with the weights among them. `reference` is a name in REFERENCES, and
    `options` its first argument, as JSON.
    """
    given = [each is not None for each in inputs]
    tensors = [each for each in inputs if each is not None]
    results: list[Tensor] = _frozen(swap.handle, tensors, given, reference, options, _RAW)
    _internals.amend_node(results[0], _fill_in_features)
    return results


def _fill_in_features(first_result: torch.fx.Node) -> None:
    """Give the operator its last argument, which only the graph before it can tell."""
    if first_result.op == "placeholder":  # the graph has been broken at the call
        return
    call: Any = first_result.args[0]
    call.update_arg(len(call.args) - 1, int(features_of(call.args[1][0])))


def _spread(tensors: Sequence[Tensor], given: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(tensors)
    return [next(remaining) if is_given else None for is_given in given]


def _by_reference(reference: str, options: str, given: Sequence[bool], *tensors: Tensor) -> Any:
    return REFERENCES[reference](json.loads(options), *_spread(tensors, given))


@torch.library.custom_op("mklpack::frozen", mutates_args=(), device_types="cpu")
def _frozen(
    handle: Tensor, tensors: list[Tensor], given: list[bool], reference: str, options: str, features: int
) -> list[Tensor]:
    swap = _swaps[handle.item()]  # type: ignore[index]
    is_unwatched = swap.raw_input is None or first_call.WIRE in vars(swap.module())
    if is_unwatched:  # it has not been called outside a graph
        first_call.decide(swap, Features(features), tensors[0])
    with torch.no_grad():
        try:
            result = swap.in_graph(*_spread(tensors, given))
        except Unfit as unfit:
            swap.ran_in, swap.reason = None, str(unfit) or UNUSUAL
            result = _by_reference(reference, options, given, *tensors)
    return [part.contiguous() for part in tensors_in(result)]


@_frozen.register_fake
def _shapes(handle: Tensor, tensors: Any, given: Any, reference: str, options: str, _: int) -> list[Tensor]:
    # On the CPU, PyTorch would choose its kernel by the length, and so compile again for a longer input.
    shapes_alone = [each.new_empty(each.shape, device="meta") for each in tensors]
    result = _by_reference(reference, options, given, *shapes_alone)
    return [tensors[0].new_empty(part.shape) for part in tensors_in(result)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, tensors, given, reference, options, _ = inputs
    ctx.reference = partial(_by_reference, reference, options, given)
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, upstream: Sequence[Tensor | None]) -> tuple[Any, ...]:
    found = gradients_of(ctx.reference, ctx.saved_tensors, upstream, ctx.needs_input_grad[1])
    return None, found, None, None, None, None


_frozen.register_autograd(_differentiate, setup_context=_keep)
