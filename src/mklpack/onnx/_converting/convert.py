"""`convert`: writes a model with our nodes as a file that ONNX Runtime runs with our library alone."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from pathlib import Path

import onnx_ir as ir
from onnxruntime import SessionOptions

from .._arguments import Model, Precision, checked_precision, source_of
from .._graphs.reading import Source, read_original
from .._rewriting.changes import Changes, without_refused
from .._rewriting.outcome import Outcome
from .._rewriting.rewrite import rewrite
from .._rewriting.user_nodes import BadPlan
from .._sessions import session_options
from .._sessions.native import is_converted
from .._sessions.optimizer import Optimized, optimize
from .left_weights import round_left_weights, roundable_weights
from .our_weights import seal_for_shipping
from .size_limit import SizeLimit
from .writing import check_loads, write


def convert(
    path_or_model: Model, target: str | os.PathLike[str], *, precision: Precision | None = None
) -> None:
    """Write a model with mklpack's nodes, as a file to ship.

    ONNX Runtime runs that file, on any processor and from any language, once `library_path()` is registered
    in the session's options. It holds nothing particular to the processor or the thread count that made it.
    If mklpack can take no node, a warning says why.

    Parameters
    ----------
    path_or_model : path, onnx.ModelProto or bytes
        The model.
    target : path
        The file to write. It is replaced only once the new one is whole and has been loaded. If the weights
        are over 2 GB they go beside it, in `<target>.<checksum>.data`, which must be shipped too.
    precision : str or dict, optional
        As for `accelerate`. The weights are stored in it.

    Raises
    ------
    ValueError
        If the model has been converted already, or as for `accelerate`.
    RuntimeError
        If no file that loads can be made.

    Notes
    -----
    **Size.** With `"int8"` the file is from a quarter to 0.4 of a float32 original, unless that is mostly its
    graph or the weights of raw features. Weights that are multiplied in more than int8, as in many
    convolutions, are stored as int16 while there is room. Beyond that the largest are stored as int8, and the
    file is less accurate than `accelerate`. With a plan, even `{"": "int8"}`, the file has the error that
    `accelerate` has, whatever its size.

    **Versions.** This release writes format 1, and every later release opens it. A file of a newer format is
    refused, and the error says so. If ONNX Runtime says that an `ai.mklpack` operator "is not a registered
    function/op", the library is missing from the options, or is older than the file.

    **Damage.** Checksums cover the attributes of mklpack's nodes and the model's numeric constants: after any
    change to those, making a session fails with "is damaged". To edit a model, edit its original and convert
    again. ONNX Runtime's own nodes and the wiring of the graph are checked only as in any ONNX file.

    Examples
    --------
    ```python
    mklpack.onnx.convert("model.onnx", "fast.onnx", precision="int8")
    ```
    """
    source, chosen = source_of(path_or_model), checked_precision(precision)
    if not isinstance(target, (str, os.PathLike)):
        raise TypeError(f"target must be a path, got {type(target).__name__}")
    path = Path(os.fsdecode(target))
    if path.suffix.lower() == ".ort":
        raise ValueError("target must not end in .ort: ONNX Runtime would take it for its own format")
    with session_options.options_in_force(), contextlib.closing(_optimized(source)) as optimized:
        outcome = _Converter(source, optimized, chosen).write(path.resolve())
    if outcome.faults:
        warnings.warn(outcome.fault_warning(), stacklevel=2)
    elif not outcome.taken:
        warnings.warn(f"convert swapped no node: {outcome.why_none()}", stacklevel=2)


def _optimized(source: Source) -> Optimized:
    options = SessionOptions()
    options.intra_op_num_threads = 1  # so that no folded constant depends on the machine's cores
    try:
        return optimize(source, options)
    except Exception as error:
        if is_converted(error):
            raise ValueError("this model has been converted already: convert its original") from None
        raise


class _Converter:
    def __init__(self, source: Source, optimized: Optimized, precision: Precision) -> None:
        self._source, self._optimized, self._precision = source, optimized, precision
        self._original = functools.cache(functools.partial(read_original, source))

    def write(self, target: Path) -> Outcome:
        """Write the model without any node of ours that keeps it from loading."""
        try:
            return self._write(target, Changes())
        except BadPlan as error:
            raise ValueError(str(error)) from None
        except (OSError, MemoryError):
            raise
        except Exception:
            return self._write(target, without_refused(lambda changes: check_loads(self._model(changes)[0])))

    def _write(self, target: Path, changes: Changes) -> Outcome:
        model, outcome = self._model(changes)
        write(model, target)
        return outcome

    def _model(self, changes: Changes) -> tuple[ir.Model, Outcome]:
        # A plan has no limit, since the file must not add to the error that was measured for it.
        is_int8 = self._precision == "int8"
        limit = SizeLimit.for_int8(self._source) if is_int8 else SizeLimit()
        roundable = roundable_weights(self._optimized.model()) if is_int8 else set()
        while True:
            model = self._optimized.model()
            outcome = rewrite(model, self._precision, original=self._original, changes=changes)
            round_left_weights(model, roundable, limit)
            seal_for_shipping(model, outcome, limit)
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
