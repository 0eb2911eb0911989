"""Keras 3 layers: batch first, kernels transposed, and one bias where PyTorch has two."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from .._base.arrays import Array
from .._base.extras import require
from ..batchnorm import BatchNorm
from ..linear import Linear
from ..recurrent import GRU, LSTM, RNN
from ._keras_activations import activation_of
from ._weights import Arrays, Description, build, reorder_gates

_RECURRENT = "SimpleRNN", "LSTM", "GRU", "RNN"  # the last is the base of the others
_CELLS = "SimpleRNNCell", "LSTMCell", "GRUCell"


def from_keras(layer: Any) -> Any:
    """Return the layer that computes what a built Keras layer does, on a copy of its weights.

    Takes `SimpleRNN`, `LSTM`, `GRU`, their cells, an `RNN` of one such cell or of several alike,
    `Bidirectional`, `Dense`, `BatchNormalization`, and `TimeDistributed` around the last two. A recurrent
    result is `batch_first` and returns every step and the state. With `go_backwards` its steps come in
    the order of the input, where Keras reverses them. Keras's dropout is not carried over.
    """
    readers = {
        **dict.fromkeys((*_RECURRENT, *_CELLS), _recurrent),
        "Bidirectional": _bidirectional,
        "Dense": _dense,
        "BatchNormalization": _batch_norm,
        "TimeDistributed": _time_distributed,
    }
    read = readers[_kind(layer, readers)]
    try:
        if not layer.built:
            raise ValueError("it has no weights yet; build it or call it first")
        (cls, options), arrays = read(layer)
        return build(cls, options, arrays)
    except ValueError as error:
        raise ValueError(f"cannot convert Keras layer {layer.name!r}: {error}") from error


def _kind(layer: Any, kinds: Collection[str]) -> str:
    """Return which of Keras's classes `layer` computes as."""
    layers = require("keras", extra="keras").layers
    for kind in kinds:
        if isinstance(layer, cls := getattr(layers, kind)):
            for method in "call", "inner_loop", "get_initial_state":
                if hasattr(cls, method) and getattr(type(layer), method) is not getattr(cls, method):
                    raise TypeError(
                        f"{type(layer).__name__} has its own {method}, which from_keras cannot follow"
                    )
            return kind
    raise TypeError(f"layer must be one of Keras's {', '.join(kinds)}; got {type(layer).__name__}")


def _array(variable: Any) -> Array:
    array = np.asarray(require("keras", extra="keras").ops.convert_to_numpy(variable))
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def _cell(cell: Any) -> tuple[Description, Arrays]:
    """Return the options that the layers of a stack must share, and the arrays without a layer's suffix."""
    kind = _kind(cell, _CELLS)
    arrays = {"weight_ih": _array(cell.kernel).T, "weight_hh": _array(cell.recurrent_kernel).T}
    # (2, 3H) in a GRU with reset_after, else one vector
    bias = _array(cell.bias) if cell.use_bias else np.zeros_like(arrays["weight_hh"][:, 0])
    arrays["bias_ih"], arrays["bias_hh"] = bias if bias.ndim == 2 else (bias, np.zeros_like(bias))
    options, candidate = {"hidden_size": cell.units}, activation_of(cell.activation)
    if kind == "SimpleRNNCell":
        return (RNN, options | {"nonlinearity": candidate}), arrays
    gate = activation_of(cell.recurrent_activation)
    if kind == "LSTMCell":
        return (LSTM, options | {"activations": (gate, candidate, candidate)}), arrays
    options |= {"activations": (gate, candidate), "reset_after": bool(cell.reset_after)}
    return (GRU, options), {name: reorder_gates(array, "zrn", "rzn") for name, array in arrays.items()}


def _recurrent(layer: Any) -> tuple[Description, Arrays]:
    cell = layer if _kind(layer, (*_RECURRENT, *_CELLS)) in _CELLS else layer.cell
    cells = [cell] if _kind(cell, (*_CELLS, "StackedRNNCells")) in _CELLS else list(cell.cells)
    descriptions, weights = zip(*map(_cell, cells), strict=True)
    if any(description != descriptions[0] for description in descriptions):
        raise ValueError(
            "its cells differ in kind, units or activations, which the layers of one stack share; "
            "convert each of its cell.cells, and run them in turn"
        )
    (cls, options), bias = descriptions[0], any(cell.use_bias for cell in cells)
    options |= {
        "input_size": weights[0]["weight_ih"].shape[1],
        "num_layers": len(cells),
        "bias": bias,
        "batch_first": True,
        "reverse": bool(getattr(layer, "go_backwards", False)),
    }
    return (cls, options), {
        f"{name}_l{k}": array
        for k, arrays in enumerate(weights)
        for name, array in arrays.items()
        if bias or name.startswith("weight")
    }


def _bidirectional(layer: Any) -> tuple[Description, Arrays]:
    if layer.merge_mode != "concat":
        raise ValueError(
            f'merge_mode must be "concat", got {layer.merge_mode!r}; '
            "convert its forward_layer and backward_layer, and merge their outputs"
        )
    (cls, options), arrays = _recurrent(layer.forward_layer)
    backward, backward_arrays = _recurrent(layer.backward_layer)
    if options["reverse"] or backward != (cls, {**options, "reverse": True}):
        raise ValueError(
            "its backward_layer must be its forward_layer's twin, going backwards; convert each on its own"
        )
    arrays |= {f"{name}_reverse": array for name, array in backward_arrays.items()}
    size = options["hidden_size"]
    # Ours read both directions of the layer below, Keras's their own.
    for k in range(1, options["num_layers"]):
        for name, padding in (f"weight_ih_l{k}", (0, size)), (f"weight_ih_l{k}_reverse", (size, 0)):
            arrays[name] = np.pad(arrays[name], [(0, 0), padding])
    return (cls, {**options, "bidirectional": True}), arrays


def _time_distributed(layer: Any) -> tuple[Description, Arrays]:
    if _kind(layer.layer, ("Dense", "BatchNormalization")) == "Dense":
        return _dense(layer.layer)
    (cls, options), arrays = _batch_norm(layer.layer)
    return (cls, options | {"axis": options["axis"] + (options["axis"] > 0)}), arrays


def _dense(layer: Any) -> tuple[Description, Arrays]:
    if layer.quantization_mode is not None:
        raise ValueError("it is quantised; convert the float layer and call quantize() on the result")
    arrays = {"weight": _array(layer.kernel).T}
    if layer.use_bias:
        arrays["bias"] = _array(layer.bias)
    activation = activation_of(layer.activation)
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
