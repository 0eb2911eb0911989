"""The layers in plain NumPy. In float64 they are the right answer; in float32 they are the NumPy peer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mklpack.bench.cases import Array, Arrays


def sigmoid(x: Array) -> Any:
    y = np.tanh(0.5 * x)  # NumPy's tanh is vectorised, and does not overflow
    y += 1
    y *= 0.5
    return y


def _softmax(x: Array) -> Any:
    y = np.exp(x - x.max(-1, keepdims=True))
    y /= y.sum(-1, keepdims=True)
    return y


def _log_softmax(x: Array) -> Any:
    y = x - x.max(-1, keepdims=True)
    y -= np.log(np.exp(y).sum(-1, keepdims=True))
    return y


ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
    "hard_sigmoid": lambda x: np.clip(x * (1 / 6) + 0.5, 0, 1),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
}


def activation_backward(name: str, x: Array, dy: Array) -> Any:
    """For float64 only: the element-wise slopes are central differences."""
    if name == "softmax":
        y = _softmax(x)
        return y * (dy - (y * dy).sum(-1, keepdims=True))
    if name == "log_softmax":
        return dy - _softmax(x) * dy.sum(-1, keepdims=True)
    step = 1e-7
    return dy * (ACTIVATIONS[name](x + step) - ACTIVATIONS[name](x - step)) / (2 * step)


def linear_backward(x: Array, weight: Array, dy: Array) -> Arrays:
    return {"dx": dy @ weight, "weight": dy.T @ x, "bias": dy.sum(0)}


BATCHNORM_EPS = 1e-5


def _by_channel(vector: Array, x: Array) -> Array:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def batchnorm(x: Array, weights: Arrays) -> Any:
    scale = weights["weight"] / np.sqrt(weights["running_var"] + BATCHNORM_EPS)
    y = x * _by_channel(scale, x)
    y += _by_channel(weights["bias"] - weights["running_mean"] * scale, x)
    return y


def batchnorm_training(x: Array, weights: Arrays, dy: Array) -> Arrays:
    others, count = (0, *range(2, x.ndim)), x.size // x.shape[1]
    unit = x - x.mean(others, keepdims=True)
    inverse_std = 1 / np.sqrt(np.square(unit).mean(others, keepdims=True) + BATCHNORM_EPS)
    unit *= inverse_std
    gamma = _by_channel(weights["weight"], x)
    y = unit * gamma
    y += _by_channel(weights["bias"], x)
    dgamma, dbeta = (dy * unit).sum(others), dy.sum(others)
    dx = dy - _by_channel(dbeta / count, x)
    dx -= unit * _by_channel(dgamma / count, x)
    dx *= gamma * inverse_std
    return {"y": y, "dx": dx, "weight": dgamma, "bias": dbeta}


# A cell takes the input's and the state's products with their biases, and h and c. It returns the next h
# and c, and a function from their gradients to those of its four arguments. A cell without a c passes it on.
Step = tuple[Any, Any, Callable[[Any, Any], tuple[Any, Any, Any, Any]]]


def _rnn(from_x: Array, from_h: Array, h: Array, c: Array) -> Step:
    new_h = np.tanh(from_x + from_h)

    def backward(dh: Array, dc: Array) -> tuple[Any, Any, Any, Any]:
        dsum = dh * (1 - new_h * new_h)
        return dsum, dsum, 0, dc

    return new_h, c, backward


def _lstm(from_x: Array, from_h: Array, h: Array, c: Array) -> Step:
    size, sums = h.shape[1], from_x + from_h
    gates = sigmoid(sums)  # i f g o; one call over all four costs less than two over three
    i, f, o = gates[:, :size], gates[:, size : 2 * size], gates[:, 3 * size :]
    g = np.tanh(sums[:, 2 * size : 3 * size])
    new_c = f * c + i * g
    squashed = np.tanh(new_c)

    def backward(dh: Array, dc: Array) -> tuple[Any, Any, Any, Any]:
        dc = dc + dh * o * (1 - squashed * squashed)
        dsum = np.hstack(
            [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)]
        )
        return dsum, dsum, 0, dc * f

    return o * squashed, new_c, backward


def _gru(from_x: Array, from_h: Array, h: Array, c: Array) -> Step:
    size = h.shape[1]
    gates = sigmoid(from_x[:, : 2 * size] + from_h[:, : 2 * size])  # r z n
    r, z, recalled = gates[:, :size], gates[:, size:], from_h[:, 2 * size :]
    n = np.tanh(from_x[:, 2 * size :] + r * recalled)

    def backward(dh: Array, dc: Array) -> tuple[Any, Any, Any, Any]:
        dn = dh * (1 - z) * (1 - n * n)
        dr, dz = dn * recalled * r * (1 - r), dh * (h - n) * z * (1 - z)
        return np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r]), dh * z, dc

    return n + z * (h - n), c, backward


class Recurrent:
    """One forward layer. It runs over the padding too."""

    def __init__(self, kind: str, weights: Arrays, layer: int = 0) -> None:
        self.cell = {"rnn": _rnn, "lstm": _lstm, "gru": _gru}[kind]
        self.w_x, self.w_h = (np.ascontiguousarray(weights[f"weight_{of}_l{layer}"].T) for of in ("ih", "hh"))
        self.b_x, self.b_h = weights[f"bias_ih_l{layer}"], weights[f"bias_hh_l{layer}"]

    def zeros(self, *leading: int) -> Array:
        return np.zeros((*leading, len(self.w_h)), self.w_h.dtype)

    def step(self, x: Array, h: Array, c: Array) -> Step:
        return self.cell(x @ self.w_x + self.b_x, h @ self.w_h + self.b_h, h, c)

    def forward(self, x: Array, tape: list[Any] | None = None) -> Array:
        steps, batch, inputs = x.shape
        from_x = x.reshape(-1, inputs) @ self.w_x
        from_x += self.b_x
        y, h, c = self.zeros(steps, batch), self.zeros(batch), self.zeros(batch)
        for t, rows in enumerate(from_x.reshape(steps, batch, -1)):
            h, c, backward = self.cell(rows, h @ self.w_h + self.b_h, h, c)
            y[t] = h
            if tape is not None:
                tape.append(backward)
        return y

    def train(self, x: Array, dy: Array, learning_rate: float) -> Arrays:
        steps, batch, inputs = x.shape
        tape: list[Any] = []
        y = self.forward(x, tape)
        d_x, d_h = np.empty((2, steps, batch, len(self.b_x)), x.dtype)
        dh, dc = self.zeros(batch), self.zeros(batch)
        for t in reversed(range(steps)):
            d_x[t], d_h[t], direct, dc = tape.pop()(dh + dy[t], dc)
            dh = d_h[t] @ self.w_h.T + direct
        earlier_h = np.concatenate([self.zeros(1, batch), y[:-1]]).reshape(steps * batch, -1)
        d_x, d_h = d_x.reshape(steps * batch, -1), d_h.reshape(steps * batch, -1)
        dx = (d_x @ self.w_x.T).reshape(x.shape)
        gradients = {
            "weight_ih_l0": x.reshape(-1, inputs).T @ d_x,
            "weight_hh_l0": earlier_h.T @ d_h,
            "bias_ih_l0": d_x.sum(0),
            "bias_hh_l0": d_h.sum(0),
        }
        for weight, gradient in zip(
            (self.w_x, self.w_h, self.b_x, self.b_h), gradients.values(), strict=True
        ):
            weight -= learning_rate * gradient
        return {"y": y, "dx": dx} | {name: gradient.T for name, gradient in gradients.items()}
