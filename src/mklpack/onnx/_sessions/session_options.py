"""What ONNX Runtime's Python classes lack: copies of options, and what a session would make of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx.parser
from onnxruntime import SessionOptions

from ..._base import system
from .._graphs.reading import Source
from .native import native_session
from .overlapping import Overlapping

_CONFIG_FROM_MODEL = "ORT_LOAD_CONFIG_FROM_MODEL"
_LEAST_MODEL = onnx.parser.parse_model(
    '<ir_version: 7, opset_import: ["" : 13]> least (float[1] x) => (float[1] y) { y = Neg(x) }'
).SerializeToString()


def _discard_profile(session: Any) -> None:
    if session.session_options.enable_profiling:
        Path(session.end_profiling()).unlink(missing_ok=True)


def _least_session(options: SessionOptions) -> Any:
    with options_in_force():
        # To look for a config, it reads the model as ONNX whatever format the options name.
        session = native_session(_LEAST_MODEL, options, read_config=True)
    _discard_profile(session)
    return session


def copier(options: SessionOptions | None) -> Callable[[], SessionOptions]:
    """Return what makes copies of some options, without the providers and custom operators that they have.

    Options cannot be copied, nor their entries listed. But a session hands out copies of its own.
    """
    if options is None:
        return lambda: SessionOptions()
    # A profile is named by the time, so ours must be gone before that of the real session is begun.
    master = _least_session(options).session_options
    profiles, master.enable_profiling = master.enable_profiling, False

    def copy() -> SessionOptions:
        made = _least_session(master).session_options
        made.enable_profiling = profiles
        return made

    return copy


def entry(options: SessionOptions, key: str) -> str:
    """Return one of the options' entries, which is empty if it is not set."""
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def providers_in(options: SessionOptions) -> list[tuple[str, dict[str, str]]]:
    """Return the providers that were added to some options, as InferenceSession takes them."""
    session = _least_session(options)
    session.initialize_session([], [], set())
    return [(name, session.get_provider_options().get(name, {})) for name in session.get_providers()]


def pool_size(options: SessionOptions) -> int:
    """Return how many threads a session has, or 0 if it uses the process's pool, whose size is not told."""
    if not options.use_per_session_threads:
        return 0
    if options.intra_op_num_threads > 0:
        return int(options.intra_op_num_threads)
    named = os.environ.get("ORT_INTRA_OP_NUM_THREADS", "").strip()
    return int(named) if system.is_count(named) else system.count_cores()


def reads_config_from_model() -> bool:
    """Whether ONNX Runtime is told to take each session's options from its model, and ignore all others."""
    return os.environ.get(_CONFIG_FROM_MODEL) == "1"


def options_from_model(source: Source) -> SessionOptions:
    """Return the options that a session has while `reads_config_from_model`."""
    session = native_session(source, SessionOptions(), read_config=True)
    _discard_profile(session)
    return session.session_options


# `os.environ` is left as it is: only ONNX Runtime's own code sees the variable go.
_hiding_the_variable = Overlapping(
    lambda: os.unsetenv(_CONFIG_FROM_MODEL),
    lambda: os.putenv(_CONFIG_FROM_MODEL, os.environ.get(_CONFIG_FROM_MODEL, "0")),
)


def options_in_force() -> contextlib.AbstractContextManager[None]:
    """For a block in which ONNX Runtime must follow the options that we give it."""
    return _hiding_the_variable if reads_config_from_model() else contextlib.nullcontext()
