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
    """y = activation(x @ weight.T + bias), over the last axis of x.

    `weight` is (out_features, in_features). With `flatten`, all axes after the first together are the input.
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
        """(..., in_features) to (..., out_features)."""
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
        """The output, and the tape for `backward`."""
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
        """The gradients of x and the parameters, given that of the output."""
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
