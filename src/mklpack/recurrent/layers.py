"""The three recurrent layers: their constructors, and what only one of them has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from .. import checks
from ..activation_spec import Activation, ActivationLike, parse
from .base import Recurrent
from .design import public_state
from .inference import infer


def _activations(
    value: Any, defaults: tuple[str, ...]
) -> tuple[list[Activation], tuple[ActivationLike, ...] | None]:
    """The parsed activations, and the option as it is kept."""
    if value is not None and (not isinstance(value, (tuple, list)) or len(value) != len(defaults)):
        raise ValueError(
            f"activations must be None or {len(defaults)} activations like {defaults}, got {value!r}"
        )
    parsed = [parse("activations", item) for item in value or defaults]
    return parsed, None if value is None else tuple(activation.option for activation in parsed)


class RNN(Recurrent):
    """h' = nonlinearity(W_ih x + b_ih + W_hh h + b_hh).

    With `input_size=None`, x takes the place of W_ih x in the first layer. `clip` clamps the sum.
    """

    nonlinearity: ActivationLike

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        *,
        nonlinearity: ActivationLike = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        reverse: bool = False,
        clip: float | None = None,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        rng: Any = None,
    ) -> None:
        activation = parse("nonlinearity", nonlinearity)
        gate, output = (
            parse("gate", "sigmoid"),
            parse("output", "tanh"),
        )  # unused, but the fused cell expects them
        self._build("rnn", [gate, activation, output], locals(), nonlinearity=activation.option)


class LSTM(Recurrent):
    """c' = f c + i g and h' = o tanh(c'), with the gates stored in the order i, f, g, o.

    `proj_size` multiplies h' by `weight_hr`. `peepholes` let i and f see c, and o see c'. `activations` are
    those of the gates, the candidate g and the cell output. `clip` clamps the pre-activations, never c.
    """

    proj_size: int
    peepholes: bool
    activations: tuple[ActivationLike, ...] | None

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        *,
        proj_size: int = 0,
        peepholes: bool = False,
        activations: Sequence[ActivationLike] | None = None,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        reverse: bool = False,
        clip: float | None = None,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        rng: Any = None,
    ) -> None:
        proj_size = checks.integer("proj_size", proj_size, 0, checks.integer("hidden_size", hidden_size) - 1)
        parsed, option = _activations(activations, ("sigmoid", "tanh", "tanh"))
        own = {
            "proj_size": proj_size,
            "peepholes": checks.flag("peepholes", peepholes),
            "activations": option,
        }
        self._build("lstm_projected" if proj_size else "lstm", parsed, locals(), **own)

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        return_cells: bool = False,
    ) -> Any:
        """Inference: y and (h, c); with `return_cells`, also the last layer's c at every step, as y is."""
        layers, design = self._current().packed, self._design
        batch, x, h, c = self._arguments(x, state, lengths, offsets)
        wanted = checks.flag("return_cells", return_cells)
        cells, rows = batch.new(design.directions * design.hidden, self.dtype) if wanted else (None, None)
        result = infer(design, layers, batch, x, h, c, rows), public_state(h, c, batch.batched)
        return (*result, cells) if wanted else result


class GRU(Recurrent):
    """h' = (1 - z) n + z h, with the gates stored in the order r, z, n.

    n = tanh(W_in x + b_in + r (W_hn h + b_hn)), or without `reset_after`,
    tanh(W_in x + b_in + W_hn (r h) + b_hn).
    `activations` are those of the gates and the candidate n. `clip` clamps the pre-activations.
    """

    reset_after: bool
    activations: tuple[ActivationLike, ...] | None

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        *,
        reset_after: bool = True,
        activations: Sequence[ActivationLike] | None = None,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        reverse: bool = False,
        clip: float | None = None,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        rng: Any = None,
    ) -> None:
        reset_after = checks.flag("reset_after", reset_after)
        parsed, option = _activations(activations, ("sigmoid", "tanh"))
        cell = "gru" if reset_after else "gru_reset_first"
        self._build(cell, [*parsed, parsed[1]], locals(), reset_after=reset_after, activations=option)
