"""Checks the arguments that the functions of `mklpack.onnx` share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import onnx
from google.protobuf.message import EncodeError  # type: ignore[import-untyped,unused-ignore]

from .._base import plans
from ._graphs.reading import Source

Model = str | os.PathLike[str] | bytes | onnx.ModelProto
Precision = str | Mapping[str, str]  # one for all nodes, or a plan


def source_of(path_or_model: Any) -> Source:
    if isinstance(path_or_model, onnx.ModelProto):
        try:
            return bytes(path_or_model.SerializeToString())
        except (EncodeError, ValueError) as error:
            advice = "save it with external data, and give its path"
            raise ValueError(f"path_or_model is over protobuf's limit of 2 GB: {advice}") from error
    if isinstance(path_or_model, bytes):
        return path_or_model
    if isinstance(path_or_model, (str, os.PathLike)):
        return os.fsdecode(path_or_model)
    kind = type(path_or_model).__name__
    raise TypeError(f"path_or_model must be a path, an onnx.ModelProto or its bytes, got {kind}")


def checked_precision(precision: Any) -> Precision:
    """Return a precision's name, or a copy of a plan."""
    plan = plans.as_plan(precision)
    return plan if isinstance(precision, Mapping) else plan.get("", "float32")
