"""A recurrent stack in PyTorch's own operators, for whatever the engine cannot do.

That is second derivatives and batched gradients, and for our own modules also other devices and dtypes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._bindings.numpy.engine import ACTIVATIONS
from .calls import Call, Results, count_of
from .design import ModuleDesign

_Function = Callable[[Tensor], Tensor]


def _activation(code: tuple[int, float, float], clip: float | None = None) -> _Function:
    kind, alpha, beta = code
    name = next(name for name, number in ACTIVATIONS.items() if number == kind)
    unusual: dict[str, _Function] = {
        "identity": lambda x: x,
        "leaky_relu": partial(functional.leaky_relu, negative_slope=alpha),
        "elu": partial(functional.elu, alpha=alpha),
        "hard_sigmoid": lambda x: (alpha * x + beta).clamp(0, 1),
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    }
    function = unusual.get(name) or getattr(torch, name, None) or getattr(functional, name)
    return function if clip is None else lambda x: function(x.clamp(-clip, clip))


def _affine(x: Tensor, weight: Tensor | None, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        x = functional.linear(x, weight)
    if gain is not None:
        x = functional.layer_norm(x, gain.shape, gain)
    return x if bias is None else x + bias


class _Sweep:
    """One direction of one layer. A step maps the projected input, h under its mask, h and c to h and c."""

    def __init__(self, design: ModuleDesign, weights: Mapping[str, Tensor]) -> None:
        self.weights, self.options = weights, design.options
        roles = self.options.cell()
        self.candidate = _activation(roles["candidate"], self.options.clip)
        self.gate = _activation(roles.get("gate", roles["candidate"]), self.options.clip)
        self.output = _activation(roles.get("output", roles["candidate"]))
        self.step = getattr(self, f"_{design.kind}")

    def product(self, side: str, x: Tensor) -> Tensor:
        return _affine(x, *(self.weights.get(f"{name}_{side}") for name in ("weight", "gain", "bias")))

    def _rnn(self, projected: Tensor, masked: Tensor, h: Tensor, c: Any) -> tuple[Tensor, Any]:
        return self.candidate(projected + self.product("hh", masked)), c

    def _lstm(self, projected: Tensor, masked: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Any]:
        i, f, g, o = (projected + self.product("hh", masked)).chunk(4, -1)
        peepholes = self.weights.get("weight_peephole")
        if peepholes is not None:
            i, f = i + peepholes[0] * c, f + peepholes[1] * c
        c = self.gate(f) * c + self.gate(i) * self.candidate(g)
        if peepholes is not None:
            o = o + peepholes[2] * c
        return self.product("hr", self.gate(o) * self.output(self.product("cell", c))), c

    def _gru(self, projected: Tensor, masked: Tensor, h: Tensor, c: Any) -> tuple[Tensor, Any]:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = projected.chunk(3, -1), self.product("hh", masked).chunk(3, -1)
        r, z = self.gate(x_r + h_r), self.gate(x_z + h_z)
        recalled = r * h_n if self.options.reset_after else self.product("hh", r * masked).chunk(3, -1)[2]
        n = self.candidate(x_n + recalled)
        return n + z * (h - n), c


def _loop(
    design: ModuleDesign,
    weights: Sequence[Tensor],
    x: Tensor,
    h: Tensor,
    c: Tensor | None,
    live: Tensor | None,
    resets: Tensor | None,
    masks: Tensor | None,
) -> Results:
    """x is (T, N, I), and `live` and `resets` are (T, N, 1)."""
    named = dict(zip(design.shapes, weights, strict=True))
    finals: list[tuple[Tensor, Any]] = []
    if live is not None:
        x = x.where(live, 0)  # the padding may hold anything
    for layer in range(design.options.num_layers):
        halves = []
        for direction, suffix in enumerate((f"_l{layer}", f"_l{layer}_reverse")[: design.directions]):
            own = {name.removesuffix(suffix): value for name, value in named.items() if name.endswith(suffix)}
            sweep, index = _Sweep(design, own), len(finals)
            state: Any = h[index], None if c is None else c[index]
            rows = list(sweep.product("ih", x))
            for t in range(len(rows))[:: -1 if direction or design.options.reverse else 1]:
                start = state if resets is None else _where(resets[t], (0, 0), state)
                stepped = sweep.step(rows[t], start[0] if masks is None else start[0] * masks[index], *start)
                state = stepped if live is None else _where(live[t], stepped, state)
                rows[t] = state[0] if live is None else state[0].where(live[t], 0)
            halves.append(torch.stack(rows) if rows else x.new_zeros(0, *h.shape[1:]))
            finals.append(state)
        x = torch.cat(halves, -1)
    hs, cs = zip(*finals, strict=True)
    return x, torch.stack(hs), None if c is None else torch.stack(cs)


def _where(condition: Tensor, chosen: Any, others: Any) -> Any:
    return [b if b is None else torch.where(condition, a, b) for a, b in zip(chosen, others, strict=True)]


def _fused(
    design: ModuleDesign, weights: Sequence[Tensor], source: tuple[Any, ...], h: Tensor, c: Any
) -> Results:
    """PyTorch's own loop, which is quicker than ours. `source` is x, and then any batch sizes."""
    options = design.options
    function = getattr(torch, f"rnn_{options.nonlinearity}" if design.kind == "rnn" else design.kind)
    settings = options.bias, options.num_layers, 0.0, True, options.bidirectional
    batch_first = () if len(source) == 2 else (False,)
    y, h, *rest = function(*source, h if c is None else (h, c), weights, *settings, *batch_first)
    return y, h, rest[0] if rest else None


def compute(
    design: ModuleDesign,
    weights: Sequence[Tensor],
    x: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    call: Call,
    masks: Tensor | None,
) -> Results:
    """What the engine gives for a call. `masks`, shaped as a batch's h, are those of recurrent dropout."""
    sizes, lengths, resets = call.batch_sizes, call.lengths, call.resets
    lone = sizes is None and x.dim() == (1 if call.cell else 2)
    count = count_of(x, call)
    if sizes is None:
        x = _time_first(x, call, lone)
    shapes = [(design.sweeps, count, size) for size in design.state_sizes]
    h = x.new_zeros(shapes[0]) if h is None else h.reshape(shapes[0])
    if design.kind == "lstm":
        c = x.new_zeros(shapes[1]) if c is None else c.reshape(shapes[1])

    if design.is_pytorchs and not call.cell and x.numel() and lengths is resets is masks is None:
        y, h, c = _fused(design, weights, (x,) if sizes is None else (x, sizes), h, c)
    elif sizes is None:
        live = None if lengths is None else _live_steps(len(x), lengths).to(x.device)
        resets = None if resets is None else _time_first(resets.unsqueeze(-1), call, lone)
        y, h, c = _loop(design, weights, x, h, c, None if live is None else live[..., None], resets, masks)
    else:
        live = (torch.arange(count) < sizes.unsqueeze(1)).to(x.device)
        rows = live.flatten().cumsum(0).view_as(live) - 1  # in the padding, those of an earlier sequence
        resets = None if resets is None else resets[rows, None]
        y, h, c = _loop(design, weights, x[rows], h, c, live[..., None], resets, masks)
        y = None if y is None else y[live]

    def as_given(part: Tensor) -> Tensor:
        part = part[:, 0] if lone else part
        return part[0] if call.cell else part

    if y is not None and sizes is None:
        y = None if call.cell else y[:, 0] if lone else y.transpose(0, 1) if call.batch_first else y
    return y, as_given(h), None if c is None else as_given(c)


def _live_steps(steps: int, lengths: Tensor) -> Tensor:
    try:  # a lookup checks values that a transform would not let us read
        lengths = torch.nn.functional.embedding(lengths, torch.arange(steps + 1).unsqueeze(1)).squeeze(1)
    except IndexError:
        raise ValueError(f"lengths must be from 0 to {steps}") from None
    return torch.arange(steps).unsqueeze(1) < lengths


def _time_first(x: Tensor, call: Call, lone: bool) -> Tensor:
    x = x.unsqueeze(0) if call.cell else x
    return x.unsqueeze(1) if lone else x.transpose(0, 1) if call.batch_first else x
