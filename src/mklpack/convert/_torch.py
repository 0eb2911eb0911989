"""PyTorch's modules and state dicts, whose names, shapes and gate order are already ours."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base.arrays import Array, as_array
from .._base.backends import surviving
from .._base.extras import require
from ..batchnorm import BatchNorm
from ..linear import Linear
from ..recurrent import GRU, LSTM, RNN
from ._hooks import evaluation_weights
from ._reparametrised import combined
from ._weights import Arrays, Description, build

_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_BATCH_NORM_WEIGHTS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_QUANTISED_NAMES = ("_packed_", "_all_weight_values", "zero_point", "weight_fake_quant")
_KINDS = "an RNN, LSTM or GRU, one of their cells, a Linear or a batch norm"


def from_torch(module_or_state_dict: Any, *, prefix: str = "", **options: Any) -> Any:
    """Make the layer that computes what a PyTorch module does, on a copy of its weights.

    Parameters
    ----------
    module_or_state_dict : torch.nn.Module or mapping
        One of these, or its state dict, as tensors or as arrays, which need no PyTorch:

        - `nn.RNN`, `nn.LSTM` or `nn.GRU`, or those of `mklpack.torch` with all their options.
        - `nn.RNNCell`, `nn.LSTMCell` or `nn.GRUCell`, which becomes a stack of one layer. A call of the cell
          is `layer.stream(batch).step(x)`.
        - `nn.Linear`.
        - `nn.BatchNorm1d`, `2d` or `3d`, with running statistics.

        For a TorchScript model, pass its `state_dict()`. Half-precision weights become float32.
    prefix : str
        Picks one module out of a larger model, as in `"encoder.lstm."`.
    **options
        Passed to the layer's constructor, in place of what the module says. A state dict gives only the kind
        and the sizes. So it needs `batch_first` for an RNN, LSTM or GRU, and `nonlinearity` for a plain RNN
        or its cell. Pass `dropout`, `eps` and `momentum` too, if they were not the defaults.

    Returns
    -------
    RNN, LSTM, GRU, Linear or BatchNorm

    Notes
    -----
    | If the module has | The module gives | Its state dict gives |
    |---|---|---|
    | Pruning, weight norm or spectral norm | The numbers of `eval()` | The same |
    | Another parametrization | The numbers of `eval()` | `ValueError` |
    | Weight drop, as `weight_hh_l0_raw` | The raw weights, with a warning | The raw weights |
    | An edited `_flat_weights` list | The module's numbers | The parameters |
    | Any other forward hook | `TypeError` | The layer without it |
    | A `__call__`, `forward` or `permute_hidden` of your own | `TypeError` | The layer without it |
    | PyTorch's quantisation | `TypeError`: convert the float model, and call `quantize` | `ValueError` |

    A state dict does not show a parametrization without state that is stacked on weight norm or spectral
    norm. Nor does it show the `dim` of spectral norm on a square weight, which is guessed. For those, pass
    the module.
    """
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {type(prefix).__name__}")
    if isinstance(module_or_state_dict, Mapping):
        arrays = _select(module_or_state_dict, prefix)
        recorded: dict[str, Any] = {}
    else:
        arrays, recorded = _read_module(module_or_state_dict, prefix)
    if "weight_hh" in arrays:  # a cell, which has no axis of time
        arrays = {f"{name}_l0": array for name, array in arrays.items()}
        recorded["batch_first"] = False
    if "running_mean" in arrays:
        arrays.setdefault("num_batches_tracked", np.array(0))  # absent before PyTorch 0.4.1

    cls, sizes = _describe_arrays(arrays)
    options = {**sizes, **recorded, **options}
    needed = {"nonlinearity": '"tanh" or "relu"'} if cls is RNN else {}
    if cls in (RNN, LSTM, GRU):
        needed["batch_first"] = "True or False"
    if missing := [f"{name}={values}" for name, values in needed.items() if name not in options]:
        raise ValueError(
            f"a state dict does not record how its module was made: pass {', and '.join(missing)}"
        )
    return build(cls, options, arrays)


def _recurrent_options(module: Any) -> dict[str, Any]:
    """Return the options that match an `nn.RNN`, `nn.LSTM` or `nn.GRU`."""
    names = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")
    options = {name: getattr(module, name) for name in names}
    options["bidirectional"] = bool(module.bidirectional)  # PyTorch takes any truth value
    if module.mode == "LSTM":
        return {**options, "proj_size": module.proj_size}
    if module.mode == "GRU":
        return options
    return {**options, "nonlinearity": module.mode.removeprefix("RNN_").lower()}  # what it goes by


def _is_patched(module: Any) -> bool:
    """Tell whether a step of a call was written outside PyTorch and mklpack, wherever it has been put."""
    for name in "__call__", "_call_impl", "forward", "permute_hidden":
        for step in getattr(type(module), name, None), vars(module).get(name):
            function = getattr(step, "func", step)  # `accelerate` puts a partial there
            # By its globals, since a wrapper copies the `__module__` of what it wraps.
            home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
            if step is not None and not home.startswith(("torch.nn.modules.", "mklpack.")):
                return True
    return False


def is_quantised(module: Any) -> bool:
    """Tell whether a module is one of those that PyTorch's quantisation puts in a model."""
    return type(module).__module__.startswith("torch.ao.nn.quantized.")


def _read_module(model: Any, prefix: str) -> tuple[Arrays, dict[str, Any]]:
    """Return a module's weights, and the options that they do not show."""
    torch = require("torch", extra="torch")
    nn = torch.nn
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"module_or_state_dict must be a torch.nn.Module or a mapping, got {type(model).__name__}"
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module hides its classes; pass its state_dict(), with prefix=")
    try:
        module = model.get_submodule(prefix.removesuffix("."))
    except AttributeError as error:
        raise ValueError(f"prefix {prefix!r} names no submodule: {error}") from None

    kind = type(module).__name__
    options: dict[str, Any] = {}
    if isinstance(module, nn.RNNBase):
        names, options = module._flat_weights_names, _recurrent_options(module)
    elif any(cls.__module__ == "mklpack.torch._layers" for cls in type(module).__mro__):
        names, options = module._names, module.options
        options["backend"] = options["backend"] and surviving(options["backend"])
    elif isinstance(module, nn.RNNCell):
        names, options = _CELL_WEIGHTS, {"nonlinearity": module.nonlinearity}
    elif isinstance(module, (nn.LSTMCell, nn.GRUCell)):
        names = _CELL_WEIGHTS
    elif isinstance(module, nn.Linear):
        names = ("weight", "bias")
    elif isinstance(module, nn.modules.batchnorm._BatchNorm):
        if module.running_mean is None:
            raise ValueError(f"this {kind} has no running statistics (track_running_stats=False)")
        names, options = _BATCH_NORM_WEIGHTS, {"eps": module.eps, "momentum": module.momentum}
    elif is_quantised(module):
        raise TypeError(
            f"this {kind} is quantised; convert the float module and call quantize() on the result"
        )
    else:
        raise TypeError(f"from_torch converts {_KINDS}, got {kind}; prefix= picks one out of a model")
    if _is_patched(module):
        raise TypeError(
            f"{kind} has its own __call__, forward or permute_hidden; "
            "to take only its weights, pass its state_dict()"
        )

    parent = model.get_submodule(prefix.removesuffix(".").rpartition(".")[0])
    tensors, doubts = evaluation_weights(module, names, parent)
    for doubt in doubts:
        warnings.warn(f"the layer may not compute what this {kind} does: {doubt}", stacklevel=3)
    return {name: _to_array(name, tensor) for name, tensor in tensors.items()}, options


def _select(state_dict: Mapping[str, Any], prefix: str) -> Arrays:
    """Return the arrays of the one layer under `prefix`."""
    if any(str(key).startswith(f"{prefix}.") for key in state_dict):
        prefix += "."
    chosen = {
        str(key).removeprefix(prefix): value
        for key, value in state_dict.items()
        if str(key).startswith(prefix)
    }
    for name, value in chosen.items():
        if name.startswith(_QUANTISED_NAMES) or getattr(value, "is_quantized", False):
            raise ValueError(
                f"this state dict is quantised, as {prefix + name!r} shows; "
                "convert the float model's and call quantize() on the result"
            )
    if not chosen or any("." in name and not name.startswith("parametrizations.") for name in chosen):
        prefixes = list(dict.fromkeys("".join(str(key).rpartition(".")[:2]) for key in state_dict))
        raise ValueError(f"prefix {prefix!r} does not select one layer; the state dict has {prefixes}")
    if inner := [prefix + name for name, value in chosen.items() if isinstance(value, Mapping)]:
        raise ValueError(f"this looks like a checkpoint; pass the state dict in it, one of {inner}")
    if prefix.split(".")[-2:] == ["module", ""]:  # a weight-drop wrapper may keep the true weights itself
        raw = re.compile(re.escape(prefix.removesuffix("module.")) + r"(\w+_raw)")
        chosen |= {found[1]: value for key, value in state_dict.items() if (found := raw.fullmatch(str(key)))}
    return combined({name: _to_array(prefix + name, value) for name, value in chosen.items()})


def _to_array(name: str, value: Any) -> Array:
    if getattr(value, "is_meta", False):
        raise ValueError("the weights are on the meta device, and have no values")
    return as_array(name, value)


def _describe_arrays(arrays: Arrays) -> Description:
    """Work out a layer's kind and sizes from its weights. The layer checks the rest against them."""

    def shape(name: str, axes: int) -> tuple[int, ...]:
        if name not in arrays or arrays[name].ndim != axes:
            found = {key: array.shape for key, array in arrays.items()}
            raise ValueError(f"expected the weights of {_KINDS}, with a {axes}-axis {name!r}; got {found}")
        return tuple(arrays[name].shape)

    if "running_mean" in arrays:
        (features,) = shape("running_mean", 1)
        affine = "weight" in arrays
        return BatchNorm, {"num_features": features, "affine": affine, "bias": "bias" in arrays or not affine}
    if "weight_hh_l0" not in arrays:
        outputs, inputs = shape("weight", 2)
        return Linear, {"in_features": inputs, "out_features": outputs, "bias": "bias" in arrays}

    rows, hidden = shape("weight_hh_l0", 2)
    options = {
        "input_size": shape("weight_ih_l0", 2)[1] if "weight_ih_l0" in arrays else None,
        "num_layers": sum(f"weight_hh_l{k}" in arrays for k in range(len(arrays))),
        "bias": "bias_ih_l0" in arrays,
        "bidirectional": "weight_hh_l0_reverse" in arrays,
    }
    for option, name in (("layer_norm", "gain_hh_l0"), ("peepholes", "weight_peephole_l0")):
        if name in arrays:
            options[option] = True
    if "initial_h" in arrays:
        options["initial_states"] = shape("initial_h", 3)[1]
    if "weight_hr_l0" in arrays:
        options["proj_size"], hidden = shape("weight_hr_l0", 2)
    cls = {hidden: RNN, 3 * hidden: GRU, 4 * hidden: LSTM}.get(rows)
    if cls is None:
        raise ValueError(f"weight_hh_l0 must have 1, 3 or 4 times {hidden} rows, got {rows}")
    return cls, {**options, "hidden_size": hidden}
