"""What makes an InferenceSession an accelerated one.

A session keeps its arguments, and makes the object that runs the model in one method, which `set_providers`
calls again. An accelerated session has that method replaced, and is otherwise as any other, of its own class.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any, NamedTuple

from onnxruntime import InferenceSession

from ..._base import backends
from .._arguments import Precision
from .._rewriting.outcome import Outcome
from .maker import Request, SessionMaker

_OWN_PACKAGES = "mklpack.onnx.", "onnxruntime.", "contextlib"


def install_accelerator(session: InferenceSession, precision: Precision, *, says_why_none: bool) -> None:
    """Call this before the session's constructor."""
    session._create_inference_session = _Accelerator(precision, backends.get_backend(), says_why_none)


def outcome_of(session: InferenceSession) -> Outcome | None:
    """Return what became of a session's nodes, or None if its model was not rewritten."""
    return getattr(session, "_mklpack_outcome", None)


class _Accelerator(NamedTuple):
    precision: Precision
    backend: str
    says_why_none: bool

    def __call__(self, providers: Any, provider_options: Any, disabled_optimizers: Any = None) -> None:
        # A copy of a session shares this object, so only the method that calls it knows which one is meant.
        session = sys._getframe(1).f_locals["self"]
        request = Request(self.precision, self.backend, providers, provider_options, disabled_optimizers)
        result = SessionMaker(session, request).make()
        session._mklpack_outcome = result.outcome
        if result.warning and (self.says_why_none or not result.is_expected):
            warnings.warn(result.warning, stacklevel=_callers_level())


def _callers_level() -> int:
    """Return the `stacklevel` of the code that asked for a session."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OWN_PACKAGES):
        level, frame = level + 1, frame.f_back
    return level
