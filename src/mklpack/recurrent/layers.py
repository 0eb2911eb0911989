"""The three recurrent layers: their constructors, and what only one of them has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from .._base import checks
from .._base.activation_spec import ActivationLike
from .base import Recurrent
from .options import GRULayerOptions, LSTMLayerOptions, RNNLayerOptions


class RNN(Recurrent):
    """h' = nonlinearity(W_ih x + b_ih + W_hh h + b_hh).

    With `input_size=None`, x takes the place of W_ih x in the first layer. `clip` clamps the sum.
    """

    nonlinearity: ActivationLike

    _Options = RNNLayerOptions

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
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        initial_states: int = 0,
        default_lengths: ArrayLike | None = None,
        flip_output: bool = False,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        rng: Any = None,
    ) -> None:
        options = RNNLayerOptions(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            reverse=reverse,
            clip=clip,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            initial_states=initial_states,
            default_lengths=default_lengths,
            flip_output=flip_output,
            dtype=dtype,
            nonlinearity=nonlinearity,
        )
        self._create(options, backend, rng)


class LSTM(Recurrent):
    """c' = f c + i g and h' = o tanh(c'), with the gates stored in the order i, f, g, o.

    `proj_size` multiplies h' by `weight_hr`. `peepholes` let i and f see c, and o see c'. `activations` are
    those of the gates, the candidate g and the cell output. `clip` clamps the pre-activations, never c.
    """

    proj_size: int
    peepholes: bool
    activations: tuple[ActivationLike, ...] | None

    _Options = LSTMLayerOptions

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
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        initial_states: int = 0,
        default_lengths: ArrayLike | None = None,
        flip_output: bool = False,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        rng: Any = None,
    ) -> None:
        options = LSTMLayerOptions(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            reverse=reverse,
            clip=clip,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            initial_states=initial_states,
            default_lengths=default_lengths,
            flip_output=flip_output,
            dtype=dtype,
            proj_size=proj_size,
            peepholes=peepholes,
            activations=activations,
        )
        self._create(options, backend, rng)

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        return_cells: bool = False,
    ) -> Any:
        """Inference: y and (h, c); with `return_cells`, also the last layer's c at every step, as y is."""
        return self._infer(x, state, lengths, offsets, resets, checks.flag("return_cells", return_cells))


class GRU(Recurrent):
    """h' = (1 - z) n + z h, with the gates stored in the order r, z, n.

    n = tanh(W_in x + b_in + r (W_hn h + b_hn)), or without `reset_after`,
    tanh(W_in x + b_in + W_hn (r h) + b_hn).
    `activations` are those of the gates and the candidate n. `clip` clamps the pre-activations.
    """

    reset_after: bool
    activations: tuple[ActivationLike, ...] | None

    _Options = GRULayerOptions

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
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        initial_states: int = 0,
        default_lengths: ArrayLike | None = None,
        flip_output: bool = False,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        rng: Any = None,
    ) -> None:
        options = GRULayerOptions(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            reverse=reverse,
            clip=clip,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            initial_states=initial_states,
            default_lengths=default_lengths,
            flip_output=flip_output,
            dtype=dtype,
            reset_after=reset_after,
            activations=activations,
        )
        self._create(options, backend, rng)
