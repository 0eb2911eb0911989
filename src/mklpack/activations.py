"""The activations and their gradients, on the default backend.

Each takes an array of any shape. float64 stays float64, and other real numbers give float32.
`f_backward(x, dy)` takes the input of `f` and the gradient of its output, and gives the gradient of x.
With `from_output=True` it takes f(x) in place of x, which saves computing that again. `out` may be x or dy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from ._base import checks
from ._base.activation_spec import parse
from ._base.arrays import Array, as_real, check_shape, compute_into, contiguous, natural_dtype
from ._base.backends import get_backend
from ._bindings.numpy.engine import (
    ACTIVATIONS,
    FROM_OUTPUT,
    LOGARITHM,
    PLAIN,
    try_activation,
    try_from_output,
    try_softmax,
)

_Code: TypeAlias = tuple[int, float, float]
_Kernel: TypeAlias = Callable[[bool, Any, Any, Any, Any], "Array | None"]

_RELU, _TANH, _SQRT, _ABS, _SIGMOID, _SILU, _SOFTPLUS = (
    parse("activation", name).code for name in ("relu", "tanh", "sqrt", "abs", "sigmoid", "silu", "softplus")
)
_GELU = {form: parse("activation", ("gelu", {"approximate": form})).code for form in ("none", "tanh")}


def _forward(kernel: _Kernel, code: Any, x: ArrayLike, out: Array | None) -> Array:
    y = kernel(get_backend() == "mkl", code, x, None, out)
    return _converting(kernel, code, out, x) if y is None else y


def _backward(kernel: _Kernel, code: Any, x: ArrayLike, dy: ArrayLike, out: Array | None) -> Array:
    dx = None if dy is None else kernel(get_backend() == "mkl", code, x, dy, out)
    return _converting(kernel, code, out, x, dy) if dx is None else dx


def _converting(kernel: _Kernel, code: Any, out: Array | None, x: ArrayLike, *gradient: ArrayLike) -> Array:
    """For arguments that the kernel would not take as they are: converts them, or says what is wrong."""
    x = as_real("x", x)
    shape, dtype = x.shape, natural_dtype(x)
    if kernel is try_softmax and not -x.ndim <= code[1] < x.ndim:
        raise ValueError(f"axis must be one of x's {x.ndim} axes, got {code[1]} for shape {shape}")
    given = x, *(check_shape("dy", as_real("dy", dy), shape) for dy in gradient)
    inputs = tuple(contiguous(array, dtype) for array in given)
    dy = inputs[1] if gradient else None
    return compute_into(
        out, shape, dtype, inputs, lambda y: kernel(get_backend() == "mkl", code, inputs[0], dy, y)
    )


def _with(name: str, alpha: float, beta: float = 0.0) -> _Code:
    # The full checks take as long as a small array does.
    if type(alpha) is not float or type(beta) is not float or not math.isfinite(alpha + beta):
        alpha, beta = checks.real("alpha", alpha), checks.real("beta", beta)
    return ACTIVATIONS[name], alpha, beta


def _gelu(approximate: str) -> _Code:
    return _GELU[checks.choice("approximate", approximate, _GELU)]


def _slope(from_output: bool) -> _Kernel:
    return try_from_output if checks.flag("from_output", from_output) else try_activation


def _along(axis: int, form: int) -> tuple[int, int]:
    if type(axis) is not int or not -64 <= axis < 64:
        axis = checks.integer("axis", axis, -64, 63)
    return form, axis


def relu(x: ArrayLike, out: Array | None = None) -> Array:
    """max(x, 0)."""
    return _forward(try_activation, _RELU, x, out)


def relu_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """dy where x > 0, else 0."""
    return _backward(try_activation, _RELU, x, dy, out)


def tanh(x: ArrayLike, out: Array | None = None) -> Array:
    """The hyperbolic tangent."""
    return _forward(try_activation, _TANH, x, out)


def tanh_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, from_output: bool = False
) -> Array:
    """dy (1 - tanh(x)^2)."""
    return _backward(_slope(from_output), _TANH, x, dy, out)


def sqrt(x: ArrayLike, out: Array | None = None) -> Array:
    """The square root; NaN below zero."""
    return _forward(try_activation, _SQRT, x, out)


def sqrt_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """dy / (2 sqrt(x)); the slope at zero is inf."""
    return _backward(try_activation, _SQRT, x, dy, out)


def abs(x: ArrayLike, out: Array | None = None) -> Array:
    """The absolute value."""
    return _forward(try_activation, _ABS, x, out)


def abs_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """dy sign(x); the slope at zero is 0."""
    return _backward(try_activation, _ABS, x, dy, out)


def sigmoid(x: ArrayLike, out: Array | None = None) -> Array:
    """1 / (1 + exp(-x))."""
    return _forward(try_activation, _SIGMOID, x, out)


def sigmoid_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, from_output: bool = False
) -> Array:
    """dy s (1 - s), where s = sigmoid(x)."""
    return _backward(_slope(from_output), _SIGMOID, x, dy, out)


def silu(x: ArrayLike, out: Array | None = None) -> Array:
    """x sigmoid(x), also called swish."""
    return _forward(try_activation, _SILU, x, out)


def silu_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """dy s (1 + x (1 - s)), where s = sigmoid(x)."""
    return _backward(try_activation, _SILU, x, dy, out)


def softplus(x: ArrayLike, out: Array | None = None) -> Array:
    """log(1 + exp(x))."""
    return _forward(try_activation, _SOFTPLUS, x, out)


def softplus_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """dy sigmoid(x)."""
    return _backward(try_activation, _SOFTPLUS, x, dy, out)


def leaky_relu(x: ArrayLike, out: Array | None = None, *, alpha: float = 0.01) -> Array:
    """x where x > 0, else alpha x."""
    return _forward(try_activation, _with("leaky_relu", alpha), x, out)


def leaky_relu_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, alpha: float = 0.01
) -> Array:
    """dy where x > 0, else alpha dy."""
    return _backward(try_activation, _with("leaky_relu", alpha), x, dy, out)


def elu(x: ArrayLike, out: Array | None = None, *, alpha: float = 1.0) -> Array:
    """x where x > 0, else alpha (exp(x) - 1)."""
    return _forward(try_activation, _with("elu", alpha), x, out)


def elu_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, alpha: float = 1.0) -> Array:
    """dy where x > 0, else alpha exp(x) dy."""
    return _backward(try_activation, _with("elu", alpha), x, dy, out)


def hard_sigmoid(x: ArrayLike, out: Array | None = None, *, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """alpha x + beta, clamped to [0, 1]."""
    return _forward(try_activation, _with("hard_sigmoid", alpha, beta), x, out)


def hard_sigmoid_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, alpha: float = 1 / 6, beta: float = 0.5
) -> Array:
    """alpha dy strictly between the corners, else 0."""
    return _backward(try_activation, _with("hard_sigmoid", alpha, beta), x, dy, out)


def gelu(x: ArrayLike, out: Array | None = None, *, approximate: str = "none") -> Array:
    """x times the standard normal distribution function of x, or with "tanh" its usual approximation."""
    return _forward(try_activation, _gelu(approximate), x, out)


def gelu_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, approximate: str = "none"
) -> Array:
    """dy times the slope of the same form of gelu."""
    return _backward(try_activation, _gelu(approximate), x, dy, out)


def softmax(x: ArrayLike, out: Array | None = None, *, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along the axis."""
    return _forward(try_softmax, _along(axis, PLAIN), x, out)


def softmax_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, axis: int = -1, from_output: bool = False
) -> Array:
    """y (dy - sum(y dy)), where y = softmax(x) and the sum is along the axis."""
    form = FROM_OUTPUT if checks.flag("from_output", from_output) else PLAIN
    return _backward(try_softmax, _along(axis, form), x, dy, out)


def log_softmax(x: ArrayLike, out: Array | None = None, *, axis: int = -1) -> Array:
    """x - log(sum(exp(x))), with the sum along the axis."""
    return _forward(try_softmax, _along(axis, LOGARITHM), x, out)


def log_softmax_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, axis: int = -1) -> Array:
    """dy - softmax(x) sum(dy), with the sum along the axis."""
    return _backward(try_softmax, _along(axis, LOGARITHM), x, dy, out)
