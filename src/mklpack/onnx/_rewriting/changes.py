"""Keeps a fault of ours from costing more than the one change that has it.

ONNX Runtime has accepted the model, so any error in a rewrite is ours. One that is raised is noted, and the
rewrite goes on. One that shows only as the result is loaded is found by trials. For those, a rewrite asks
before each change, in the same order each time, and a change that is left out does not alter those before it.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

# Each trial makes a session. After so many refusals of one kind, the rest of the run is found by samples.
_MOST_IN_A_ROW = 8
_LONGEST_LIST = 500  # in characters, of the changes that have the same fault


class Change(NamedTuple):
    kind: str  # our operator, what else is done with the node, or a step for the whole model
    node: str = ""

    def __str__(self) -> str:
        return f"{self.kind} node {self.node!r}" if self.node else self.kind


class Changes:
    """What one rewrite may do, and what came of it."""

    def __init__(
        self, refused: Mapping[Change, str] | None = None, only: Collection[Change] | None = None
    ) -> None:
        """`refused` has the changes to leave out, each with why. A trial may make `only` some."""
        self.made: dict[Change, None] = {}  # in order
        self._refused, self._only = refused or {}, only
        self._faults: defaultdict[str, dict[Change, None]] = defaultdict(dict)  # by their errors

    def allow(self, change: Change) -> bool:
        """Tell whether to make a change, and if so note it."""
        if change in self._refused:
            self._faults[self._refused[change]][change] = None
            return False
        if allowed := self._only is None or change in self._only:
            self.made[change] = None
        return allowed

    def attempt(self, change: Change, make: Callable[[], None]) -> bool:
        """Make a change if it is allowed. Tell whether it was made."""
        if self.allow(change):
            with self.noting_faults(change):
                make()
                return True
        return False

    @contextlib.contextmanager
    def noting_faults(self, change: Change) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note_fault(change, error)

    def note_fault(self, change: Change, error: Exception) -> None:
        self._faults[reason_of(error)][change] = None

    def faults(self) -> list[str]:
        """Return a clause for each error."""
        lists = {why: ", ".join(map(str, changes)) for why, changes in self._faults.items()}
        return [f"{textwrap.shorten(text, _LONGEST_LIST)}: {why}" for why, text in lists.items()]


def reason_of(error: Exception) -> str:
    """ONNX Runtime calls the graph that we gave it the model."""
    return repr(error).replace("This is an invalid model. ", "")


def without_refused(trial: Callable[[Changes], object]) -> Changes:
    """Return the changes with which a model loads. `trial` rewrites it and loads it, or raises.

    If the fault is in none of the changes, all those that are left are returned, and will fail again.
    """
    refused: dict[Change, str] = {}
    sound: list[Change] = []
    in_a_row: Counter[str] = Counter()

    def failure(changes: Changes) -> str:
        try:
            trial(changes)
        except Exception as error:
            return reason_of(error)
        return ""

    @functools.cache
    def failure_of(*only: Change) -> str:
        return failure(Changes(only=set(only)))

    def refuse_first_of(waiting: list[Change]) -> bool:
        place = _first(len(waiting), lambda last: bool(failure_of(*sound, *waiting[: last + 1])))
        if place == len(waiting):
            return False
        for change in waiting[:place]:
            sound.append(change)
            in_a_row[change.kind] = 0
        culprit = waiting[place]
        refused[culprit] = failure_of(*sound, culprit)
        in_a_row[culprit.kind] += 1
        if in_a_row[culprit.kind] >= _MOST_IN_A_ROW:
            alike = [change for change in waiting[place + 1 :] if change.kind == culprit.kind]
            end = _first(len(alike), lambda index: not failure_of(*sound, alike[index]))
            refused.update(dict.fromkeys(alike[:end], refused[culprit]))
        return True

    while failure(rest := Changes(refused)) and not failure_of(*sound):
        if not refuse_first_of([change for change in rest.made if change not in sound]):
            break
    return Changes(refused)


def _first(count: int, holds: Callable[[int], bool]) -> int:
    """Return the index at which something begins to hold, or `count`. It looks close by first."""
    start, step = 0, 1
    while start < count:
        sample = min(start + step, count) - 1
        if holds(sample):
            return bisect.bisect_left(range(sample), True, start, key=holds)
        start, step = sample + 1, 2 * step
    return count
