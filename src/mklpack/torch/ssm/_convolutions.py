"""The short causal convolution, under the signatures that `causal-conv1d` gives it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._bindings.torch.door import usual_convolution_step
from . import _operators
from ._arguments import Rows, floats, integers, not_empty, optional_floats, writable
from ._dispatch import unobserved


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Convolve each channel alone over its last `width` steps.

    Parameters
    ----------
    x : Tensor
        (batch, dim, length).
    weight : Tensor
        (dim, width), with the oldest step first.
    bias : Tensor, optional
        (dim,).
    seq_idx : Tensor, optional
        (batch, length) integers, for sequences that are packed into one row. A step sees only those of its
        own number, and its output is zero if that is negative.
    initial_states : Tensor, optional
        (batch, dim, width - 1): the steps before `x`. None is zeros.
    return_final_states : bool
        Whether to return `final_states` too. It excludes `seq_idx`.
    final_states_out : Tensor, optional
        (batch, dim, width - 1): where to write those.
    activation : str, optional
        `"silu"`, or `"swish"`, which is the same.

    Returns
    -------
    out : Tensor
        Shaped and typed as `x`.
    final_states : Tensor
        Only with `return_final_states`: the next call's `initial_states`.
    """
    batch, dim, length = floats("x", x, ("batch", "dim", "length"))
    reach, silu = _check_filter(weight, bias, dim), _is_silu(activation)
    seq_idx = integers("seq_idx", seq_idx, (batch, length))
    optional_floats("initial_states", initial_states, (batch, dim, reach))
    if return_final_states:
        optional_floats("final_states_out", final_states_out, (batch, dim, reach))
        if seq_idx is not None:
            raise ValueError("return_final_states cannot be used with seq_idx")
        if final_states_out is not None:
            writable("final_states_out", final_states_out)
            if initial_states is not None:
                initial_states = initial_states.clone()  # they may be one tensor, which backward will need

    out = _operators.causal_convolution((x.mT, weight, bias, initial_states), seq_idx, silu)[0].mT
    if not return_final_states:
        return out
    final = _operators.last_steps(x.mT, initial_states, reach)
    return out, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Continue `causal_conv1d_fn` by one step or a few, and update `conv_state` in place.

    Parameters
    ----------
    x : Tensor
        (batch, dim) or (batch, dim, length).
    conv_state : Tensor
        (batch, dim, state_len): the latest inputs, with the oldest first. It needs at least width - 1.
    weight, bias, activation
        As for `causal_conv1d_fn`.
    cache_seqlens : Tensor, optional
        (batch,) integers. With these the state is a ring, and `x` is written to it from
        `cache_seqlens % state_len` on.
    conv_state_indices : Tensor, optional
        (batch,) integers: the row of `conv_state` that each sequence uses. A sequence with a negative one is
        padding: it changes no state, and its output is zero.

    Returns
    -------
    Tensor
        The output, shaped and typed as `x`.
    """
    silu, given = _is_silu(activation), (x, conv_state, weight, bias)
    if cache_seqlens is None and conv_state_indices is None and unobserved(given):
        usual = usual_convolution_step(*given, silu)
        if usual is not None:
            return usual

    batch, dim, *length = floats("x", x, ("batch", "dim"), ("batch", "dim", "length"))
    reach = _check_filter(weight, bias, dim)
    rows = batch if conv_state_indices is None else "rows"
    kept = floats("conv_state", conv_state, (rows, dim, "state_len"))[2]
    if kept < reach:
        raise ValueError(f"conv_state must keep at least width - 1 = {reach} steps, got {kept}")
    writable("conv_state", conv_state)
    starts = integers("cache_seqlens", cache_seqlens, (batch,))
    indices = integers("conv_state_indices", conv_state_indices, (batch,))

    chosen = None if indices is None else Rows("conv_state_indices", indices, conv_state)
    state = conv_state if chosen is None else chosen.states
    steps = x.mT if length else x.unsqueeze(1)
    if starts is None or kept == 0:
        out = _operators.advance_convolution(steps, weight, bias, state, silu)
    else:
        places = (starts[:, None, None] + torch.arange(kept, device="cpu")).expand(-1, dim, -1)
        in_order = state.gather(2, places % kept)
        out = _operators.advance_convolution(steps, weight, bias, in_order, silu)
        state.scatter_(2, (places + steps.shape[1]) % kept, in_order)
    if chosen is not None:
        out = chosen.put_back(out)
    return out.mT if length else out.squeeze(1)


def _check_filter(weight: Tensor, bias: Tensor | None, dim: int) -> int:
    """Return the steps before its own that a step sees."""
    width = floats("weight", weight, (dim, "width"))[1]
    not_empty("weight", "tap", width)
    optional_floats("bias", bias, (dim,))
    return width - 1


def _is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    return activation is not None
