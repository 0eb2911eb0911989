"""Makes a fork wait until no other thread is inside ONNX Runtime.

A run takes ONNX Runtime's locks, such as its memory arena's, and a child that inherited one held would hang.
Runs are not counted, which would slow each one. The fork looks at the other threads' stacks instead, and
holds back new runs while it waits.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from onnxruntime.capi import onnxruntime_inference_collection as python_classes
from onnxruntime.capi._pybind_state import InferenceSession as NativeSession

# Not for ever: a run may itself be waiting for the thread that forks.
_LONGEST_WAIT_SECONDS = 5

_forking = threading.RLock()
_until_forked = contextlib.ExitStack()
_held_back: set[int] = set()  # the threads that are waiting to begin a run


def before_fork() -> None:
    _forking.acquire()
    for name, method in list(vars(NativeSession).items()):
        if name.startswith(("run", "initialize")):
            _until_forked.callback(setattr, NativeSession, name, method)
            setattr(NativeSession, name, _after_the_fork(getattr(NativeSession, name)))
    if gc.isenabled():  # a collection inside `sys._current_frames` can deadlock Python 3.11
        gc.disable()
        _until_forked.callback(gc.enable)
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while _is_another_thread_inside() and time.monotonic() < deadline:
        time.sleep(1e-4)


def after_in_parent() -> None:
    _until_forked.close()
    _forking.release()


def after_in_child() -> None:
    _held_back.clear()
    after_in_parent()


def _after_the_fork(run: Callable[..., Any]) -> Callable[..., Any]:
    def held_back(*arguments: Any, **keywords: Any) -> Any:
        _held_back.add(threading.get_ident())
        with _forking:
            _held_back.discard(threading.get_ident())
        return run(*arguments, **keywords)

    return held_back


def _is_another_thread_inside() -> bool:
    return any(
        frame.f_globals is vars(python_classes)
        for thread, innermost in sys._current_frames().items()
        if thread != threading.get_ident() and thread not in _held_back
        for frame, _ in traceback.walk_stack(innermost)
    )
