"""`convert`: writes a model with our nodes as a file that ONNX Runtime runs with our library alone."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnxruntime import SessionOptions

from ...storage._replacing import replacing
from .._arguments import Model, Precision, checked_precision, original_for, source_of
from .._graphs import tensors
from .._library import checksum
from .._rewriting import sealing
from .._rewriting.outcome import Outcome
from .._rewriting.rewrite import rewrite
from .._sessions import session_options
from .._sessions.maker import fault_warning, is_converted
from .._sessions.optimizer import Optimized, optimize
from .left_weights import round_left_weights, roundable_weights
from .size_limit import SizeLimit

_ALIGNMENT = 2**16  # of a tensor in a data file, so that any system can map it


def convert(
    path_or_model: Model, target: str | os.PathLike[str], *, precision: Precision | None = None
) -> None:
    """Write a model with mklpack's nodes, as a file to ship.

    ONNX Runtime runs that file, on any processor and from any language, once `library_path()` is registered
    in the session's options. It opens in every later release. If no node can be swapped, a warning says why.

    Parameters
    ----------
    path_or_model
        A path, an `onnx.ModelProto` or its bytes.
    target
        The file to write. It is replaced only once the new one is whole. Over 2 GB, the weights go in a
        second file beside it, whose name is its own with a checksum and ".data" added.
    precision
        As for `accelerate`. The weights are stored in it, so an int8 file is at most 0.4 of the size of
        a float32 original, unless that is mostly its graph or the weights of raw features.
    """
    source, chosen = source_of(path_or_model), checked_precision(precision)
    if not isinstance(target, (str, os.PathLike)):
        raise TypeError(f"target must be a path, got {type(target).__name__}")
    path = Path(os.fsdecode(target))
    if path.suffix.lower() == ".ort":
        raise ValueError("target must not end in .ort: ONNX Runtime would take it for its own format")
    with contextlib.closing(_optimized(source)) as optimized:
        model, outcome = _converted(source, optimized, chosen)
        _write(model, path.resolve())
    if outcome.faults:
        warnings.warn(fault_warning(outcome.faults), stacklevel=2)
    elif not outcome.taken:
        warnings.warn(f"convert swapped no node: {outcome.why_none()}", stacklevel=2)


def _optimized(source: session_options.Source) -> Optimized:
    options = SessionOptions()
    options.intra_op_num_threads = 1  # so that no folded constant depends on the machine's cores
    try:
        with session_options.options_in_force():
            return optimize(source, options)
    except Exception as error:
        if is_converted(error):
            raise ValueError("this model has been converted already: convert its original") from None
        raise


def _converted(
    source: session_options.Source, optimized: Optimized, precision: Precision
) -> tuple[ir.Model, Outcome]:
    # A plan has no limit, since the file must not add to the error that was measured for it.
    limit = SizeLimit.for_int8(source) if precision == "int8" else SizeLimit()
    roundable = roundable_weights(optimized.model()) if precision == "int8" else set()
    while True:
        model = optimized.model()
        outcome = rewrite(model, precision, original=original_for(source, precision))
        round_left_weights(model, roundable, limit)
        sealing.seal_for_shipping(model, outcome, limit)
        _standardize(model)
        if not limit.tighten(model):
            return model, outcome


def _standardize(model: ir.Model) -> None:
    """Take out what comes of this ONNX Runtime and not of the model: its other domains, and an order."""
    used = {node.domain for node in model.graph.all_nodes()}.union(
        function.domain for function in model.functions.values()
    )
    imports = sorted(model.opset_imports.items())
    model.opset_imports.clear()
    model.opset_imports.update(item for item in imports if item[0] in used or not item[0])
    for graph in model.graphs():
        for name in sorted(graph.initializers):
            graph.initializers[name] = graph.initializers.pop(name)
    for node in model.graph.all_nodes():
        for name in sorted(node.attributes):
            node.attributes[name] = node.attributes.pop(name)


def _write(model: ir.Model, target: Path) -> None:
    """Replace `target`. A data file is named by its contents, so the old model keeps its own until then."""
    is_large = tensors.total_bytes(model) > tensors.MOST_MESSAGE_BYTES
    data_path = _data_path(model, target) if is_large else None
    with replacing(target) as file, contextlib.ExitStack() as data:  # the data file takes its place first
        if data_path:
            _write_data(model, data.enter_context(replacing(data_path)), data_path.name)
        file.write(tensors.message_of(model))
        file.flush()
    earlier = re.compile(re.escape(target.name) + r"\.[0-9a-f]{16}\.data")
    for path in target.parent.glob("*.data"):
        if earlier.fullmatch(path.name) and path != data_path:
            path.unlink(missing_ok=True)


def _data_path(model: ir.Model, target: Path) -> Path:
    stored = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    numbers = [each for each in stored if each is not None and each.dtype != ir.DataType.STRING]
    total = checksum(np.array([checksum(tensors.bytes_of(each)) for each in numbers], np.int64))
    return target.with_name(f"{target.name}.{total % 2**64:016x}.data")


def _write_data(model: ir.Model, file: BinaryIO, name: str) -> None:
    def place(data: NDArray[np.uint8]) -> tuple[str, int]:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.write(data.data)
        return name, offset

    tensors.make_external(model.graphs(), place)
