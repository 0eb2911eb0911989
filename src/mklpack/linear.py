"""The fully connected layer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from ._base import activation_spec, checks
from ._base.activation_spec import ActivationLike
from ._base.arrays import Array, as_real, check_shape, compute_into, contiguous, copy_of
from ._base.layer import Gradients, Snapshot, Tape
from ._base.options import Options, option, optional
from ._base.quantizable import Quantizable
from ._bindings.numpy.engine import Backend, PackedMatrix, empty


@dataclass(frozen=True, kw_only=True)
class LinearOptions(Options):
    in_features: int = option(checks.integer)
    out_features: int = option(checks.integer)
    bias: bool = option(checks.flag, True)
    activation: ActivationLike | None = option(optional(activation_spec.checked), None)
    flatten: bool = option(checks.flag, False)


class LinearTape(Tape[PackedMatrix]):
    _x: Array  # (rows, in_features)
    _z: Array | None  # before the activation
    _shapes: tuple[tuple[int, ...], tuple[int, ...]]  # of x and y


class Linear(Quantizable[PackedMatrix]):
    """A fully connected layer: `y = activation(x @ weight.T + bias)`.

    Parameters
    ----------
    in_features, out_features : int
        The sizes of an input and of an output.
    bias : bool
        Whether there is a `bias`.
    activation : str or tuple, optional
        The name of an element-wise activation, or a name with its parameters, as in
        `("gelu", {"approximate": "tanh"})`. It is applied while the values are still in cache.
    flatten : bool
        Whether all axes after the first together are the input, as in (N, C, H, W) to (N, out_features).
        Otherwise the last axis is.
    dtype : {"float32", "float64"}
        The type of the weights and the results.
    backend : {"native", "mkl"}, optional
        The default is `get_backend()`.
    rng : int or numpy.random.Generator, optional
        The source of the initial weight and bias, which are uniform within 1 / sqrt(in_features).

    Notes
    -----
    The state dict has `weight`, (out_features, in_features), and `bias`, (out_features,), as in PyTorch.
    Transpose the weight of Keras's `Dense` or PaddlePaddle's `fc`. `fc` and MXNet's `FullyConnected` flatten
    their input by default, so they need `flatten=True`.
    """

    in_features: int
    out_features: int
    bias: bool
    activation: ActivationLike | None
    flatten: bool

    _Options = LinearOptions
    _kind = "dense"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: ActivationLike | None = None,
        flatten: bool = False,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        rng: Any = None,
    ) -> None:
        options = LinearOptions(
            in_features=in_features,
            out_features=out_features,
            bias=bias,
            activation=activation,
            flatten=flatten,
            dtype=dtype,
        )
        self._create(options, backend, rng)

    def _configure(self, options: Options, backend: str | None) -> None:
        super()._configure(options, backend)
        self._activation = (
            activation_spec.parse("activation", self.activation).code if self.activation else None
        )

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield "weight", (self.out_features, self.in_features)
        if self.bias:
            yield "bias", (self.out_features,)

    def _initial(self, rng: Any) -> dict[str, Array]:
        size = 2 * self.in_features * self.out_features * self.dtype.itemsize
        checks.fits_memory(f"in_features={self.in_features} by out_features={self.out_features}", size)
        return self._uniform(rng, self.in_features**-0.5)

    def _pack(self, arrays: dict[str, Array], backend: Backend) -> PackedMatrix:
        return PackedMatrix(backend, arrays["weight"], True)

    def _output_shape(self, x: Array) -> tuple[int, ...]:
        if not self.flatten:
            if x.shape[-1:] != (self.in_features,):
                raise ValueError(f"x must have shape (..., {self.in_features}), got {x.shape}")
            return *x.shape[:-1], self.out_features
        if x.ndim < 2 or math.prod(x.shape[1:]) != self.in_features:
            raise ValueError(
                f"x must have shape (N, ...) with {self.in_features} values after N, got {x.shape}"
            )
        return len(x), self.out_features

    def _run(self, weights: Snapshot[PackedMatrix], x: Array, y: Array, z: Array | None = None) -> None:
        y = y.reshape(len(x), self.out_features)
        weights.packed.forward(x, y, weights.arrays.get("bias"), self._activation, z=z)

    def __call__(self, x: ArrayLike, out: Array | None = None) -> Array:
        """Apply the layer, for inference.

        Parameters
        ----------
        x : array_like
            (..., in_features), with any number of leading axes. With `flatten`, it is (N, ...).
        out : ndarray, optional
            Receives the result. It must be writable, with the result's shape and dtype, and may overlap `x`.

        Returns
        -------
        ndarray
            (..., out_features), or (N, out_features) with `flatten`.
        """
        weights = self._current()
        if not self.flatten:
            y = weights.packed.try_forward(x, out, weights.arrays.get("bias"), self._activation)
            if y is not None:
                return y
        x = as_real("x", x)
        shape = self._output_shape(x)
        rows = contiguous(x, self.dtype).reshape(-1, self.in_features)
        return compute_into(out, shape, self.dtype, (rows,), lambda y: self._run(weights, rows, y))

    def forward(self, x: ArrayLike) -> tuple[Array, LinearTape]:
        """Apply the layer for training, and record a tape for `backward`.

        Parameters
        ----------
        x : array_like
            (..., in_features), or (N, ...) with `flatten`.

        Returns
        -------
        y : ndarray
            (..., out_features), or (N, out_features) with `flatten`.
        tape : object
            It keeps the weights and a copy of `x`, and serves any number of `backward` calls on this layer.
        """
        tape = LinearTape(self, self._require_float("forward"))
        self._require_trainable()
        x = as_real("x", x)
        y = empty(self._output_shape(x), self.dtype)
        tape._shapes = x.shape, y.shape
        tape._x = copy_of(x, self.dtype).reshape(-1, self.in_features)
        tape._z = empty((len(tape._x), self.out_features), self.dtype) if self._activation else None
        self._run(tape._weights, tape._x, y, tape._z)
        return y, tape

    def backward(
        self,
        tape: LinearTape,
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
            False skips the gradient of `x`. On a network's first layer, that also saves packing the
            transposed weights.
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
        x_shape, y_shape = tape._shapes
        dy = contiguous(check_shape("dy", as_real("dy", dy), y_shape), self.dtype)
        dx = empty(x_shape, self.dtype) if checks.flag("input_grad", input_grad) else None
        params = {name: empty(shape, self.dtype) for name, shape in self._shapes() if param_grad}
        tape._weights.packed.backward(
            tape._x,
            tape._z,
            self._activation,
            dy.reshape(-1, self.out_features),
            None if dx is None else dx.reshape(tape._x.shape),
            params.get("weight"),
            params.get("bias"),
        )
        return self._gradients(dx, None, params if param_grad else None, accumulate_into)
