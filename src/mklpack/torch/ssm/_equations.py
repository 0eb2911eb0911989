"""The operators in PyTorch's own terms, for second derivatives, `torch.func` and tracing. They are slow.

Each takes the arguments of its namesake in `_operators`, which gives their shapes.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def _joined(steps: list[Tensor], like: Tensor) -> Tensor:
    return torch.stack(steps, 1) if steps else like.clone()


def scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    log_rates: bool,
    softplus: bool,
    least: float,
    most: float,
    final: bool,
) -> list[Tensor]:
    sequences, steps, channels = x.shape

    def per_channel(tensor: Tensor, axis: int) -> Tensor:
        return tensor.repeat_interleave(channels // tensor.shape[axis], axis)

    dt = dt if dt_bias is None else dt + dt_bias
    dt = per_channel((functional.softplus(dt, threshold=40) if softplus else dt).clamp(least, most), 2)
    rates = per_channel(-A.exp() if log_rates else A, 0).reshape(channels, -1)
    h = x.new_zeros(sequences, channels, B.shape[3]) if initial is None else initial
    outputs = []
    for t in range(steps):
        if seq_idx is not None and t > 0:
            h = torch.where((seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None], h, 0)
        size = dt[:, t, :, None]
        h = (size * rates).exp() * h + size * x[:, t, :, None] * per_channel(B[:, t], 1)
        outputs.append((h * per_channel(C[:, t], 1)).sum(2))
    y = _joined(outputs, x)
    y = y if D is None else y + per_channel(D, 0) * x
    y = y if z is None else y * functional.silu(z)
    return [y, h] if final else [y]


def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> list[Tensor]:
    steps, taps = x.shape[1], weight.shape[-1]
    if past is None:
        padded = functional.pad(x, (0, 0, taps - 1, 0))
    else:
        padded = torch.cat([past[..., past.shape[2] - taps + 1 :].transpose(1, 2), x], 1)
    y = torch.zeros_like(x) if bias is None else bias.expand_as(x)
    for tap, factor in enumerate(weight.flatten(1).unbind(1)):
        seen = padded[:, tap : tap + steps]
        if seq_idx is not None:
            sources = (torch.arange(steps, device=x.device) + (tap - taps + 1)).clamp(min=0)
            seen = torch.where((seq_idx[:, sources] == seq_idx)[..., None], seen, 0)
        y = y + factor * seen
    if seq_idx is not None:
        y = torch.where(seq_idx[..., None] >= 0, y, 0)
    return [functional.silu(y) if silu else y]


def linear_scan(a: Tensor, b: Tensor, initial: Tensor | None) -> list[Tensor]:
    h = b.new_zeros(b.shape[0], b.shape[2]) if initial is None else initial
    outputs = []
    for factor, term in zip(a.unbind(1), b.unbind(1), strict=True):
        h = factor * h + term
        outputs.append(h)
    return [_joined(outputs, b)]


def gated_norm(
    x: Tensor, weight: Tensor, z: Tensor | None, group_size: int, epsilon: float, norm_before_gate: bool
) -> list[Tensor]:
    if z is not None and not norm_before_gate:
        x = x * functional.silu(z)
    groups = torch.unflatten(x, -1, (-1, group_size))
    y = (groups * (groups.square().mean(-1, keepdim=True) + epsilon).rsqrt()).flatten(-2) * weight
    return [y * functional.silu(z) if z is not None and norm_before_gate else y]
