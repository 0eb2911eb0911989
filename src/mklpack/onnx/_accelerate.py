"""Makes a session in which our operators stand in for some of a model's nodes.

ONNX Runtime optimises the model first. That folds the weights into constants, inlines functions and makes
its own fusions, so what is rewritten is the graph that it would have run.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
import warnings
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx
import onnx_ir as ir

from .._base import backends, checks, system
from .._base.extras import require
from ._protos import nested, subgraphs
from ._rewrite import rewrite

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

_CPU = ["CPUExecutionProvider"]
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_MOST_THREADS = 256  # TEAM_MOST_THREADS
# A session keeps its model, to load it again in set_providers. Larger weights wait on disk.
_MOST_BYTES_IN_MEMORY = 2**27


def accelerate(
    path_or_model: str | os.PathLike[str] | onnx.ModelProto | bytes,
    sess_options: SessionOptions | None = None,
    *,
    precision: str | None = None,
) -> InferenceSession:
    """Return an `onnxruntime.InferenceSession` in which mklpack runs the nodes that it is faster at.

    Those are RNN, LSTM and GRU, and some MatMul, Gemm and one-axis Conv, with constant weights. `precision`
    is "int16", "bfloat16" or "int8" for those nodes, or None for float32. The session has the model's own
    inputs and outputs, and neither argument is changed. If no node can be swapped, a warning says why.
    """
    runtime = require("onnxruntime", extra="onnx")
    source = _source(path_or_model)
    if not isinstance(sess_options, runtime.SessionOptions | None):
        raise TypeError(
            f"sess_options must be an onnxruntime.SessionOptions, got {type(sess_options).__name__}"
        )
    if precision is not None:
        precision = checks.choice("precision", precision, ("float32", *backends.PRECISIONS))
    settings = Settings(backends.get_backend(), precision or "float32", _threads(sess_options))

    try:
        return _swapped_session(source, sess_options, settings)
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own
        reason = str(error)
    session = runtime.InferenceSession(source, sess_options)  # if the model is at fault, this says so
    warnings.warn(f"accelerate swapped no node, so ONNX Runtime runs the whole model: {reason}", stacklevel=2)
    return session


def _source(path_or_model: Any) -> str | bytes:
    if isinstance(path_or_model, onnx.ModelProto):
        return bytes(path_or_model.SerializeToString())
    if isinstance(path_or_model, bytes):
        return path_or_model
    if isinstance(path_or_model, (str, os.PathLike)):
        return os.fsdecode(path_or_model)
    raise TypeError(f"path_or_model must be a path or an onnx.ModelProto, got {type(path_or_model).__name__}")


def _threads(options: SessionOptions | None) -> int:
    """Return the size of a session's pool, which an operator cannot ask for. The default is one a core."""
    chosen = options.intra_op_num_threads if options else 0
    return min(chosen if chosen > 0 else system.count_cores(), _MOST_THREADS)


def _swapped_session(
    source: str | bytes, given: SessionOptions | None, settings: Settings
) -> InferenceSession:
    import onnxruntime

    if hasattr(given, "has_providers") and given.has_providers():  # type: ignore[union-attr]
        raise ValueError("sess_options chooses execution providers")
    folder = Path(tempfile.mkdtemp(prefix="mklpack-"))
    remove = weakref.finalize(keeper := _Keeper(given), _remove, folder, os.getpid())
    try:
        model = _rewritten(optimized(source, given, folder), folder, settings)
        in_memory = sum(file.stat().st_size for file in folder.iterdir()) <= _MOST_BYTES_IN_MEMORY
        options = _copy(given)
        options.register_custom_ops_library(library())
        if in_memory:
            onnx.load_external_data_for_model(model, str(folder))
            remove()
        else:
            (folder / "swapped.onnx").write_bytes(model.SerializeToString())
            options.add_session_config_entry(_DATA_FOLDER, str(folder))
        swapped = model.SerializeToString() if in_memory else folder / "swapped.onnx"
        session = onnxruntime.InferenceSession(swapped, options, _CPU)
    except BaseException:
        remove()
        raise
    session._mklpack_keeper = keeper
    return session


class Settings(NamedTuple):
    backend: str
    precision: str
    threads: int


def _rewritten(optimized: onnx.ModelProto, folder: Path, settings: Settings) -> onnx.ModelProto:
    model = ir.from_proto(optimized)
    ir.external_data.set_base_dir(model.graph, folder)
    outcome = rewrite(model, settings.precision)
    if not outcome.taken:
        raise ValueError("; ".join([outcome.why_none(), *outcome.faults]))
    keys: dict[Any, str] = {}
    for node in outcome.nodes:
        weights = tuple(value for value in node.inputs if value and value.const_value is not None)
        key = keys.setdefault((weights, str(node.attributes)), uuid.uuid4().hex)
        node.attributes.add(ir.AttrString("weights", key))
        node.attributes.add(ir.AttrInt64("backend", backends.CODES[settings.backend]))
        node.attributes.add(ir.AttrInt64("threads", settings.threads))
    return ir.to_proto(model)


class _Keeper:
    """Lives as long as a session. The caller's options own tensors that their copy only points to."""

    def __init__(self, options: SessionOptions | None) -> None:
        self.options = options


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(folder, ignore_errors=True)


def library() -> str:
    """Return the path of the operators' shared library."""
    spec = find_spec("mklpack._engine.onnx_operators")
    assert spec and spec.origin
    return spec.origin


def optimized(source: str | bytes, given: SessionOptions | None, folder: Path) -> onnx.ModelProto:
    """Return the model as ONNX Runtime runs it. Its large tensors stay in `folder`, as external data."""
    import onnxruntime

    options = _copy(given)
    # The levels above this one choose layouts for the processor. The final session still applies them.
    extended = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.graph_optimization_level = min(options.graph_optimization_level, extended, key=int)
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    options.enable_profiling = False
    options.log_severity_level = 4  # the final session logs it all again
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    options.add_session_config_entry("session.save_model_format", "ONNX")
    options.add_session_config_entry("session.disable_prepacking", "1")
    onnxruntime.InferenceSession(source, options, _CPU)
    model = onnx.load(folder / "optimized.onnx", load_external_data=False)
    for graph in [graph for node in nested(model.graph.node) for graph in subgraphs(node)]:
        _drop_repeated_initializers(graph)
    return model


def _drop_repeated_initializers(graph: onnx.GraphProto) -> None:
    """ONNX Runtime 1.23 and some others save those of a subgraph twice, and then refuse their own file."""
    last = {tensor.name: index for index, tensor in enumerate(graph.initializer)}
    for index in sorted(set(range(len(graph.initializer))).difference(last.values()), reverse=True):
        del graph.initializer[index]


def _copy(options: SessionOptions | None) -> SessionOptions:
    """Options cannot be copied, nor their entries listed. But a session hands out copies of its own."""
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InferenceSession as Uninitialized

    if options is None:
        return onnxruntime.SessionOptions()
    empty = onnx.helper.make_model(
        onnx.GraphProto(name="empty"), ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 13)]
    )
    session = Uninitialized(options, empty.SerializeToString(), False, False)
    if options.enable_profiling:
        Path(session.end_profiling()).unlink(missing_ok=True)
    return session.session_options
