"""The scans, under the signatures that `mamba-ssm` gives them."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..._bindings.torch.door import usual_scan_step
from . import _operators
from ._arguments import Rows, floats, groups_divide, integers, not_empty, optional_floats, writable
from ._dispatch import unobserved
from ._operators import ScanOptions


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """Mamba's selective scan, from a state of zeros.

    For each channel, with `dt = delta + delta_bias`:

        h[t] = exp(dt[t] A) h[t - 1] + dt[t] u[t] B[t]
        out[t] = (h[t] . C[t] + D u[t]) silu(z[t])

    Parameters
    ----------
    u, delta : Tensor
        (batch, dim, length): the input, and the time steps.
    A : Tensor
        (dim, dstate), real.
    B, C : Tensor
        Each (batch, dstate, length), (batch, groups, dstate, length), or a constant (dim, dstate).
    D, delta_bias : Tensor, optional
        (dim,).
    z : Tensor, optional
        (batch, dim, length): the gate.
    delta_softplus : bool
        Whether `dt` goes through a softplus.
    return_last_state : bool
        Whether to return `last_state` too.

    Returns
    -------
    out : Tensor
        Shaped and typed as `u`.
    last_state : Tensor
        Only with `return_last_state`: the last `h`, (batch, dim, dstate).
    """
    shape = floats("u", u, ("batch", "dim", "length"))
    dim = shape[1]
    floats("delta", delta, shape)
    states = floats("A", A, (dim, "dstate"))[1]
    not_empty("A", "channel and one state", dim, states)
    B, C = _by_group("B", B, shape, states), _by_group("C", C, shape, states)
    optional_floats("D", D, (dim,))
    optional_floats("z", z, shape)
    optional_floats("delta_bias", delta_bias, (dim,))

    if B.shape[2] != C.shape[2]:
        groups = math.lcm(B.shape[2], C.shape[2])
        B, C = (
            each.unsqueeze(3).expand(-1, -1, -1, groups // each.shape[2], -1).flatten(2, 3) for each in (B, C)
        )
    tensors = u.mT, delta.mT, A, B, C, D, None if z is None else z.mT, delta_bias, None
    options = ScanOptions(softplus=bool(delta_softplus))
    out, *last = _operators.scan(tensors, None, *options, bool(return_last_state))
    return (out.mT, *last) if return_last_state else out.mT


def _by_group(name: str, tensor: Tensor, shape: torch.Size, states: int) -> Tensor:
    """B or C of `selective_scan_fn`, as (batch, length, groups, dstate)."""
    batch, dim, length = shape
    floats(name, tensor, (batch, states, length), (batch, "groups", states, length), (dim, states))
    if tensor.dim() == 2:
        return tensor.expand(batch, length, dim, states)
    if tensor.dim() == 3:
        return tensor.mT.unsqueeze(2)
    groups_divide(name, tensor.shape[1], dim, "channels")
    return tensor.permute(0, 3, 1, 2)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Make one step of Mamba's scan or of Mamba-2's, and update `state` in place.

    Parameters
    ----------
    state : Tensor
        (batch, dim, dstate), or with heads (batch, nheads, dim, dstate).
    x, dt : Tensor
        (batch, dim) or (batch, nheads, dim): the input, and the time steps.
    A : Tensor
        (dim, dstate) or (nheads, dim, dstate). The step is quickest if `A`, `dt` and `dt_bias` are one value
        for each head, expanded to their shapes.
    B, C : Tensor
        (batch, dstate) or (batch, groups, dstate).
    D, dt_bias : Tensor, optional
        (dim,) or (nheads, dim).
    z : Tensor, optional
        The gate, shaped as `x`.
    dt_softplus : bool
        Whether `dt + dt_bias` goes through a softplus.
    state_batch_indices : Tensor, optional
        (batch,) integers: the row of `state` that each sequence uses. A sequence with a negative one is
        padding: it changes no state, and its output is zero.

    Returns
    -------
    Tensor
        The output, typed as `x`: (batch, dim), or (batch, nheads, dim) if the state has heads.
    """
    given = state, x, dt, A, B, C, D, z, dt_bias
    if state_batch_indices is None and unobserved(given):
        usual = usual_scan_step(*given, dt_softplus)
        if usual is not None:
            return usual

    shape = floats("state", state, ("batch", "dim", "dstate"), ("batch", "nheads", "dim", "dstate"))
    heads, (dim, states) = shape[1] if len(shape) == 4 else 1, shape[-2:]
    not_empty("state", "head, channel and state", heads, dim, states)
    writable("state", state)
    channels = [(heads, dim), (dim,)] if heads == 1 else [(heads, dim)]
    rows = shape[0] if state_batch_indices is None else "batch"
    batch = floats("x", x, *[(rows, *each) for each in channels])[0]
    per_sequence = [(batch, *each) for each in channels]
    floats("dt", dt, *per_sequence)
    floats("A", A, *[(*each, states) for each in channels])
    groups = B.shape[1] if len(floats("B", B, (batch, states), (batch, "groups", states))) == 3 else 1
    groups_divide("B", groups, heads, "heads")
    floats("C", C, (batch, groups, states), *([(batch, states)] if groups == 1 else []))
    optional_floats("D", D, *channels)
    optional_floats("z", z, *per_sequence)
    optional_floats("dt_bias", dt_bias, *channels)
    indices = integers("state_batch_indices", state_batch_indices, (batch,))

    width = heads * dim
    if _is_tied(A, dt, dt_bias):
        dt, A, dt_bias = dt[:, None, :, 0], A[:, 0, 0], None if dt_bias is None else dt_bias[:, 0]
    else:
        dt, A = dt.reshape(batch, 1, width), A.flatten(0, -2)
        dt_bias = None if dt_bias is None else dt_bias.flatten()
    B, C = B.reshape(batch, 1, groups, states), C.reshape(batch, 1, groups, states)
    D, z = None if D is None else D.flatten(), None if z is None else z.reshape(batch, 1, width)
    tensors = x.reshape(batch, 1, width), dt, A, B, C, D, z, dt_bias
    options = ScanOptions(softplus=bool(dt_softplus))
    if indices is None:
        out = _operators.advance_scan(tensors, state, options)
    else:
        chosen = Rows("state_batch_indices", indices, state)
        out = chosen.put_back(_operators.advance_scan(tensors, chosen.states, options))
    return out.view(batch, *shape[1:-1])


def _is_tied(A: Tensor, dt: Tensor, dt_bias: Tensor | None) -> bool:
    """Whether each head has one decay. Gradients are owed to every element, so they need the general form."""
    tensors = [A, dt] if dt_bias is None else [A, dt, dt_bias]
    return (
        A.dim() == dt.dim() == 3
        and A.stride(1) == 0
        and all(each.dim() > 1 and each.stride(-1) == 0 for each in tensors)
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
    )


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """Mamba-2's scan: that of `selective_scan_fn`, with one `dt` and one `A` for each head.

    Parameters
    ----------
    x : Tensor
        (batch, length, nheads, headdim).
    dt : Tensor
        (batch, length, nheads): the time steps.
    A : Tensor
        (nheads,).
    B, C : Tensor
        (batch, length, groups, dstate).
    chunk_size : int
        It is ignored, as it changes no result.
    D : Tensor, optional
        (nheads,) or (nheads, headdim).
    z : Tensor, optional
        The gate, shaped as `x`.
    dt_bias : Tensor, optional
        (nheads,).
    initial_states : Tensor, optional
        (batch, nheads, headdim, dstate). None is zeros.
    seq_idx : Tensor, optional
        (batch, length) integers, for sequences that are packed into one row. The state is zero before each
        step whose number differs from the last.
    cu_seqlens : Tensor, optional
        (sequences + 1,) integers: where those sequences start, and where the last ends, in a batch of one.
        It is read only for `return_varlen_states`.
    dt_softplus : bool
        Whether `dt + dt_bias` goes through a softplus.
    dt_limit : tuple of float
        The least and the greatest time step, after that.
    return_final_states, return_varlen_states : bool
        Whether to return those too.

    Returns
    -------
    out : Tensor
        Shaped and typed as `x`.
    final_states : Tensor
        Only with `return_final_states`: the last state, shaped as `initial_states`.
    varlen_states : Tensor
        Only with `return_varlen_states`: that of each packed sequence, (sequences, nheads, headdim, dstate).
    """
    batch, length, heads, size = shape = floats("x", x, ("batch", "length", "nheads", "headdim"))
    not_empty("x", "head and one channel", heads, size)
    floats("dt", dt, (batch, length, heads))
    floats("A", A, (heads,))
    groups, states = floats("B", B, (batch, length, "groups", "dstate"))[2:]
    groups_divide("B", groups, heads, "heads")
    not_empty("B", "state", states)
    floats("C", C, B.shape)
    optional_floats("D", D, (heads,), (heads, size))
    optional_floats("z", z, shape)
    optional_floats("dt_bias", dt_bias, (heads,))
    optional_floats("initial_states", initial_states, (batch, heads, size, states))
    seq_idx = integers("seq_idx", seq_idx, (batch, length))
    options = ScanOptions(False, bool(dt_softplus), *limits(dt_limit))
    bounds = bounds_of(cu_seqlens, batch, length) if return_varlen_states else []

    x, z = x.flatten(2), None if z is None else z.flatten(2)
    initial = None if initial_states is None else initial_states.flatten(1, 2)
    tensors = x, dt, A, B, C, None if D is None else D.flatten(), z, dt_bias, initial
    out, *last = _operators.scan(tensors, seq_idx, *options, bool(return_final_states))
    if return_varlen_states:
        last.append(states_at_ends(tensors, seq_idx, options, bounds))
    out = out.contiguous().view(shape)
    return (out, *(each.view(len(each), heads, size, states) for each in last)) if last else out


def limits(dt_limit: Any) -> tuple[float, float]:
    try:
        least, most = dt_limit
        least, most = float(least), float(most)
    except (TypeError, ValueError):
        raise TypeError(f"dt_limit must be a pair of numbers, got {dt_limit!r}") from None
    if not least <= most:
        raise ValueError(f"dt_limit must be (least, most), got {dt_limit!r}")
    return least, most


def bounds_of(cu_seqlens: Tensor | None, batch: int, length: int) -> list[tuple[int, int]]:
    """The start and end of each packed sequence."""
    numbers = integers("cu_seqlens", cu_seqlens, ("sequences + 1",))
    if numbers is None or batch != 1:
        raise ValueError("the states of packed sequences need cu_seqlens, and a batch of one")
    bounds = list(itertools.pairwise(numbers.tolist()))
    if not bounds or not all(0 <= start <= end <= length for start, end in bounds):
        raise ValueError(f"cu_seqlens must be two or more numbers that rise from 0 to at most {length}")
    return bounds


def states_at_ends(
    tensors: tuple[Any, ...], seq_idx: Tensor | None, options: ScanOptions, bounds: list[tuple[int, int]]
) -> Tensor:
    """The last state of each packed sequence, given the tensors of a scan over them all."""
    states = []
    for start, end in bounds:
        own = *_operators.steps_of(tensors[:-1], start, end), None if start else tensors[-1]
        numbers = None if seq_idx is None else seq_idx[:, start:end]
        states.append(_operators.scan(own, numbers, *options, True)[1])
    return torch.cat(states)


def linear_scan(a: Tensor, b: Tensor, initial: Tensor | None = None) -> Tensor:
    """Compute `h[:, t] = a[:, t] * h[:, t - 1] + b[:, t]`, as in minGRU, the RG-LRU or a moving average.

    Parameters
    ----------
    a, b : Tensor
        (N, T, ...). An `a` that is the same along some axes can be a view from `expand`.
    initial : Tensor, optional
        (N, ...): the `h` before the first step. None is zeros.

    Returns
    -------
    Tensor
        `h`, which is (N, T, ...).
    """
    shape = floats("a", a)
    if len(shape) < 2:
        raise ValueError(f"a must have shape (N, T, ...), got {tuple(shape)}")
    floats("b", b, shape)
    optional_floats("initial", initial, (shape[0], *shape[2:]))
    flat = shape[0], shape[1], math.prod(shape[2:])
    a = a.to(torch.promote_types(a.dtype, b.dtype))
    initial = None if initial is None else initial.reshape(flat[0], flat[2])
    return _operators.linear_scan((a.reshape(flat), b.reshape(flat), initial))[0].reshape(shape)
