"""Save layers to safetensors files and load them again. docs/file-format.md describes the format."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._base import backends
from .._base.layer import Layer
from ..convert._chain import Chain
from . import _checksum, _contents, _file

__all__ = ["load", "save"]

_VERSION = 3  # the one that is written, and the newest that can be read
_FIRST_WITH_CHECKSUM = 3
_VERSION_KEY = "mklpack.version"
_CONTENTS_KEY = "mklpack.contents"


def save(path: str | os.PathLike[str], obj: Layer[Any] | Chain | Mapping[str, Any]) -> None:
    """Write a layer, or a dict of layers, arrays and JSON values, to a safetensors file.

    Dicts and lists may nest. The file holds plain weights, so it loads on any backend and processor.
    Saving is atomic: after a failure or a kill, `path` is either the old file or the new one, whole.
    An old file keeps its owner and permissions; a read-only one raises `PermissionError`.
    A layer with methods or attributes of your own raises `TypeError`, since a file cannot hold them.
    """
    path = _path(path)
    if not isinstance(obj, (Layer, Chain, Mapping)):
        raise TypeError(f"obj must be a layer or a dict, got {type(obj).__name__}")
    tensors: _contents.Tensors = {}
    try:
        contents = json.dumps(_contents.encode(obj, (), tensors))
    except RecursionError:
        raise ValueError("obj contains itself, or is nested too deeply") from None
    _file.write(path, tensors, {_VERSION_KEY: str(_VERSION), _CONTENTS_KEY: contents})


def load(path: str | os.PathLike[str], *, backend: str | None = None) -> Any:
    """Return what `save` wrote, with its layers packed for `backend`. No code in the file is run.

    Raises `ValueError` that says whether the file is truncated, damaged, not mklpack's or too new.
    """
    path = _path(path)
    if backend is not None:
        backend = backends.resolve(backend)  # now, or its error would be blamed on the file
    with _file.reading(path) as file:
        metadata = file.metadata() or {}
        if not metadata.keys() & {_VERSION_KEY, _CONTENTS_KEY, _checksum.KEY}:
            raise ValueError(
                f"{path} is a safetensors file, but not an mklpack file; if it holds a PyTorch state dict, "
                "read it with safetensors and pass that to mklpack.convert.from_torch"
            )
        try:
            version = int(metadata.get(_VERSION_KEY, 0))
            if version < 1 or (version <= _VERSION and _CONTENTS_KEY not in metadata):
                raise ValueError("its metadata lacks a valid version or the contents")
            if version <= _VERSION:
                tensors = _file.tensors(file)
                # An older version with a checksum is a newer one whose number has been damaged.
                if version >= _FIRST_WITH_CHECKSUM or _checksum.KEY in metadata:
                    _checksum.verify(metadata, tensors)
                obj = _contents.decode(json.loads(metadata[_CONTENTS_KEY]), tensors, backend)
                if tensors:
                    raise ValueError(f"nothing refers to its tensors {sorted(tensors)}")
                return obj
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
    raise ValueError(
        f"{path} is from a newer mklpack: it has format {version}, and this version reads up to {_VERSION}"
        "; if no newer one wrote it, it is damaged"
    )


def _path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    return Path(path)
