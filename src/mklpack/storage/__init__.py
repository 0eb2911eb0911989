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
    """Write layers to a safetensors file, which loads on any backend and processor.

    This needs the `storage` extra.

    Parameters
    ----------
    path : str or path
        The file to write. A symbolic link is followed, and an existing file keeps its owner, group and
        permissions.
    obj : layer, Chain or dict
        A dict with string keys may hold these, nested as you like:

        - Layers, quantised or not, with their dropout generators and running statistics, and `Chain`s. A
          subclass that adds only a constructor loads as the mklpack class that it derives from.
        - NumPy arrays of booleans, integers, float16, float32, float64 or complex64. They load writable, in
          C order and native byte order.
        - Dicts, which keep their order, and lists and tuples, which both load as lists.
        - None, `bool`, `int`, `float`, `str` and real NumPy scalars, which load as Python values.

        An object that appears twice is saved twice. Everything but the arrays goes in the file's header,
        which safetensors limits to 100 MB.

    Raises
    ------
    TypeError
        For any other value, and for a layer with methods or attributes of your own, since a file holds no
        code. Pickle such a layer, or save its `state_dict()` beside your values.
    PermissionError
        If the file is read-only, even to root, or is another user's, to whom only root can give the new one.

    Notes
    -----
    Saving is atomic: it writes beside the target, flushes to the disk and renames. After an error, a full
    disk or a kill, `path` holds the old file or the new one, whole. A kill may leave a `.mklpack-*.tmp` file,
    which can be deleted.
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
    """Read a file that `save` wrote, in this release or any earlier one. No code in the file is run.

    Parameters
    ----------
    path : str or path
        The file to read.
    backend : {"native", "mkl"}, optional
        The backend of the layers. The default is `get_backend()`.

    Returns
    -------
    layer, Chain or dict
        What was saved.

    Raises
    ------
    ValueError
        The message says which of these holds:

        - `is truncated`: the file is shorter than its header says.
        - `not an mklpack file`: it has another format, or is another program's safetensors file.
        - `is from a newer mklpack`: its format's version is above this release's.
        - `is damaged`: the checksum is wrong or missing, or the header, options and tensors do not agree.

    Notes
    -----
    Every size is checked against the tensors before a layer is allocated, so a small file cannot describe a
    large layer.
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
