"""What a user of PyTorch writes for the options that it lacks: a loop, eager or in TorchScript.

All that can be done before the loop is, and each norm takes its bias along.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit._script import script  # PyTorch 2.16 no longer offers it in torch.jit
from torch.nn import functional

import mklpack as mp
from mklpack.bench.cases import Arrays, Case, make_data

Loop = Callable[
    [Tensor, Tensor, Tensor, dict[str, Tensor], Tensor | None, Tensor | None], tuple[Tensor, Tensor, Tensor]
]


def _product(x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor | None) -> Tensor:
    if gain is None:
        return functional.linear(x, weight, bias)
    return functional.layer_norm(functional.linear(x, weight), gain.shape, gain, bias)


# A loop takes x, h and c, the weights, the mask of recurrent dropout, and (T, N, 1) zeros at the resets.


def _lstm(
    x: Tensor, h: Tensor, c: Tensor, w: dict[str, Tensor], mask: Tensor | None, carried: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias, gain = w["weight_hh_l0"], w["bias_hh_l0"], w.get("gain_hh_l0")
    cell_gain, cell_bias = w.get("gain_cell_l0"), w.get("bias_cell_l0")
    outputs = []
    for t, from_x in enumerate(_product(x, w["weight_ih_l0"], w["bias_ih_l0"], w.get("gain_ih_l0")).unbind()):
        if carried is not None:
            keep = carried[t]
            h, c = h * keep, c * keep
        i, f, g, o = (from_x + _product(h if mask is None else h * mask, weight, bias, gain)).chunk(4, 1)
        c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
        seen = c if cell_gain is None else functional.layer_norm(c, cell_gain.shape, cell_gain, cell_bias)
        h = o.sigmoid() * seen.tanh()
        outputs.append(h)
    return torch.stack(outputs), h, c


def _gru(
    x: Tensor, h: Tensor, c: Tensor, w: dict[str, Tensor], mask: Tensor | None, carried: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias, gain = w["weight_hh_l0"], w["bias_hh_l0"], w.get("gain_hh_l0")
    sizes = [2 * h.shape[1], h.shape[1]]
    x_gates, x_n = _product(x, w["weight_ih_l0"], w["bias_ih_l0"], w.get("gain_ih_l0")).split_with_sizes(
        sizes, 2
    )
    outputs = []
    for t, (x_rz, x_candidate) in enumerate(zip(x_gates.unbind(), x_n.unbind())):  # noqa: B905, for TorchScript
        if carried is not None:
            h = h * carried[t]
        h_rz, h_n = _product(h if mask is None else h * mask, weight, bias, gain).split_with_sizes(sizes, 1)
        r, z = (x_rz + h_rz).sigmoid().chunk(2, 1)
        h = torch.lerp(torch.addcmul(x_candidate, r, h_n).tanh(), h, z)
        outputs.append(h)
    return torch.stack(outputs), h, c


class Looped(nn.Module):
    """One layer with these weights, called as `mklpack.torch`'s modules are."""

    def __init__(
        self, kind: str, weights: dict[str, Tensor], scripted: bool, mask: Tensor | None = None
    ) -> None:
        super().__init__()
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight.detach().clone()))
        self.weights: dict[str, Tensor] = dict(self.named_parameters())
        self.hidden_size, self.mask = weights["weight_hh_l0"].shape[1], mask
        self.loop: Loop = {"lstm": _lstm, "gru": _gru}[kind]
        if scripted:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that it is deprecated
                self.loop = script(self.loop)

    def forward(self, x: Tensor, state: Any = None, *, resets: Tensor | None = None) -> tuple[Tensor, Any]:
        h, c = (
            [x.new_zeros(x.shape[1], self.hidden_size)] * 2 if state is None else (state[0][0], state[1][0])
        )
        carried = None if resets is None else (~resets).unsqueeze(2).to(x.dtype)
        y, h, c = self.loop(x, h, c, self.weights, self.mask, carried)
        return y, (h.unsqueeze(0), c.unsqueeze(0))


def reference(case: Case) -> Arrays:
    """The answer of a training step, in float64."""
    data = make_data(case).astype(np.float64)
    weights = {name: torch.from_numpy(array) for name, array in data.weights.items()}
    mask = torch.from_numpy(_first_mask(case)) if case.option == "recurrent_dropout" else None
    layer, x = Looped(case.layer, weights, False, mask), torch.from_numpy(data.x).requires_grad_()
    y = layer(x, **{name: torch.from_numpy(array) for name, array in case.resets().items()})[0]
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], torch.from_numpy(data.dy))
    arrays = dict(zip(["y", "dx", *weights], [y.detach(), *gradients], strict=True))
    return {name: array.numpy() for name, array in arrays.items()}


def _first_mask(case: Case) -> Any:
    """What mklpack draws from seed 0, read from a layer that only multiplies its state by the mask."""
    _, batch, _, hidden = case.shape
    probe = mp.RNN(None, hidden, nonlinearity="identity", bias=False, dtype="float64", **case.keywords())
    probe.load_state_dict({"weight_hh_l0": np.eye(hidden)})
    return probe.forward(np.zeros((1, batch, hidden)), np.ones((1, batch, hidden)), rng=0)[0][0][0]
