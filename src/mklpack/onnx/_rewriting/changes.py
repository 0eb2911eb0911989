"""Finds which of a rewrite's changes ONNX Runtime refuses, so that a fault of ours costs only its own node.

A rewrite asks before each change. It asks in the same order each time, and a change that is left out does not
alter those before it. So a search can try ever longer beginnings of that list.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

_MOST_IN_A_ROW = 8  # then the fault is taken for that of a whole kind, since each trial makes a session


class Change(NamedTuple):
    kind: str  # our operator, or what else is made of the node
    node: str


class Changes:
    """What one rewrite may do: all but the `refused` changes, and no more than `most` of them."""

    def __init__(self, refused: Collection[Change] = (), most: int | None = None) -> None:
        self.made: list[Change] = []
        self._refused, self._most = refused, most

    def allow(self, change: Change) -> bool:
        """Tell whether to make a change, and if so note it."""
        allowed = change not in self._refused and len(self.made) != self._most
        if allowed:
            self.made.append(change)
        return allowed


# Rewrites a model and loads it. Returns why that failed, or nothing if it did not.
Trial = Callable[[Changes], str]


def find_refused(trial: Trial) -> tuple[set[Change], list[str]]:
    """Return the changes without which a model loads, if there are any, and a sentence on each."""
    refused: set[Change] = set()
    faults: list[str] = []
    if not trial(Changes()) or trial(Changes(most=0)):
        return refused, faults

    sound: list[Change] = []
    in_a_row: Counter[str] = Counter()
    while found := _next_refused(trial, refused, len(sound)):
        (*made, culprit), why = found
        for change in made[len(sound) :]:
            in_a_row[change.kind] = 0
        sound = made
        refused.add(culprit)
        in_a_row[culprit.kind] += 1
        if in_a_row[culprit.kind] < _MOST_IN_A_ROW:
            faults.append(f"node {culprit.node!r}: {why}")
        else:
            trial(rest := Changes(refused))
            refused.update(change for change in rest.made[len(sound) :] if change.kind == culprit.kind)
            faults.append(f"all other {culprit.kind} nodes: {why}")
    return refused, faults


def _next_refused(trial: Trial, refused: set[Change], sound: int) -> tuple[list[Change], str] | None:
    """Return the shortest list of changes that fails, and why. The first `sound` are known not to."""
    failures: dict[int, tuple[list[Change], str]] = {}

    def fails(count: int) -> bool:
        if why := trial(changes := Changes(refused, count)):
            failures[count] = changes.made, why
        return bool(why)

    # Faults come in runs, so look close by first.
    step = 1
    while not (why := trial(changes := Changes(refused, sound + step))):
        if len(changes.made) < sound + step:
            return None
        sound, step = sound + step, 2 * step
    made = len(changes.made)
    if made <= sound:
        raise RuntimeError(why)  # what had loaded no longer does
    failures[made] = changes.made, why
    return failures[bisect.bisect_left(range(made), True, sound + 1, key=fails)]
