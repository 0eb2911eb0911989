"""A change to the whole process, which lasts while any thread is in a `with` block that needs it."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ..._base import system


class Overlapping:
    """The first block to begin calls `make`, and the last to end calls `undo`."""

    def __init__(self, make: Callable[[], None], undo: Callable[[], None]) -> None:
        self._make, self._undo, self._blocks = make, undo, 0
        self._lock = threading.RLock()
        system.at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._lock.release
        )

    def __enter__(self) -> None:
        with self._lock:
            if self._blocks == 0:
                self._make()
            self._blocks += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._blocks -= 1
            if self._blocks == 0:
                self._undo()
