"""Keras 3 layers: batch first, kernels transposed, and one bias where PyTorch has two."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base.arrays import Array
from .._base.extras import require
from ..batchnorm import BatchNorm
from ..linear import Linear
from ..recurrent import GRU, LSTM, RNN
from ._weights import Arrays, Description, build, reorder_gates

# Keras's name -> ours.
_ALIKE = ("relu", "tanh", "sigmoid", "hard_sigmoid", "silu", "softplus", "elu", "gelu")
_ACTIVATIONS: dict[str, Any] = {
    **{name: name for name in _ALIKE},
    "linear": "identity",
    "leaky_relu": ("leaky_relu", {"alpha": 0.2}),
}


def from_keras(layer: Any) -> Any:
    """Return the layer that computes what a built Keras layer does, on a copy of its weights.

    Takes `SimpleRNN`, `LSTM`, `GRU`, `Bidirectional`, `Dense` and `BatchNormalization`. A recurrent
    result is `batch_first` and returns every step and the state. With `go_backwards` its steps come in
    the order of the input, where Keras reverses them. Keras's dropout is not carried over.
    """
    layers = require("keras", extra="keras").layers
    readers = {
        layers.SimpleRNN: _recurrent,
        layers.LSTM: _recurrent,
        layers.GRU: _recurrent,
        layers.Bidirectional: _bidirectional,
        layers.Dense: _dense,
        layers.BatchNormalization: _batch_norm,
    }
    kind = _kind(layer, list(readers))
    try:
        if not layer.built:
            raise ValueError("it has no weights yet; build it or call it first")
        (cls, options), arrays = readers[kind](layer)
        return build(cls, options, arrays)
    except ValueError as error:
        raise ValueError(f"cannot convert Keras layer {layer.name!r}: {error}") from error


def _kind(layer: Any, kinds: list[Any]) -> Any:
    """Return which of Keras's classes `layer` computes as."""
    for kind in kinds:
        if isinstance(layer, kind):
            if type(layer).call is not kind.call:
                raise TypeError(f"{type(layer).__name__} has its own call, which from_keras cannot follow")
            return kind
    names = ", ".join(kind.__name__ for kind in kinds)
    raise TypeError(f"layer must be one of Keras's {names}; got {type(layer).__name__}")


def _array(variable: Any) -> Array:
    array = np.asarray(require("keras", extra="keras").ops.convert_to_numpy(variable))
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def _activation(function: Any) -> Any:
    activations = require("keras", extra="keras").activations
    for name, ours in _ACTIVATIONS.items():
        if function is getattr(activations, name):
            return ours
    name = getattr(function, "__name__", type(function).__name__)
    if function in (activations.softmax, activations.log_softmax):
        raise ValueError(
            f"a layer's activation must be element-wise, and {name} is not; "
            f"set its activation to keras.activations.linear, and apply mklpack.{name} to the output"
        )
    raise ValueError(f"its activation is {name}, and mklpack has only Keras's {', '.join(_ACTIVATIONS)}")


def _recurrent(layer: Any, suffix: str = "") -> tuple[Description, Arrays]:
    layers = require("keras", extra="keras").layers
    kind = _kind(layer, [layers.SimpleRNN, layers.LSTM, layers.GRU])
    cell = layer.cell
    arrays = {"weight_ih": _array(cell.kernel).T, "weight_hh": _array(cell.recurrent_kernel).T}
    if cell.use_bias:
        bias = _array(cell.bias)  # (2, 3H) in a GRU with reset_after, else one vector
        arrays["bias_ih"], arrays["bias_hh"] = bias if bias.ndim == 2 else (bias, np.zeros_like(bias))
    options = {
        "input_size": arrays["weight_ih"].shape[1],
        "hidden_size": cell.units,
        "bias": bool(cell.use_bias),
        "batch_first": True,
        "reverse": bool(layer.go_backwards),
    }

    candidate = _activation(cell.activation)
    description: Description
    if kind is layers.SimpleRNN:
        description = RNN, {**options, "nonlinearity": candidate}
    elif kind is layers.LSTM:
        activations = (_activation(cell.recurrent_activation), candidate, candidate)
        description = LSTM, {**options, "activations": activations}
    else:
        options["reset_after"] = bool(cell.reset_after)
        description = GRU, {**options, "activations": (_activation(cell.recurrent_activation), candidate)}
        arrays = {name: reorder_gates(array, "zrn", "rzn") for name, array in arrays.items()}
    return description, {f"{name}_l0{suffix}": array for name, array in arrays.items()}


def _bidirectional(layer: Any) -> tuple[Description, Arrays]:
    if layer.merge_mode != "concat":
        raise ValueError(
            f'merge_mode must be "concat", got {layer.merge_mode!r}; '
            "convert its forward_layer and backward_layer, and merge their outputs"
        )
    (cls, options), arrays = _recurrent(layer.forward_layer)
    backward, backward_arrays = _recurrent(layer.backward_layer, "_reverse")
    if options["reverse"] or backward != (cls, {**options, "reverse": True}):
        raise ValueError(
            "its backward_layer must be its forward_layer's twin, going backwards; convert each on its own"
        )
    return (cls, {**options, "bidirectional": True}), arrays | backward_arrays


def _dense(layer: Any) -> tuple[Description, Arrays]:
    if layer.quantization_mode is not None:
        raise ValueError("it is quantised; convert the float layer and call quantize() on the result")
    arrays = {"weight": _array(layer.kernel).T}
    if layer.use_bias:
        arrays["bias"] = _array(layer.bias)
    activation = _activation(layer.activation)
    options = {
        "in_features": arrays["weight"].shape[1],
        "out_features": layer.units,
        "bias": bool(layer.use_bias),
        "activation": None if activation == "identity" else activation,
    }
    return (Linear, options), arrays


def _batch_norm(layer: Any) -> tuple[Description, Arrays]:
    mean = _array(layer.moving_mean)
    arrays = {
        "running_mean": mean,
        "running_var": _array(layer.moving_variance),
        "num_batches_tracked": np.array(0),
    }
    affine = bool(layer.scale or layer.center)
    if affine:
        arrays["weight"] = _array(layer.gamma) if layer.scale else np.ones_like(mean)
        arrays["bias"] = _array(layer.beta) if layer.center else np.zeros_like(mean)
    options = {
        "num_features": len(mean),
        "eps": layer.epsilon,
        "momentum": 1 - layer.momentum,  # Keras weights the old statistic
        "affine": affine,
        "axis": layer.axis,
        "fix_gamma": affine and not layer.scale,
        "unbiased_running_var": False,
    }
    return (BatchNorm, options), arrays
