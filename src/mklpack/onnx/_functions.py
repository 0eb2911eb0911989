"""Replaces the calls of a model's own functions with their bodies."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import onnx
import onnx.inliner

from ._nodes import is_recurrent
from ._protos import nested

# Functions that each call the next twice would let a small file fill memory.
_FREE_BYTES = 2**24
_BYTES_PER_STORED = 64


def inline(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` in which no function hides a recurrent node, or raise `ValueError`."""
    try:
        if _inlined_bytes(model) > _FREE_BYTES + _BYTES_PER_STORED * model.ByteSize():
            raise RuntimeError("the result would be far larger than the model")
        model = onnx.inliner.inline_local_functions(model)
    except RecursionError:
        raise ValueError("the model's functions cannot be inlined: they call themselves") from None
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the model's functions cannot be inlined: {error}") from error
    for function in model.functions:  # those that the inliner left: their operator set is not the model's
        for node in filter(is_recurrent, nested(function.node)):
            raise ValueError(
                f"cannot load {node.op_type} node {node.name!r}: "
                f"its function {function.name!r} cannot be inlined"
            )
    return model


def _inlined_bytes(model: onnx.ModelProto) -> int:
    """Return the size of the function bodies that inlining copies into the graph."""
    functions = {
        (function.domain, function.name, function.overload): function for function in model.functions
    }

    def called(nodes: Iterable[onnx.NodeProto]) -> int:
        keys = [(node.domain, node.op_type, node.overload) for node in nested(nodes)]
        return sum(body(key) for key in keys if key in functions)

    @functools.cache
    def body(key: tuple[str, str, str]) -> int:
        return int(functions[key].ByteSize()) + called(functions[key].node)

    return called(model.graph.node)
