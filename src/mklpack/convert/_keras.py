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
from ._chain import Chain
from ._keras_activations import activation_of
from ._weights import Arrays, Description, build, reorder_gates

_RECURRENT = "SimpleRNN", "LSTM", "GRU", "RNN"  # the last is the base of the others
_CELLS = "SimpleRNNCell", "LSTMCell", "GRUCell", "StackedRNNCells"

_Layers = list[tuple[Description, Arrays]]  # in the order that they run


def from_keras(layer: Any) -> Any:
    """Make the layer that computes what a Keras 3 layer does, on a copy of its weights.

    Parameters
    ----------
    layer : keras.layers.Layer
        A built `SimpleRNN`, `LSTM` or `GRU`, one of their cells, an `RNN` of such cells, `Bidirectional`,
        `Dense`, `BatchNormalization`, or `TimeDistributed` around one of the last two. Activations may come
        from `keras.activations` or `keras.ops`, or be an `Activation`, `ReLU`, `LeakyReLU` or `ELU`.

    Returns
    -------
    RNN, LSTM, GRU, Chain, Linear or BatchNorm
        A recurrent layer is `batch_first`, and always returns every step and the state. Stacked cells that
        differ in kind, units or activations give a `Chain`.

    Raises
    ------
    ValueError
        - For a `merge_mode` other than `"concat"`, or unlike directions. Convert `forward_layer` and
          `backward_layer` on their own.
        - For `Dense(activation="softmax")`. Set `layer.activation = keras.activations.linear` first, and
          apply `mklpack.softmax` to the output.
        - For another activation that mklpack lacks, or a quantised `Dense`.

    Notes
    -----
    | In Keras | In mklpack |
    |---|---|
    | `return_sequences=False` | The final `h`, with its directions concatenated |
    | A mask of trailing padding | `lengths=`; `y` is zero in the padding |
    | `go_backwards=True` | `reverse=True, flip_output=True`: `y` has the last step first, as in Keras |
    | `RNN([cells])` | `num_layers`, or a `Chain` |
    | `Bidirectional(RNN([cells]))` | The same; the weights from one direction to the other are zeros |
    | `TimeDistributed` | `Linear` or `BatchNorm`, on all steps at once |
    | `stateful=True` | `layer.stream()` |
    | `center=False` | `bias=False` |

    Inference always matches Keras's. Where training would not, `forward` raises a `ValueError` that says why:

    - `dropout` or `recurrent_dropout`, whose masks differ from mklpack's;
    - stacked cells that are bidirectional, or of which only some have a bias;
    - a `Dense` under LoRA;
    - batch statistics with `renorm`, with `trainable=False`, or under `TimeDistributed`.

    To train such a layer in mklpack's way, make `type(layer)(**layer.options)`, with any dropout that you
    want, and load `layer.state_dict()` into it. Where Keras has one bias, `bias_ih` holds it and `bias_hh` is
    zero. Update only the first to take the same steps as Keras.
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
        found = read(layer)
        (_, last_options), _ = found[-1]
        if last_options.get("reverse"):  # those before it hand on their steps in the input's order
            last_options["flip_output"] = True
        reason = _training_difference(layer)
        layers = [build(cls, options | {"untrainable": reason}, arrays) for (cls, options), arrays in found]
        return layers[0] if len(layers) == 1 else Chain(layers)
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


def _single_cells(cell: Any) -> list[Any]:
    stacked = _kind(cell, _CELLS) == "StackedRNNCells"
    return [single for each in cell.cells for single in _single_cells(each)] if stacked else [cell]


def _recurrent(layer: Any) -> _Layers:
    """Return one stack, or one for each cell if they differ."""
    cells = _single_cells(layer if _kind(layer, (*_RECURRENT, *_CELLS)) in _CELLS else layer.cell)
    descriptions, weights = zip(*map(_cell, cells), strict=True)
    alike = all(description == descriptions[0] for description in descriptions)
    stacks: _Layers = []
    for indices in [range(len(cells))] if alike else [range(k, k + 1) for k in range(len(cells))]:
        (cls, options), bias = descriptions[indices[0]], any(cells[k].use_bias for k in indices)
        options |= {
            "input_size": weights[indices[0]]["weight_ih"].shape[1],
            "num_layers": len(indices),
            "bias": bias,
            "batch_first": True,
            "reverse": bool(getattr(layer, "go_backwards", False)),
        }
        arrays = {
            f"{name}_l{k - indices[0]}": array
            for k in indices
            for name, array in weights[k].items()
            if bias or name.startswith("weight")
        }
        stacks.append(((cls, options), arrays))
    return stacks


def _bidirectional(layer: Any) -> _Layers:
    if layer.merge_mode != "concat":
        raise ValueError(
            f'merge_mode must be "concat", got {layer.merge_mode!r}; '
            "convert its forward_layer and backward_layer, and merge their outputs"
        )
    forward, backward = _recurrent(layer.forward_layer), _recurrent(layer.backward_layer)
    twins = [(cls, options | {"reverse": True}) for (cls, options), _ in forward if not options["reverse"]]
    if twins != [description for description, _ in backward]:
        raise ValueError(
            "its backward_layer must be its forward_layer's twin, going backwards; convert each on its own"
        )
    for index, ((_, options), arrays) in enumerate(forward):
        arrays |= {f"{name}_reverse": array for name, array in backward[index][1].items()}
        # Ours read both directions of the layer below, Keras's their own.
        for k in range(0 if index else 1, options["num_layers"]):
            size = arrays[f"weight_ih_l{k}"].shape[1]
            for name, padding in (f"weight_ih_l{k}", (0, size)), (f"weight_ih_l{k}_reverse", (size, 0)):
                arrays[name] = np.pad(arrays[name], [(0, 0), padding])
        options |= {"bidirectional": True, "input_size": arrays["weight_ih_l0"].shape[1]}
    return forward


def _time_distributed(layer: Any) -> _Layers:
    readers = {"Dense": _dense, "BatchNormalization": _batch_norm, "TimeDistributed": _time_distributed}
    [((cls, options), arrays)] = readers[_kind(layer.layer, readers)](layer.layer)
    if options.get("axis", -1) > 0:
        options["axis"] += 1
    return [((cls, options), arrays)]


def _dense(layer: Any) -> _Layers:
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
    return [((Linear, options), arrays)]


def _batch_norm(layer: Any) -> _Layers:
    mean = _array(layer.moving_mean)
    arrays = {
        "running_mean": mean,
        "running_var": _array(layer.moving_variance),
        "num_batches_tracked": np.array(0),
    }
    affine = bool(layer.scale or layer.center)
    if affine:
        arrays["weight"] = _array(layer.gamma) if layer.scale else np.ones_like(mean)
    if layer.center:
        arrays["bias"] = _array(layer.beta)
    options = {
        "num_features": len(mean),
        "eps": layer.epsilon,
        "momentum": 1 - layer.momentum,  # Keras weights the old statistic
        "affine": affine,
        "axis": layer.axis,
        "fix_gamma": affine and not layer.scale,
        "bias": bool(layer.center) or not affine,
        "unbiased_running_var": False,
    }
    return [((BatchNorm, options), arrays)]


def _training_difference(layer: Any) -> str | None:
    """Return something that Keras does in training this layer, and its counterpart here does not."""
    layers = require("keras", extra="keras").layers
    if isinstance(layer, layers.Bidirectional):
        if len(_single_cells(layer.forward_layer.cell)) > 1:
            return "Keras's stacked cells read their own direction alone, and these would learn to read both"
        return _training_difference(layer.forward_layer) or _training_difference(layer.backward_layer)
    if isinstance(layer, layers.TimeDistributed):
        if isinstance(layer.layer, layers.BatchNormalization) and layer.layer.trainable:
            return "Keras takes each step's statistics on their own, and this would take those of all steps"
        return _training_difference(layer.layer)
    if isinstance(layer, layers.RNN):
        return _training_difference(layer.cell)
    if isinstance(layer, layers.BatchNormalization):
        if not layer.trainable:
            return "with trainable=False Keras keeps to the running statistics, as use_global_stats=True does"
        return "Keras applies batch renormalisation" if getattr(layer, "renorm", False) else None
    if isinstance(layer, layers.Dense):
        return "Keras trains only its LoRA factors" if layer.lora_enabled else None

    cells = _single_cells(layer)
    for cell in cells:
        for name in "dropout", "recurrent_dropout":
            if rate := getattr(cell, name):
                return f"Keras applies {name}={rate}, with masks unlike those of mklpack's {name}"
    if (
        len({bool(cell.use_bias) for cell in cells}) > 1
        and len({(type(cell), cell.units) for cell in cells}) == 1
    ):
        return "some of Keras's cells have use_bias=False, and these would learn a bias"
    return None
