"""Opens a model, and replaces the calls of its own functions with their bodies."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir

from .._arguments import Model, source_of
from .._graphs.reading import parse
from .nodes import is_recurrent

# Functions that each call the next twice would let a small file fill memory.
_FREE_BYTES = 2**24
_BYTES_PER_STORED = 64


def open_model(path_or_model: Model) -> tuple[ir.Model, Path | None]:
    """Return a model in which no function hides a recurrent node, and the folder with its external data."""
    source = path_or_model if isinstance(path_or_model, onnx.ModelProto) else source_of(path_or_model)
    proto = source if isinstance(source, onnx.ModelProto) else parse(source)
    name, folder = (
        (source, Path(source).absolute().parent) if isinstance(source, str) else ("path_or_model", None)
    )
    if proto is None or not proto.HasField("graph"):
        raise ValueError(f"{name} is not an ONNX model, or is truncated")
    return (_inlined(proto) if proto.functions else _parsed(proto)), folder


def _parsed(proto: onnx.ModelProto) -> ir.Model:
    try:
        return ir.serde.deserialize_model(proto)
    except Exception as error:  # on a malformed model it raises whatever its parts do
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(f"path_or_model is not a valid ONNX model: {cause}") from error


def _inlined(proto: onnx.ModelProto) -> ir.Model:
    try:
        if _inlined_bytes(proto) > _FREE_BYTES + _BYTES_PER_STORED * proto.ByteSize():
            raise RuntimeError("the result would be far larger than the model")
        model = _parsed(onnx.inliner.inline_local_functions(proto))
    except RecursionError:
        raise ValueError("the model's functions cannot be inlined: they call themselves") from None
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the model's functions cannot be inlined: {error}") from error
    for function in model.functions.values():  # those that were left: their operator set is not the model's
        for node in filter(is_recurrent, function.all_nodes()):
            raise ValueError(
                f"cannot load {node.op_type} node {node.name!r}: "
                f"its function {function.name!r} cannot be inlined"
            )
    return model


def _inlined_bytes(proto: onnx.ModelProto) -> int:
    """Return the size of the function bodies that inlining copies into the graph."""
    model = _parsed(proto)
    sizes = {(each.domain, each.name, each.overload): int(each.ByteSize()) for each in proto.functions}

    def called(nodes: Iterable[ir.Node]) -> int:
        return sum(body(node.op_identifier()) for node in nodes if node.op_identifier() in sizes)

    @functools.cache
    def body(key: ir.OperatorIdentifier) -> int:
        return sizes[key] + called(model.functions[key].all_nodes())

    return called(model.graph.all_nodes())
