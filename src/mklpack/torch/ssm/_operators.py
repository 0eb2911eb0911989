"""The engine's operators for state-space layers, in the one layout that everything here is translated to.

N is the sequences, T the steps, D the channels, H the heads, G the groups and S the states of a channel.
Any strides will do. Nothing here checks more than safety needs.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._bindings.torch import door
from .._tensors import may_be_written
from . import _equations
from ._dispatch import Operator, unobserved


class ScanOptions(NamedTuple):
    log_rates: bool = False  # the rates are -exp(A)
    softplus: bool = False  # of dt + dt_bias
    least: float = -math.inf  # these two then clamp it
    most: float = math.inf


MIXERS = ScanOptions(log_rates=True, softplus=True)


def _scan_shapes(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *rest: Any) -> list[Tensor]:
    final = [x.new_empty(x.shape[0], x.shape[2], B.shape[3])] if rest[-1] else []
    return [torch.empty_like(x), *final]


# x, z: (N, T, D). dt: (N, T, H). B, C: (N, T, G, S). dt_bias: (H). D: (D) or (H). initial: (N, D, S).
# A is (H) for Mamba-2, or (D, S) for Mamba, where H is D. Returns y, and with `final` the last state.
scan = Operator(
    "scan",
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, "
    "Tensor? initial, Tensor? seq_idx, bool log_rates, bool softplus, float least, float most, bool final",
    9,
    door.StateSpaceScan,
    _equations.scan,
    _scan_shapes,
    strided=(0, 1, 6),
)

# x: (N, T, D). weight: (D, taps) or (D, 1, taps). bias: (D). past: (N, D, at least taps - 1).
causal_convolution = Operator(
    "causal_convolution",
    "Tensor x, Tensor weight, Tensor? bias, Tensor? past, Tensor? seq_idx, bool silu",
    4,
    door.CausalConvolution,
    _equations.causal_convolution,
    lambda x, *_: [torch.empty_like(x)],
    strided=(0,),
)

# a, b: (N, T, D). initial: (N, D).
linear_scan = Operator(
    "linear_scan",
    "Tensor a, Tensor b, Tensor? initial",
    3,
    door.LinearScan,
    _equations.linear_scan,
    lambda a, b, *_: [torch.empty_like(b)],
    strided=(0, 1),
    reads_result=True,
)

# x, z: (..., D). weight: (D).
gated_norm = Operator(
    "gated_norm",
    "Tensor x, Tensor weight, Tensor? z, int group_size, float epsilon, bool norm_before_gate",
    3,
    door.GatedNorm,
    _equations.gated_norm,
    lambda x, *_: [x.new_empty(x.shape)],
)


def _as_it_is_now(state: Tensor) -> Tensor:
    """A backward pass needs the values that are about to be overwritten."""
    return state.clone() if torch.is_grad_enabled() else state


def advance_scan(tensors: tuple[Any, ...], state: Tensor, options: ScanOptions) -> Tensor:
    """y of `scan`, whose tensors up to dt_bias are given. `state`, which is (N, D, S) or
    (N, H, D / H, S), moves on in place."""
    flat = state.flatten(1, -2)
    if (
        tensors[0].shape[1] == 1
        and unobserved(tensors, state)
        and door.scan_needs((*tensors, state)) is None
        and state.is_contiguous()
        and may_be_written(state)
    ):
        return door.StateSpaceScan(*tensors, flat, None, *options, False).advance()
    y, final = scan((*tensors, _as_it_is_now(flat)), None, *options, True)
    state.copy_(final.view(state.shape))
    return y


def scan_from(
    tensors: tuple[Any, ...], state: Tensor | None, options: ScanOptions, seq_idx: Tensor | None = None
) -> Tensor:
    """As `advance_scan`, or without a state from zeros."""
    if state is None:
        return scan((*tensors, None), seq_idx, *options, False)[0]
    return advance_scan(tensors, state, options)


def advance_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor, silu: bool) -> Tensor:
    """y of `causal_convolution`. `past` moves on in place."""
    if (
        x.shape[1] == 1
        and unobserved(x, weight, bias, past)
        and door.scan_needs((x, weight, bias, past)) is None
        and (past.is_contiguous() or past.mT.is_contiguous())
        and may_be_written(past)
    ):
        return door.CausalConvolution(x, weight, bias, past, None, silu).advance()
    (y,) = causal_convolution((x, weight, bias, _as_it_is_now(past)), None, silu)
    past.copy_(last_steps(x, past, past.shape[2]))
    return y


def steps_of(tensors: tuple[Any, ...], start: int, end: int) -> tuple[Any, ...]:
    """The tensors of a scan, up to dt_bias, for some of its steps."""
    x, dt, A, B, C, D, z, dt_bias = tensors
    steps = slice(None), slice(start, end)
    return x[steps], dt[steps], A, B[steps], C[steps], D, None if z is None else z[steps], dt_bias


def last_steps(x: Tensor, past: Tensor | None, count: int) -> Tensor:
    """(N, D, count): the end of x, which is (N, T, D), after `past`, or after zeros. It is a new tensor."""
    steps = x.shape[1]
    if steps >= count:
        return x[:, steps - count :].clone(memory_format=torch.contiguous_format).mT
    before = x.new_zeros(x.shape[0], count, x.shape[2]) if past is None else past.mT.to(x.dtype)
    return torch.cat([before[:, before.shape[1] - (count - steps) :], x], 1).mT
