"""The inputs for an ONNX file: read from an .npz file, or made up from what the model declares."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mklpack._base.arrays import Array

Feed = dict[str, Array]

_STEPS, _SAMPLES, _PIXELS = 100, 16000, 128  # many image models want a multiple of 32
_MOST_SETTINGS = 4
_BATCH = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
_LENGTH = re.compile(r"seq|time|len|step|frame|sample|token|width|height|^[tlwh]$", re.IGNORECASE)
_STATE = re.compile(r"state|hidden|cache|(^|_)[hc][0nx]?(_|$)", re.IGNORECASE)


def read_feed(path: Path, session: Any) -> Feed:
    """Raises ValueError unless it is an .npz file of plain arrays, on which the session runs."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            feed = dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"--inputs: cannot read {str(path)!r} as an .npz file of arrays: {error}") from error
    for each in session.get_inputs():
        if each.type == "tensor(float)" and each.name in feed and feed[each.name].dtype.kind == "f":
            feed[each.name] = feed[each.name].astype(np.float32, copy=False)  # NumPy's default is float64
    return running(session, feed, f"--inputs: {str(path)!r} does not suit the model")


def running(session: Any, feed: Feed, complaint: str) -> Feed:
    """The feed, if the session runs on it. Otherwise raises ValueError."""
    try:
        session.run(None, feed)
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own
        raise ValueError(f"{complaint}: {error}") from error
    return feed


def made_up(inputs: Sequence[Any]) -> Feed:
    """Noise in a batch of one: a second of a waveform, 128 pixels of an image, or else 100 steps.

    `inputs` are a session's. Whole numbers are ones, or the longest free axis where they are lengths. A few
    lone values are taken for settings, such as a speed, and are ones too.
    """
    named: dict[str, int] = {}  # axes of one name have one length
    shapes = {each.name: _shape(each, named) for each in sorted(inputs, key=lambda each: -len(each.shape))}
    free = [
        n for each in inputs for n, given in zip(shapes[each.name], each.shape, strict=True) if n != given
    ]
    longest = max([length for length in free if length > 1], default=_STEPS)
    feed = {}
    for each in inputs:
        dtype, shape = _dtype(each), shapes[each.name]
        if dtype.kind == "f" and len(shape) <= 1 and sum(shape) <= _MOST_SETTINGS:
            feed[each.name] = np.ones(shape, dtype)
        elif dtype.kind == "f":
            feed[each.name] = np.random.default_rng(0).standard_normal(shape).astype(dtype)
        else:
            feed[each.name] = np.full(shape, longest if "len" in each.name.lower() else 1).astype(dtype)
    return feed


def _dtype(declared: Any) -> np.dtype[Any]:
    match = re.fullmatch(r"tensor\((float|double|float16|bool|u?int(?:8|16|32|64))\)", declared.type)
    if not match:
        raise ValueError(f"cannot make up a {declared.type} for {declared.name!r}, so pass --inputs")
    return np.dtype({"float": "float32"}.get(match[1], match[1]))


def _shape(declared: Any, named: dict[str, int]) -> list[int]:
    given, batch = declared.shape, _batch_axis(declared)
    others = [length for axis, length in enumerate(given[:-1]) if axis != batch]
    is_waveform = _dtype(declared).kind == "f" and len(given) <= 3 and all(length == 1 for length in others)
    usual = _SAMPLES if is_waveform else _PIXELS if len(given) == 4 else _STEPS
    shape = []
    for axis, length in enumerate(given):
        if not isinstance(length, int):
            guess = 1 if axis == batch else usual
            length = named.setdefault(length, guess) if length else guess
        shape.append(length)
    return shape


def _batch_axis(declared: Any) -> int | None:
    """The free axis that is a batch, if any is. A model for one example at a time has none."""
    given = declared.shape
    free = [axis for axis, length in enumerate(given) if not isinstance(length, int)]
    for axis in free:
        if _BATCH.search(given[axis] or ""):
            return axis
    unclear = [axis for axis in free if not _LENGTH.search(given[axis] or "")]
    if not unclear:
        return None
    if _STATE.search(declared.name):  # (layers, batch, units)
        return unclear[0]
    if len(given) == 1:  # lengths, or a waveform
        return None if _dtype(declared).kind == "f" else 0
    if len(given) == 3 and given[1] == 1 and free == [0]:  # (steps, 1, features)
        return None
    return unclear[0] if unclear[0] == 0 or (unclear[0] == 1 and 0 in free and len(given) == 3) else None
