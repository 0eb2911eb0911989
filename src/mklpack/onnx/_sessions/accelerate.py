"""`accelerate` and `accelerating`: ONNX Runtime's own sessions, with our operators in place of some nodes.

An InferenceSession keeps its arguments, and makes the object that runs the model in one method, which
`set_providers` calls again. An accelerated session has that method replaced, and is otherwise as any other.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from onnxruntime import SessionOptions
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ..._base import backends, plans
from .._arguments import Model, Precision, checked_precision, source_of
from .._rewriting.outcome import Outcome
from . import forks
from .maker import BadPlan, Request, SessionMaker
from .overlapping import Overlapping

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
    _Accelerator(session, checked_precision(precision), says_why_none=True)
    try:
        with not_accelerating():
            session.__init__(source, sess_options, providers, provider_options, **kwargs)
    except BadPlan as error:
        raise error.args[0] from None
    return session


@contextlib.contextmanager
def accelerating(precision: Precision | None = None) -> Iterator[None]:
    """Accelerate each `InferenceSession` that this thread makes in a `with` block, in any library.

    The sessions stay accelerated after the block. Blocks may nest: the innermost one counts.

    Parameters
    ----------
    precision
        As for `accelerate`. A plan is for the models that have all its names; any others get the precision of
        its "", or float32. If it is for none of them, the block ends with a `ValueError`.
    """
    block = _Block(checked_precision(precision))
    with _entering(block), _replacing_the_constructor:
        yield
    if block.mismatch and not block.has_matched:
        raise block.mismatch


def not_accelerating() -> contextlib.AbstractContextManager[None]:
    """For a block whose sessions are plain ones, even inside `accelerating`."""
    return _entering(None)


def outcome_of(session: InferenceSession) -> Outcome | None:
    """Return what became of a session's nodes, or None if its model was not rewritten."""
    accelerator = vars(session).get("_create_inference_session")
    return accelerator.outcome if isinstance(accelerator, _Accelerator) else None


class _Accelerator:
    """Stands for one session's `_create_inference_session`."""

    def __init__(self, session: InferenceSession, precision: Precision, *, says_why_none: bool) -> None:
        self.outcome: Outcome | None = None
        self._session = weakref.ref(session)  # a cycle would put off freeing its weights
        self._precision, self._backend, self._says_why_none = precision, backends.get_backend(), says_why_none
        session._create_inference_session = self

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


class _Block:
    """One use of `accelerating`. A library may make sessions of several models in it."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.thread = threading.get_ident()  # a thread that is started in a block may inherit its context
        self.has_matched = False  # whether a model has had all the names of a plan
        self.mismatch: ValueError | None = None

    def construct(self, session: InferenceSession, constructor: Callable[[], None]) -> None:
        # The library's user cannot help a model that has nothing for us.
        try:
            _Accelerator(session, self.precision, says_why_none=False)
            constructor()
            self.has_matched = True
        except BadPlan as error:
            self.mismatch = ValueError(str(error.args[0]))
            _Accelerator(session, plans.as_plan(self.precision).get("", "float32"), says_why_none=False)
            constructor()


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
        with not_accelerating():
            return block.construct(session, lambda: plain(session, *args, **kwargs))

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

# The last to be registered runs first, so the threads that a fork waits for can still take our other locks.
os.register_at_fork(
    before=forks.before_fork, after_in_parent=forks.after_in_parent, after_in_child=forks.after_in_child
)
