"""The activations and their gradients, on the default backend.

Each takes an array of any shape. Float64 stays float64, other real types give float32, and `dy` is converted
to match `x`. `out` must be writable and have the result's exact shape and dtype; it may be `x` or `dy`, or
overlap them. NaN in `x` gives NaN, in values and in gradients, with no warning.

The defaults are PyTorch's. In float32, against float64:

- An element-wise value is within 4 ulp. For `gelu` and `hard_sigmoid` that is 4 ulp of max(1, |y|), so their
  small values have few correct digits. A subnormal result may be zero.
- An element-wise slope is within 2e-6 of max(1, |slope|).
- The softmaxes and their gradients are within 2e-5 of max(1, the largest value).

`tools/sweep_activations.py` measures these errors over every float32 value. On the `native` backend, an
element's bits depend neither on its place in the array nor on the thread count.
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
    """Return `max(x, 0)`.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    """
    return _forward(try_activation, _RELU, x, out)


def relu_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """Return the gradient of `relu`: `dy` where `x > 0`, and elsewhere 0, even for an infinite `dy`.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
        Passing the output as `x` gives the same result.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    """
    return _backward(try_activation, _RELU, x, dy, out)


def tanh(x: ArrayLike, out: Array | None = None) -> Array:
    """Return the hyperbolic tangent of `x`.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    """
    return _forward(try_activation, _TANH, x, out)


def tanh_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, from_output: bool = False
) -> Array:
    """Return the gradient of `tanh`: `dy * (1 - tanh(x)**2)`.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    from_output : bool
        Whether `x` is the output in place of the input, which saves computing that again.
    """
    return _backward(_slope(from_output), _TANH, x, dy, out)


def sqrt(x: ArrayLike, out: Array | None = None) -> Array:
    """Return the square root of `x`, which is NaN below zero.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    """
    return _forward(try_activation, _SQRT, x, out)


def sqrt_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """Return the gradient of `sqrt`: `dy / (2 * sqrt(x))`. The slope at zero is inf.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    """
    return _backward(try_activation, _SQRT, x, dy, out)


def abs(x: ArrayLike, out: Array | None = None) -> Array:
    """Return the absolute value of `x`.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    """
    return _forward(try_activation, _ABS, x, out)


def abs_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """Return the gradient of `abs`: `dy * sign(x)`. The slope at zero is 0.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    """
    return _backward(try_activation, _ABS, x, dy, out)


def sigmoid(x: ArrayLike, out: Array | None = None) -> Array:
    """Return `1 / (1 + exp(-x))`.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    """
    return _forward(try_activation, _SIGMOID, x, out)


def sigmoid_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, from_output: bool = False
) -> Array:
    """Return the gradient of `sigmoid`: `dy * s * (1 - s)`, where `s = sigmoid(x)`.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    from_output : bool
        Whether `x` is the output in place of the input, which saves computing that again.
    """
    return _backward(_slope(from_output), _SIGMOID, x, dy, out)


def silu(x: ArrayLike, out: Array | None = None) -> Array:
    """Return `x * sigmoid(x)`, also called swish. It is 0 at -inf.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    """
    return _forward(try_activation, _SILU, x, out)


def silu_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """Return the gradient of `silu`: `dy * s * (1 + x * (1 - s))`, where `s = sigmoid(x)`.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    """
    return _backward(try_activation, _SILU, x, dy, out)


def softplus(x: ArrayLike, out: Array | None = None) -> Array:
    """Return `log(1 + exp(x))`, without overflow.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    """
    return _forward(try_activation, _SOFTPLUS, x, out)


def softplus_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None) -> Array:
    """Return the gradient of `softplus`: `dy * sigmoid(x)`.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    """
    return _backward(try_activation, _SOFTPLUS, x, dy, out)


def leaky_relu(x: ArrayLike, out: Array | None = None, *, alpha: float = 0.01) -> Array:
    """Return `x` where `x > 0`, and elsewhere `alpha * x`.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    alpha : float
        The slope below zero. That of Keras's `leaky_relu` function is 0.2.
    """
    return _forward(try_activation, _with("leaky_relu", alpha), x, out)


def leaky_relu_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, alpha: float = 0.01
) -> Array:
    """Return the gradient of `leaky_relu`: `dy` where `x > 0`, and elsewhere `alpha * dy`.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    alpha : float
        The slope below zero.
    """
    return _backward(try_activation, _with("leaky_relu", alpha), x, dy, out)


def elu(x: ArrayLike, out: Array | None = None, *, alpha: float = 1.0) -> Array:
    """Return `x` where `x > 0`, and elsewhere `alpha * (exp(x) - 1)`.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    alpha : float
        The output tends to `-alpha` far below zero.
    """
    return _forward(try_activation, _with("elu", alpha), x, out)


def elu_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, alpha: float = 1.0) -> Array:
    """Return the gradient of `elu`: `dy` where `x > 0`, and elsewhere `alpha * exp(x) * dy`.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    alpha : float
        The output tends to `-alpha` far below zero.
    """
    return _backward(try_activation, _with("elu", alpha), x, dy, out)


def hard_sigmoid(x: ArrayLike, out: Array | None = None, *, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """Return `alpha * x + beta`, clamped to the range from 0 to 1.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    alpha, beta : float
        The slope and the value at zero. ONNX's and Keras 2's `alpha` is 0.2.
    """
    return _forward(try_activation, _with("hard_sigmoid", alpha, beta), x, out)


def hard_sigmoid_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, alpha: float = 1 / 6, beta: float = 0.5
) -> Array:
    """Return the gradient of `hard_sigmoid`: `alpha * dy` strictly between the corners, and elsewhere 0.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    alpha, beta : float
        As they were for `hard_sigmoid`.
    """
    return _backward(try_activation, _with("hard_sigmoid", alpha, beta), x, dy, out)


def gelu(x: ArrayLike, out: Array | None = None, *, approximate: str = "none") -> Array:
    """Return `x` times the standard normal distribution function of `x`. It is 0 at -inf.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    approximate : {"none", "tanh"}
        `"tanh"` is the form `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`.
    """
    return _forward(try_activation, _gelu(approximate), x, out)


def gelu_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, approximate: str = "none"
) -> Array:
    """Return the gradient of `gelu`: `dy` times its slope.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    approximate : {"none", "tanh"}
        As it was for `gelu`.
    """
    return _backward(try_activation, _gelu(approximate), x, dy, out)


def softmax(x: ArrayLike, out: Array | None = None, *, axis: int = -1) -> Array:
    """Return `exp(x) / sum(exp(x))`, along an axis.

    An entry of -inf is masked. A line that is all -inf, or holds inf or NaN, gives NaN throughout.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    axis : int
        The axis of the sum.
    """
    return _forward(try_softmax, _along(axis, PLAIN), x, out)


def softmax_backward(
    x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, axis: int = -1, from_output: bool = False
) -> Array:
    """Return the gradient of `softmax`: `y * (dy - sum(y * dy))`, where `y = softmax(x)`.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    axis : int
        The axis of the sum.
    from_output : bool
        Whether `x` is the output in place of the input, which saves computing that again.
    """
    form = FROM_OUTPUT if checks.flag("from_output", from_output) else PLAIN
    return _backward(try_softmax, _along(axis, form), x, dy, out)


def log_softmax(x: ArrayLike, out: Array | None = None, *, axis: int = -1) -> Array:
    """Return `x - log(sum(exp(x)))`, along an axis.

    An entry of -inf is masked. A line that is all -inf, or holds inf or NaN, gives NaN throughout.

    Parameters
    ----------
    x : array_like
        Of any shape, which the result has too.
    out : ndarray, optional
        Receives the result. It may be `x`.
    axis : int
        The axis of the sum.
    """
    return _forward(try_softmax, _along(axis, LOGARITHM), x, out)


def log_softmax_backward(x: ArrayLike, dy: ArrayLike, out: Array | None = None, *, axis: int = -1) -> Array:
    """Return the gradient of `log_softmax`: `dy - softmax(x) * sum(dy)`.

    Parameters
    ----------
    x, dy : array_like
        The function's input, and the gradient of its output. Both have the result's shape.
        Passing the output as `x` gives the same result.
    out : ndarray, optional
        Receives the result. It may be `x` or `dy`.
    axis : int
        The axis of the sum.
    """
    return _backward(try_softmax, _along(axis, LOGARITHM), x, dy, out)
