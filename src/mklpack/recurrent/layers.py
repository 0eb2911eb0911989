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
    """A stack of plain recurrent layers, with PyTorch's shapes and weight names.

    In shapes, T counts steps, N sequences, I inputs, H hidden units, L layers and D directions. P equals H.

    Parameters
    ----------
    input_size : int or None
        I. None means that `x` is already multiplied by the input's weights, and has H features.
    hidden_size : int
        H.
    num_layers : int
        L.
    nonlinearity : str or tuple
        `f` below: `"identity"`, the name of an element-wise activation, or a name with its parameters, as in
        `("leaky_relu", {"alpha": 0.1})`.
    bias, batch_first, dropout, bidirectional, reverse, clip, layer_norm, recurrent_dropout
        As for `LSTM`.
    initial_states, default_lengths, flip_output, dtype, backend, rng
        As for `LSTM`.

    Notes
    -----
    A step is `h' = f(W_ih x + b_ih + W_hh h + b_hh)`. The state dict is as for `LSTM`, with one gate.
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
    """A stack of long short-term memory layers, with PyTorch's shapes, weight names and gate order.

    In shapes, T counts steps, N sequences, I inputs, H hidden units, L layers and D directions. P is the size
    of an output: `proj_size` if it is set, and otherwise H.

    Parameters
    ----------
    input_size : int or None
        I. None means that `x` is already multiplied by the input's weights, and has gates * H features. The
        first layer then has no `weight_ih`, and keeps both biases.
    hidden_size : int
        H.
    num_layers : int
        L.
    proj_size : int
        If it is not 0, `h` is projected down to this size, which must be below H.
    peepholes : bool
        Whether the gates also see the cell state.
    activations : sequence, optional
        `(f, g, k)` in the equations below, by default sigmoid, tanh and tanh. Each is `"identity"`, the name
        of an element-wise activation, or a name with its parameters: `("hard_sigmoid", {"alpha": 0.2})`.
    bias : bool
        Whether there are `bias_ih` and `bias_hh`.
    batch_first : bool
        Whether `x` and `y` are (N, T, ...). States are not affected.
    dropout : float
        The share of each layer's outputs, except the last layer's, that `forward` drops.
    bidirectional : bool
        Adds a reverse direction, whose output follows the forward one on the last axis.
    reverse : bool
        Runs backwards in time only. It excludes `bidirectional`.
    clip : float, optional
        Clamps what enters the activations of the gates and the candidate to this size. `c` is never clamped.
    layer_norm : bool
        Normalises both products, and an LSTM's cell state. See the notes.
    recurrent_dropout : float
        The share p of `h` that `forward` drops where it enters `W_hh`. Each sequence, layer and direction
        gets one mask of 0 and 1 / (1 - p) for all the steps of a call, across resets too. The output and the
        carried state are not masked.
    initial_states : int
        With 1, the learned parameters `initial_h` and `initial_c` stand in for a state that is not given, in
        streams too. They start as zeros. With N, each sequence of a batch of N has its own.
    default_lengths : array_like, optional
        The `lengths` of a call that gives none.
    flip_output : bool
        With `reverse`, `y` has the last step first, padding included, as under Keras's `go_backwards`.
    dtype : {"float32", "float64"}
        The type of the weights and the results.
    backend : {"native", "mkl"}, optional
        The default is `get_backend()`.
    rng : int or numpy.random.Generator, optional
        The source of the dropout masks, and of the initial weights, which are uniform within 1 / sqrt(H).

    Notes
    -----
    For each gate, `a = W_ih x + b_ih` and `u = W_hh h + b_hh`. The peepholes `p` are zero by default.

        input  = f(a_i + u_i + p_i * c)
        forget = f(a_f + u_f + p_f * c)
        c'     = forget * c + input * g(a_g + u_g)
        h'     = f(a_o + u_o + p_o * c') * k(c')      and then W_hr h' with proj_size

    With `layer_norm`, let `norm(v) = (v - mean(v)) / sqrt(var(v) + 1e-5)`, with the biased variance. Then:

        a  = gain_ih * norm(W_ih x) + b_ih            each over all the gates of a row
        u  = gain_hh * norm(W_hh h) + b_hh
        h' = f(a_o + u_o + p_o * c') * k(gain_cell * norm(c') + bias_cell)

    The `c` that is carried, returned and seen by peepholes is not normalised, and nor is an input that is
    already multiplied. A constant row normalises to exactly zero. With gains of one, a fresh layer amplifies
    small differences: after 100 steps its float32 outputs can be 5e-4 from float64's, as those of a loop in
    PyTorch are. A smaller `gain_hh` ends that.

    The state dict has these arrays for layer k. The gates are in the order i, f, g, o. The second direction
    of a bidirectional layer adds `_reverse` to each name; a layer with `reverse=True` does not.

    | Name | Shape | Present |
    |---|---|---|
    | `weight_ih_l{k}` | (gates * H, I), or (gates * H, D * P) above layer 0 | |
    | `weight_hh_l{k}` | (gates * H, P) | |
    | `bias_ih_l{k}`, `bias_hh_l{k}` | (gates * H,) | With `bias` |
    | `weight_hr_l{k}` | (P, H) | With `proj_size` |
    | `weight_peephole_l{k}` | (3, H): input, forget, output | With `peepholes` |
    | `gain_ih_l{k}`, `gain_hh_l{k}` | (gates * H,), at first ones | With `layer_norm`, beside each weight |
    | `gain_cell_l{k}`, `bias_cell_l{k}` | (H,), at first ones and zeros | In an LSTM with `layer_norm` |
    | `initial_h`, `initial_c` | (L * D, `initial_states`, size) | With `initial_states`, once in all |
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
        """Run whole sequences, for inference.

        Parameters
        ----------
        x : array_like
            (T, N, I), or (N, T, I) with `batch_first`, or (T, I) for one sequence, or (rows, I) with
            `offsets`.
        state : tuple, optional
            The initial `(h, c)`: (L * D, N, P) and (L * D, N, H), without N for one sequence. None, for both
            or for either, is zeros, or the learned state of a layer with `initial_states`.
        lengths, offsets, resets : array_like, optional
            As for a call of a `GRU`: the (N,) steps of padded sequences, the (N + 1,) boundaries of sequences
            that are laid end to end, and the (T, N) steps before which the state becomes zero.
        return_cells : bool
            Whether to return `cells` too.

        Returns
        -------
        y : ndarray
            The last layer's output, laid out as `x` with D * P features. It is zero in the padding.
        state : tuple
            Each sequence's `(h, c)` after its own last step.
        cells : ndarray
            Only with `return_cells`: the last layer's `c` at every step, laid out as `y` with D * H features.
        """
        return self._infer(x, state, lengths, offsets, resets, checks.flag("return_cells", return_cells))


class GRU(Recurrent):
    """A stack of gated recurrent units, with PyTorch's shapes, weight names and gate order.

    In shapes, T counts steps, N sequences, I inputs, H hidden units, L layers and D directions. P equals H.

    Parameters
    ----------
    input_size : int or None
        I. None means that `x` is already multiplied by the input's weights, and has 3 * H features.
    hidden_size : int
        H.
    num_layers : int
        L.
    reset_after : bool
        False applies the reset gate before the recurrent product, and excludes `layer_norm`.
    activations : sequence, optional
        `(f, g)` in the equations below, by default sigmoid and tanh. Each is given as for `LSTM`.
    bias, batch_first, dropout, bidirectional, reverse, clip, layer_norm, recurrent_dropout
        As for `LSTM`.
    initial_states, default_lengths, flip_output, dtype, backend, rng
        As for `LSTM`.

    Notes
    -----
    For each gate, `a = W_ih x + b_ih` and `u = W_hh h + b_hh`.

        r  = f(a_r + u_r)
        z  = f(a_z + u_z)
        n  = g(a_n + r * u_n)                  with reset_after=True
        n  = g(a_n + W_hn (r * h) + b_hn)      with reset_after=False
        h' = (1 - z) * n + z * h

    Recurrent dropout does not mask the `h` of the last line. The state dict is as for `LSTM`, with three
    gates in the order r, z, n.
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
