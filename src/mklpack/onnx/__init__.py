"""Take the recurrent layers out of an ONNX model."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Any

from .._base.extras import require

require("onnx", extra="onnx")

import onnx  # noqa: E402
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]  # noqa: E402

from ._constants import Reader, Scope  # noqa: E402
from ._functions import inline  # noqa: E402
from ._nodes import Builder, is_recurrent  # noqa: E402

__all__ = ["load_layers"]


def load_layers(path_or_model: str | os.PathLike[str] | onnx.ModelProto) -> dict[str, Any]:
    """Return a layer for each RNN, LSTM and GRU node of a model, subgraphs and functions included.

    The keys, in the graph's order, are the nodes' names, or their first outputs' where they have none;
    a name that comes again gets `#2`, `#3` and so on. The graph is not run: the layers take mklpack's
    shapes (`layout=1` is `batch_first`), and the caller passes lengths and initial states.

    Raises `ValueError` if there is no recurrent node, or, naming it, if one cannot be represented.
    """
    model, folder = _open(path_or_model)
    reader = Reader(model, folder)
    builder = Builder(reader)
    layers: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for node, scope in Scope(model.graph, reader).walk():
        if not is_recurrent(node):
            continue
        name = key = node.name or next(filter(None, node.output), node.op_type)
        while key in layers:
            counts[name] += 1
            key = f"{name}#{counts[name] + 1}"
        try:
            layers[key] = builder.layer(node, scope)
        except ValueError as error:
            raise ValueError(f"cannot load {node.op_type} node {name!r}: {error}") from error
    if not layers:
        raise ValueError(
            "the model has no RNN, LSTM or GRU node; its exporter may have unrolled the cell into "
            "plain operators, and then the weights must come from the original model"
        )
    return layers


def _open(path_or_model: str | os.PathLike[str] | onnx.ModelProto) -> tuple[onnx.ModelProto, Path | None]:
    """Return the model with its functions inlined, and the folder that holds its external data."""
    if isinstance(path_or_model, onnx.ModelProto):
        model, folder = path_or_model, None
    elif isinstance(path_or_model, (str, os.PathLike)):
        path = Path(path_or_model)
        try:
            model, folder = (
                onnx.load(path, format="protobuf", load_external_data=False),
                path.absolute().parent,
            )
        except DecodeError as error:
            raise ValueError(f"{path} is not an ONNX model, or is truncated") from error
    else:
        raise TypeError(
            f"path_or_model must be a path or an onnx.ModelProto, got {type(path_or_model).__name__}"
        )
    if not model.HasField("graph"):
        raise ValueError("path_or_model is not an ONNX model: it has no graph")
    return (inline(model) if model.functions else model), folder
