"""`accelerate` and `accelerating`: ONNX Runtime's own sessions, with our operators in place of some nodes.

An InferenceSession keeps its arguments, and makes the object that runs the model in one method, which
`set_providers` calls again. An accelerated session has that method replaced, and is otherwise as any other.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from onnxruntime import SessionOptions
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from .._base import backends
from ._arguments import Model, Precision, checked_precision, source_of
from ._outcome import Outcome
from ._overlapping import Overlapping
from ._session_maker import BadPlan, Request, SessionMaker

_OWN_PACKAGES = "mklpack.onnx.", "onnxruntime.", "contextlib"


def accelerate(
    path_or_model: Model | None = None,
    sess_options: SessionOptions | None = None,
    providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
    provider_options: Sequence[dict[Any, Any]] | None = None,
    *,
    precision: Precision | None = None,
    **kwargs: Any,
) -> InferenceSession:
    """Return an `onnxruntime.InferenceSession` in which mklpack runs the nodes that it is faster at.

    No argument is changed. If no node can be swapped, the session is a plain one, and a warning says why.

    Parameters
    ----------
    path_or_model
        A path, an `onnx.ModelProto` or its bytes. It may also be given as `path_or_bytes`.
    sess_options, providers, provider_options, **kwargs
        As for `InferenceSession`. Nodes that another provider than the CPU's would run are left to it.
    precision
        "int16", "bfloat16" or "int8" for our nodes, a plan from `tune`, or None for float32.
    """
    if path_or_model is None and "path_or_bytes" in kwargs:
        path_or_model = kwargs.pop("path_or_bytes")
    source = source_of(path_or_model)
    if not isinstance(sess_options, SessionOptions | None):
        kind = type(sess_options).__name__
        raise TypeError(f"sess_options must be an onnxruntime.SessionOptions, got {kind}")
    session = InferenceSession.__new__(InferenceSession)
    with _Accelerator(session, checked_precision(precision), says_why_none=True), not_accelerating():
        session.__init__(source, sess_options, providers, provider_options, **kwargs)
    return session


@contextlib.contextmanager
def accelerating(precision: Precision | None = None) -> Iterator[None]:
    """Accelerate each `InferenceSession` that this thread makes in a `with` block, in any library.

    The sessions stay accelerated after the block. Blocks may nest: the innermost one counts.

    Parameters
    ----------
    precision
        As for `accelerate`.
    """
    with _entering(_Block(checked_precision(precision), threading.get_ident())), _replacing_the_constructor:
        yield


def not_accelerating() -> contextlib.AbstractContextManager[None]:
    """For a block whose sessions are plain ones, even inside `accelerating`."""
    return _entering(None)


def outcome_of(session: InferenceSession) -> Outcome | None:
    """Return what became of a session's nodes, or None if its model was not rewritten."""
    accelerator = vars(session).get("_create_inference_session")
    return accelerator.outcome if isinstance(accelerator, _Accelerator) else None


class _Accelerator:
    """Stands for one session's `_create_inference_session`. Its constructor is called in a `with` block."""

    def __init__(self, session: InferenceSession, precision: Precision, *, says_why_none: bool) -> None:
        self.outcome: Outcome | None = None
        self._session = weakref.ref(session)  # a cycle would put off freeing its weights
        self._precision, self._backend, self._says_why_none = precision, backends.get_backend(), says_why_none
        session._create_inference_session = self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, BadPlan):
            raise error.args[0] from None

    def __call__(self, providers: Any, provider_options: Any, disabled_optimizers: Any = None) -> None:
        request = Request(self._precision, self._backend, providers, provider_options, disabled_optimizers)
        result = SessionMaker(self._session(), request).make()
        self.outcome = result.outcome
        if result.warning and (self._says_why_none or not result.is_expected):
            warnings.warn(result.warning, stacklevel=_callers_level())


def _callers_level() -> int:
    """Return the `stacklevel` of the code that asked for a session."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OWN_PACKAGES):
        level, frame = level + 1, frame.f_back
    return level


class _Block(NamedTuple):
    precision: Precision
    thread: int  # a thread that is started in a block may inherit its context


_innermost_block: ContextVar[_Block | None] = ContextVar("accelerating", default=None)


@contextlib.contextmanager
def _entering(block: _Block | None) -> Iterator[None]:
    token = _innermost_block.set(block)
    try:
        yield
    finally:
        _innermost_block.reset(token)


def _accelerating_constructor(plain: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(plain)
    def constructor(session: InferenceSession, /, *args: Any, **kwargs: Any) -> None:
        block = _innermost_block.get()
        if block is None or block.thread != threading.get_ident():
            return plain(session, *args, **kwargs)
        # A library may make several sessions, and its user cannot help those that have nothing for us.
        with _Accelerator(session, block.precision, says_why_none=False), not_accelerating():
            return plain(session, *args, **kwargs)

    return constructor


class _Constructor:
    """The class's own method is replaced, so it does not matter how a library imported or extended it."""

    def replace(self) -> None:
        self._plain = InferenceSession.__init__
        self._ours = InferenceSession.__init__ = _accelerating_constructor(self._plain)

    def restore(self) -> None:
        if InferenceSession.__init__ is self._ours:  # else other code has since put its own around ours
            InferenceSession.__init__ = self._plain


_constructor = _Constructor()
_replacing_the_constructor = Overlapping(_constructor.replace, _constructor.restore)
