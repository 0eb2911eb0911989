"""Translates between a saved object and its two halves in a file: a JSON tree, and named tensors.

Every node of the tree is an object with one key, which says what it is, so no value of the user's can be
mistaken for a layer or an array.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MemberDescriptorType
from typing import Any

import numpy as np

from .._base.arrays import Array
from .._base.layer import Layer, from_arrays
from ..batchnorm import BatchNorm
from ..convert._chain import Chain
from ..linear import Linear
from ..recurrent import GRU, LSTM, RNN
from ..recurrent.base import Recurrent
from ._file import DTYPES

Tensors = dict[str, Array]

_LAYERS: dict[str, type[Layer[Any]]] = {
    "RNN": RNN,
    "LSTM": LSTM,
    "GRU": GRU,
    "Linear": Linear,
    "BatchNorm": BatchNorm,
}

# What a class may have and still behave as its base: a constructor, and the names Python gives any class.
_INERT = {
    *("__init__", "__doc__", "__module__", "__dict__", "__weakref__", "__slots__", "__firstlineno__"),
    *("__static_attributes__", "__annotations__", "__annotate_func__", "__annotations_cache__"),
    *("__parameters__", "__orig_bases__", "__abstractmethods__", "_abc_impl", "__slotnames__"),
}


def encode(obj: Any, path: tuple[str | int, ...], tensors: Tensors) -> dict[str, Any]:
    """Return the node for `obj`, which `path` leads to. Its arrays are added to `tensors`."""
    for kind, cls in _LAYERS.items():
        if isinstance(obj, cls):
            config, arrays = obj._export()
            if lost := [*_additions(type(obj), cls), *obj._user_attributes()]:
                raise TypeError(
                    f"{_where(path)}, a {type(obj).__name__}, would load as a plain {kind}, without {lost}; "
                    "save its state_dict() and those values in a dict, and load them into your own object, "
                    "or use pickle"
                )
            names = {name: _add(array, (*path, name), tensors) for name, array in arrays.items()}
            return {"layer": {"kind": kind, "config": config, "tensors": names}}
    if isinstance(obj, np.ndarray):
        return {"array": _add(obj, path, tensors)}
    if isinstance(obj, Mapping):
        for key in obj:
            if not isinstance(key, str):
                raise TypeError(f"the keys of {_where(path)} must be strings, got {key!r}")
        return {"dict": {key: encode(value, (*path, key), tensors) for key, value in obj.items()}}
    if isinstance(obj, Chain):
        if lost := [*_additions(type(obj), Chain), *getattr(obj, "__dict__", ())]:
            raise TypeError(
                f"{_where(path)} would load as a plain Chain, without {lost}; save a list of its layers"
            )
        if not all(isinstance(layer, Recurrent) for layer in obj):
            raise TypeError(f"{_where(path)} is a Chain, so it must hold only recurrent layers")
        return {"chain": [encode(layer, (*path, index), tensors) for index, layer in enumerate(obj)]}
    if isinstance(obj, (list, tuple)):
        return {"list": [encode(value, (*path, index), tensors) for index, value in enumerate(obj)]}
    value = obj.item() if isinstance(obj, (np.bool_, np.integer, np.floating)) else obj
    if value is None or isinstance(value, (str, int, float)):
        return {"value": value}
    raise TypeError(
        f"{_where(path)} must be a layer, a NumPy array or a JSON value, got {type(obj).__name__}"
    )


def _additions(cls: type, base: type) -> list[str]:
    """Return the methods and class attributes that `cls` adds to `base`, or replaces."""
    added = (vars(parent) for parent in cls.__mro__ if parent not in base.__mro__)
    return [
        name
        for members in added
        for name, member in members.items()
        if name not in _INERT and not isinstance(member, MemberDescriptorType)  # a slot counts once it is set
    ]


def _add(array: Array, path: tuple[str | int, ...], tensors: Tensors) -> str:
    """Add `array` under a name that follows PyTorch's, such as `encoder.weight_ih_l0`."""
    if array.dtype.name not in DTYPES.values() or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{_where(path)} cannot be stored: it is a {type(array).__name__} of {array.dtype}")
    name = ".".join(map(str, path))
    while name in tensors or name == "__metadata__":  # safetensors keeps that name for itself
        name += "_"
    tensors[name] = np.asarray(array)
    return name


def _where(path: tuple[str | int, ...]) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)


def decode(node: Any, tensors: Tensors, backend: str | None) -> Any:
    """Return the object that `node` stands for, and remove its arrays from `tensors`."""
    match node:
        case {"layer": {"kind": str(kind), "config": {"options": dict()} as config, "tensors": dict(names)}}:
            if kind not in _LAYERS:
                raise ValueError(f"it has a layer of the unknown kind {kind!r:.100}")
            arrays = {key: _take(name, tensors) for key, name in names.items()}
            return from_arrays(_LAYERS[kind], config, arrays, backend)
        case {"array": name}:
            return _take(name, tensors)
        case {"dict": dict(items)}:
            return {key: decode(item, tensors, backend) for key, item in items.items()}
        case {"list": list(items)}:
            return [decode(item, tensors, backend) for item in items]
        case {"chain": list(items)}:
            return Chain(decode(item, tensors, backend) for item in items)
        case {"value": value}:
            return value
    raise ValueError(f"its contents have an entry that is not understood: {node!r:.100}")


def _take(name: Any, tensors: Tensors) -> Array:
    # Each tensor serves once, so that a small file cannot describe a great many large layers.
    if not isinstance(name, str) or name not in tensors:
        raise ValueError(f"its tensor {name!r:.100} is missing or used twice")
    return tensors.pop(name)
