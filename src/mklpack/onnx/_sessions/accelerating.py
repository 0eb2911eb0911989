"""`accelerating`: reaches the sessions that other code makes, by replacing their constructor for a while."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ..._base import plans
from .._arguments import Precision, checked_precision
from .._rewriting.user_nodes import BadPlan
from .accelerator import install_accelerator
from .overlapping import Overlapping


@contextlib.contextmanager
def accelerating(precision: Precision | None = None) -> Iterator[None]:
    """Accelerate each `InferenceSession` that this thread makes in a `with` block, in any library.

    It does not matter how the library imported or extended the class. The sessions stay accelerated after
    the block, and other threads are not touched. Blocks may nest: the innermost one counts. A model that has
    nothing for mklpack gets a plain session, with no warning.

    Parameters
    ----------
    precision : str or dict, optional
        As for `accelerate`. A plan is for the models that have all its names. Any others get the precision
        of its `""`, or float32.

    Returns
    -------
    context manager

    Raises
    ------
    ValueError
        If a precision is unknown; or, as the block ends, if a plan was for none of the block's models.

    Examples
    --------
    ```python
    with mklpack.onnx.accelerating(precision="int16"):
        detector = load_silero_vad(onnx=True)
    ```
    """
    block = _Block(checked_precision(precision))
    with _entering(block), _replacing_the_constructor:
        yield
    if block.mismatch and not block.has_matched:
        raise block.mismatch


def not_accelerating() -> contextlib.AbstractContextManager[None]:
    """For a block whose sessions are plain ones, even inside `accelerating`."""
    return _entering(None)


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
            install_accelerator(session, self.precision, says_why_none=False)
            constructor()
            self.has_matched = True
        except BadPlan as error:
            self.mismatch = ValueError(str(error))
            install_accelerator(
                session, plans.as_plan(self.precision).get("", "float32"), says_why_none=False
            )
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
