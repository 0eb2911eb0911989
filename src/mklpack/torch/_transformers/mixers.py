"""The forward pass of each kind of mixer in transformers, on its own parameters and its own cache.

Unlike the originals these keep channels last throughout, so that nothing is transposed in either pass, and
they go on from a cache that is not empty however many steps they are given.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import _internals
from ..ssm import _operators
from ..ssm._modules import project_time_steps
from ..ssm._operators import MIXERS, ScanOptions


class Context(NamedTuple):
    """What a mixer is given beside its input."""

    cache: Any
    mask: Tensor | None  # (N, T), with zeros for padding
    seq_idx: Tensor | None  # never with a cache


def mamba(mixer: Any, hidden: Tensor, context: Context) -> Any:
    x, z, low_rank, B, C = _mamba_inputs(mixer, hidden, context)
    return _mamba_output(mixer, hidden, context, x, z, _time_steps(mixer.dt_proj, low_rank), B, C)


def normalised_mamba(mixer: Any, hidden: Tensor, context: Context) -> Any:
    """That of FalconMamba and Jamba."""
    x, z, low_rank, B, C = _mamba_inputs(mixer, hidden, context)
    low_rank, B, C = mixer.dt_layernorm(low_rank), mixer.b_layernorm(B), mixer.c_layernorm(C)
    project = project_time_steps if hasattr(mixer.config, "_is_quantized") else _time_steps
    return _mamba_output(mixer, hidden, context, x, z, project(mixer.dt_proj, low_rank), B, C)


def _mamba_inputs(mixer: Any, hidden: Tensor, context: Context) -> tuple[Tensor, ...]:
    x, z = mixer.in_proj(_masked(hidden, context)).chunk(2, 2)
    x, states = _convolve(mixer, x, context), mixer.ssm_state_size
    return x, z, *mixer.x_proj(x).split_with_sizes([mixer.time_step_rank, states, states], 2)


def _time_steps(dt_proj: Any, low_rank: Tensor) -> tuple[Tensor, Tensor | None]:
    """transformers only reads this layer's weights. A call is the same, but for an adapter or hooks."""
    if type(dt_proj) is nn.Linear and not _internals.has_hooks(dt_proj):
        return project_time_steps(dt_proj, low_rank)
    return functional.linear(low_rank, dt_proj.weight), dt_proj.bias


def _mamba_output(
    mixer: Any, hidden: Tensor, context: Context, x: Tensor, z: Tensor, steps: Any, B: Tensor, C: Tensor
) -> Any:
    dt, dt_bias = steps
    tensors = x, dt, mixer.A_log, B.unsqueeze(2), C.unsqueeze(2), mixer.D, z, dt_bias
    return _project_out(mixer, _scan(mixer, tensors, MIXERS, context, (-1,)), hidden)


def zamba(mixer: Any, hidden: Tensor, context: Context) -> Any:
    """Several Mambas side by side, whose inputs alternate with their gates."""
    heads, states = mixer.n_mamba_heads, mixer.ssm_state_size
    x, z = mixer.in_proj(_masked(hidden, context)).unflatten(2, (-1, 2)).unbind(3)
    x = _convolve(mixer, x, context)
    projected = torch.einsum("nthc,hpc->nthp", torch.unflatten(x, 2, (heads, -1)), mixer.x_proj_weight)
    low_rank, B, C = projected.split_with_sizes([mixer.time_step_rank, states, states], 3)
    dt = torch.einsum("nthr,hcr->nthc", low_rank, mixer.dt_proj_weight).flatten(2)
    dt_bias = None if mixer.dt_proj_bias is None else mixer.dt_proj_bias.flatten()
    tensors = x, dt, mixer.A_log.flatten(0, 1), B, C, mixer.D.flatten(), z, dt_bias
    return _project_out(mixer, _scan(mixer, tensors, MIXERS, context, (heads, -1)), hidden)


def mamba2(mixer: Any, hidden: Tensor, context: Context) -> Any:
    y, z = _mamba2_scan(mixer, mixer.in_proj(_masked(hidden, context)), context, gated=False)
    return _project_out(mixer, mixer.norm(y, z), hidden)


def scaled_mamba2(mixer: Any, hidden: Tensor, context: Context) -> Any:
    """That of Falcon-H1."""
    projected = mixer.in_proj(_masked(hidden, context) * mixer.ssm_in_multiplier) * mixer.mup_vector
    y, z = _mamba2_scan(mixer, projected, context, gated=not mixer.mamba_rms_norm)
    return _project_out(mixer, mixer.norm(y, z) if mixer.mamba_rms_norm else y, hidden)


def _mamba2_scan(mixer: Any, projected: Tensor, context: Context, gated: bool) -> tuple[Tensor, Tensor]:
    """Returns the scan's output, and the gate, whether or not that was applied."""
    inner, heads = mixer.intermediate_size, mixer.num_heads
    groups, states = mixer.n_groups, mixer.ssm_state_size
    z, signal, dt = projected.split_with_sizes([inner, mixer.conv_dim, heads], 2)
    x, B, C = _convolve(mixer, signal, context).split_with_sizes([inner, groups * states, groups * states], 2)
    by_group = x.shape[0], x.shape[1], groups, states
    gate = z if gated else None
    tensors = x, dt, mixer.A_log, B.view(by_group), C.view(by_group), mixer.D, gate, mixer.dt_bias
    return _scan(mixer, tensors, ScanOptions(True, True, *mixer.time_step_limit), context, (heads, -1)), z


def _masked(x: Tensor, context: Context) -> Tensor:
    return x if context.mask is None else (x * context.mask.unsqueeze(2)).to(x.dtype)


def _project_out(mixer: Any, y: Tensor, hidden: Tensor) -> Any:
    return mixer.out_proj(y if y.dtype == hidden.dtype else y.to(hidden.dtype))


def _convolve(mixer: Any, x: Tensor, context: Context) -> Tensor:
    """The convolution, its activation and the mask."""
    cache, conv, layer, steps = context.cache, mixer.conv1d, mixer.layer_idx, x.shape[1]
    silu = mixer.activation in ("silu", "swish")
    past = None if cache is None else cache.get_conv_state(layer, state_idx=0)
    if past is not None and steps == 1 and not cache.is_recording_past(layer):
        y = _operators.advance_convolution(x, conv.weight, conv.bias, past, silu)
        cache.increase_count(layer, 0)
    else:
        if cache is not None:  # it returns x, after whatever came before
            x = cache.update_conv_state(x.mT, layer, state_idx=0, conv_kernel_size=conv.kernel_size[0]).mT
        (y,) = _operators.causal_convolution((x, conv.weight, conv.bias, None), context.seq_idx, silu)
        if y.shape[1] != steps:
            y = y[:, y.shape[1] - steps :].contiguous()
    return _masked(y if silu else mixer.act(y), context)


def _scan(
    mixer: Any, tensors: tuple[Any, ...], options: ScanOptions, context: Context, channels: tuple[int, ...]
) -> Tensor:
    """`channels` are the axes that a cached state has for them."""
    cache, layer, steps = context.cache, mixer.layer_idx, tensors[0].shape[1]
    if cache is None:
        return _operators.scan_from(tensors, None, options, context.seq_idx)
    state = cache.get_recurrent_state(layer, state_idx=0)
    stepping = state is not None and steps == 1
    if stepping:
        options = MIXERS  # transformers limits the time steps of a prompt alone
    if state is not None and not cache.is_recording_past(layer):
        y = _operators.advance_scan(tensors, state, options)
        cache.update_recurrent_state(state, layer)
        return y

    # A cache that may be rolled back wants the state after each of the last steps, and the one before them.
    singly = 0 if stepping else min(cache.get_recurrent_states_to_keep(layer), steps)
    pieces = [(0, steps - singly, options)] if singly < steps else []
    pieces += [(step, step + 1, MIXERS) for step in range(steps - singly, steps)]
    outputs, states = [], []
    state = None if state is None else state.flatten(1, -2).clone()
    for start, end, own_options in pieces:
        y, state = _operators.scan(
            (*_operators.steps_of(tensors, start, end), state), None, *own_options, True
        )
        outputs.append(y)
        states.append(torch.unflatten(state, 1, channels))
    cache.update_recurrent_state(states if singly else states[0], layer)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
