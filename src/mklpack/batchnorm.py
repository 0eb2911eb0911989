"""Batch normalisation, and folding it into the Linear before it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._base import activation_spec, checks
from ._base.activation_spec import ActivationLike
from ._base.arrays import FLOAT64, Array, as_real, check_shape, compute_into, contiguous
from ._base.layer import Gradients, Layer, Snapshot, Tape, from_arrays
from ._base.options import Options, fraction, option, optional
from ._bindings.numpy.engine import Backend, BatchNormPass, RunningStatistics, empty
from .linear import Linear

_RUNNING = "running_mean", "running_var", "num_batches_tracked"
_MOST_AXES = 5


@dataclass(frozen=True, kw_only=True)
class BatchNormOptions(Options):
    num_features: int = option(checks.integer)
    eps: float = option(partial(checks.real, minimum=0), 1e-5)
    momentum: float | None = option(optional(fraction), 0.1)
    affine: bool = option(checks.flag, True)
    axis: int = option(partial(checks.integer, minimum=-_MOST_AXES, maximum=_MOST_AXES - 1), 1)
    activation: ActivationLike | None = option(optional(activation_spec.checked), None)
    fix_gamma: bool = option(checks.flag, False)
    bias: bool = option(checks.flag, True)
    unbiased_running_var: bool = option(checks.flag, True)


class BatchNormTape(Tape[RunningStatistics]):
    _x: Array
    _pass: BatchNormPass

    @property
    def mean(self) -> Array:
        """The mean that x was normalised by: (num_features,), float64."""
        return self._pass.statistic(0)

    @property
    def var(self) -> Array:
        """The variance that x was normalised by, without eps. A batch's is the biased one."""
        return self._pass.statistic(1)


class BatchNorm(Layer[RunningStatistics]):
    """Batch normalisation: `y = activation((x - mean) / sqrt(var + eps) * weight + bias)`, for each channel.

    Parameters
    ----------
    num_features : int
        C, the number of channels.
    eps : float
        Added to the variance.
    momentum : float or None
        The weight of a new batch: `running += momentum * (batch - running)`. With None, all batches weigh
        the same.
    affine : bool
        False leaves out `weight` and `bias`.
    axis : int
        The axis of the channels; -1 is the last. The statistics are over all the other axes.
    activation : str or tuple, optional
        As for `Linear`.
    fix_gamma : bool
        If True, `weight` stays in the state dict but acts as 1, and its gradient is zero.
    bias : bool
        False leaves out `bias` alone.
    unbiased_running_var : bool
        Whether the running variance takes the batch's times n / (n - 1). The batch itself is always
        normalised by the biased one.
    dtype : {"float32", "float64"}
        The type of the weights and the results.
    backend : {"native", "mkl"}, optional
        The default is `get_backend()`.

    Notes
    -----
    The state dict has `weight`, `bias`, `running_mean` and `running_var`, each (C,), and
    `num_batches_tracked`. Updates from several threads are atomic, and an `edit()` that leaves a statistic
    alone keeps the updates that were made meanwhile.

    Sums are float64, about a value from the channel itself, and the mean is subtracted in two parts. So
    float32 noise of size 1 on an offset of a million is within 1e-5 of float64, and a constant channel gives
    exactly the bias. The thread count changes no bit. NaN or inf spoils its own channel, with that channel's
    running statistics, and no other.

    These options give the defaults of other frameworks, whose momentum is the weight of the old value:

    | Framework | Options |
    |---|---|
    | Keras | `eps=1e-3, momentum=0.01, axis=-1, unbiased_running_var=False` |
    | PaddlePaddle | `unbiased_running_var=False` |
    | MXNet's operator | `eps=1e-3, unbiased_running_var=False, fix_gamma=True` |

    PyTorch's defaults are ours. Its `train()` is `forward`, its `eval()` is a plain call, and its
    `track_running_stats=False` is a call with `use_global_stats=False`.
    """

    num_features: int
    eps: float
    momentum: float | None
    affine: bool
    axis: int
    activation: ActivationLike | None
    fix_gamma: bool
    bias: bool
    unbiased_running_var: bool

    _Options = BatchNormOptions

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        *,
        axis: int = 1,
        activation: ActivationLike | None = None,
        fix_gamma: bool = False,
        bias: bool = True,
        unbiased_running_var: bool = True,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
    ) -> None:
        options = BatchNormOptions(
            num_features=num_features,
            eps=eps,
            momentum=momentum,
            affine=affine,
            axis=axis,
            activation=activation,
            fix_gamma=fix_gamma,
            bias=bias,
            unbiased_running_var=unbiased_running_var,
            dtype=dtype,
        )
        self._create(options, backend)

    def _configure(self, options: Options, backend: str | None) -> None:
        super()._configure(options, backend)
        self._activation = activation_spec.parse("activation", self.activation or "identity").code

    def _trainable(self) -> dict[str, tuple[int, ...]]:
        names = ("weight", "bias") if self.bias else ("weight",)
        return dict.fromkeys(names if self.affine else (), (self.num_features,))

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from self._trainable().items()
        yield from zip(_RUNNING, [(self.num_features,), (self.num_features,), ()], strict=True)

    def _initial(self, rng: Any) -> dict[str, Array]:
        checks.fits_memory(f"num_features={self.num_features}", 4 * self.num_features * self.dtype.itemsize)
        ones = "weight", "running_var"
        return {name: self._convert(name, np.full(shape, name in ones)) for name, shape in self._shapes()}

    def _convert(self, name: str, array: Array) -> Array:
        if name != "num_batches_tracked":
            return super()._convert(name, array)
        if not 0 <= array.item() < 2**62 or array.item() % 1:
            raise ValueError(f"num_batches_tracked must be a whole number from 0 to 2**62, got {array}")
        return array.astype(np.int64)

    def _pack(self, arrays: dict[str, Array], backend: Backend) -> RunningStatistics:
        """Moves the running statistics out of the arrays, which never change."""
        return RunningStatistics(*map(arrays.pop, _RUNNING))

    def _arrays(self) -> dict[str, Array]:
        weights = self._current()
        return weights.arrays | dict(zip(_RUNNING, weights.packed.copies(), strict=True))

    def _install(self, arrays: dict[str, Array], before: Mapping[str, Array]) -> None:
        # A statistic that was left alone stays the same array, and so keeps updates made or begun since.
        running = self._current().packed
        for name, live in zip(_RUNNING, (running.mean, running.var, running.batches), strict=True):
            if name in before and arrays[name].tobytes() == before[name].tobytes():
                arrays[name] = live
        super()._install(arrays, before)

    def _prepare(
        self, weights: Snapshot[RunningStatistics], x: Array, use_global_stats: bool
    ) -> BatchNormPass:
        shape, axis = x.shape, self.axis
        if not 2 <= x.ndim <= _MOST_AXES:
            raise ValueError(f"x must have 2 to {_MOST_AXES} axes, got shape {shape}")
        if not -x.ndim <= axis < x.ndim or shape[axis] != self.num_features:
            raise ValueError(f"x must have {self.num_features} channels along axis {axis}, got shape {shape}")
        running = weights.packed if checks.flag("use_global_stats", use_global_stats) else None
        if running is None and x.size == self.num_features:
            raise ValueError(
                f"x must have more than one value per channel for batch statistics, got shape {shape}"
            )
        axis %= x.ndim
        view = math.prod(shape[:axis]), self.num_features, math.prod(shape[axis + 1 :])
        weight = None if self.fix_gamma else weights.arrays.get("weight")
        return BatchNormPass(
            weights.backend, view, self.eps, weight, weights.arrays.get("bias"), self._activation, running
        )

    def __call__(self, x: ArrayLike, out: Array | None = None, *, use_global_stats: bool = True) -> Array:
        """Normalise `x`, for inference. The running statistics are never updated.

        Parameters
        ----------
        x : array_like
            It has 2 to 5 axes, and C channels along `axis`.
        out : ndarray, optional
            Receives the result. It must be writable, with the result's shape and dtype, and may overlap `x`.
        use_global_stats : bool
            Whether to normalise by the running statistics, or else by the batch's.

        Returns
        -------
        ndarray
            Shaped as `x`.
        """
        weights, x = self._current(), as_real("x", x)
        work = self._prepare(weights, x, use_global_stats)
        values = contiguous(x, self.dtype)
        return compute_into(out, x.shape, self.dtype, (values,), lambda y: work.forward(values, y))

    def forward(self, x: ArrayLike, *, use_global_stats: bool = False) -> tuple[Array, BatchNormTape]:
        """Normalise `x` for training, update the running statistics, and record a tape for `backward`.

        Parameters
        ----------
        x : array_like
            It has 2 to 5 axes, and C channels along `axis`. An empty batch is not counted, and has zero
            gradients. Padding would count as data, so lay unequal sequences end to end.
        use_global_stats : bool
            If True, normalise by the running statistics and leave them unchanged. `backward` then treats
            them as constants.

        Returns
        -------
        y : ndarray
            Shaped as `x`.
        tape : object
            Its `mean` and `var`, each (C,) in float64, are the statistics that were used.

        Raises
        ------
        ValueError
            If the batch's statistics would come from one value in each channel.
        """
        tape, x = BatchNormTape(self, self._current()), as_real("x", x)
        tape._pass = self._prepare(tape._weights, x, use_global_stats)
        if not use_global_stats:
            self._require_trainable()
        values, y = contiguous(x, self.dtype), empty(x.shape, self.dtype)
        # A converted x is already the tape's own. Any other is copied by the pass that reads it.
        copy = empty(x.shape, self.dtype) if values is x else None
        tape._pass.forward(values, y, copy)
        tape._x = values if copy is None else copy
        if x.size and not use_global_stats:
            tape._pass.update(tape._weights.packed, self.momentum, self.unbiased_running_var)
        return y, tape

    def backward(
        self,
        tape: BatchNormTape,
        dy: ArrayLike,
        *,
        input_grad: bool = True,
        param_grad: bool = True,
        accumulate_into: Mapping[str, Array] | None = None,
    ) -> Gradients:
        """Compute the gradients of a `forward` call.

        Parameters
        ----------
        tape : object
            What this layer's `forward` returned.
        dy : array_like
            The loss's gradient with respect to `y`, in its shape.
        input_grad : bool
            False skips the gradient of `x`.
        param_grad : bool
            False skips the gradients of the parameters.
        accumulate_into : dict, optional
            The `params` of an earlier result, to which the new gradients are added in place.

        Returns
        -------
        Gradients
            The gradients of `x`, in its shape, and of `weight` and `bias`.
        """
        self._check_backward(tape, param_grad, accumulate_into)
        dy = contiguous(check_shape("dy", as_real("dy", dy), tape._x.shape), self.dtype)
        dx = empty(dy.shape, self.dtype) if checks.flag("input_grad", input_grad) else None
        params = {name: np.zeros(self.num_features, self.dtype) for name in self._trainable() if param_grad}
        tape._pass.backward(
            tape._x, dy, dx, None if self.fix_gamma else params.get("weight"), params.get("bias")
        )
        return self._gradients(dx, None, params if param_grad else None, accumulate_into)


def fold_batch_norm(linear: Linear, bn: BatchNorm) -> Linear:
    """Make a `Linear` that computes `bn(linear(x))` in one product, with the present running statistics.

    Parameters
    ----------
    linear : Linear
        It must have no activation, and must not be quantised.
    bn : BatchNorm
        It must normalise the last axis of the output of `linear`. With the default `axis=1`, that means
        inputs of two axes.

    Returns
    -------
    Linear
        A new layer, with the dtype and backend of `linear` and the activation of `bn`.
    """
    for name, layer, kind in ("linear", linear, Linear), ("bn", bn, BatchNorm):
        if not isinstance(layer, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, got {type(layer).__name__}")
    first, second = linear._require_float("fold_batch_norm").arrays, bn._arrays()
    if linear.activation not in (None, "identity"):
        raise ValueError(f"linear must have no activation before the batch norm, got {linear.activation!r}")
    if bn.num_features != linear.out_features:
        raise ValueError(f"bn must have linear's {linear.out_features} features, got {bn.num_features}")
    if bn.axis != -1 and (bn.axis < 1 or (linear.flatten and bn.axis != 1)):
        raise ValueError(f"bn must normalise the last axis of linear's output, got axis {bn.axis}")

    with np.errstate(all="ignore"):
        gamma = 1 if bn.fix_gamma else second.get("weight", 1)
        scale = gamma / np.sqrt(second["running_var"].astype(FLOAT64) + bn.eps)
        centred = first.get("bias", 0) - second["running_mean"].astype(FLOAT64)
        arrays = {"weight": first["weight"] * scale[:, None], "bias": centred * scale + second.get("bias", 0)}
    options = linear.options | {"bias": True, "activation": bn.options["activation"]}
    return from_arrays(Linear, {"options": options}, arrays, linear.backend)
