"""The search for the fastest plan within a tolerance, for PyTorch and for ONNX.

1. Each precision is tried on the whole model. That gives its error, and each layer's time in it.
2. From the fastest that is within the tolerance, layers move to precisions in which they are quicker. They
   move in groups, and a group that costs more than its share of the error is halved.
3. The result races the single precisions, as a whole model.

Errors are always measured at the outputs, and decide what is allowed. Times only decide what is tried, and in
what order, so a noisy machine can cost speed but never accuracy.
"""

from __future__ import annotations

import itertools
import math
import numbers
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .outputs import Outputs, difference
from .plans import Plan
from .progress import Show, progress

_FULL = "float32"
_PRECISIONS = _FULL, "int16", "bfloat16", "int8"  # by their errors
# A plan that is fitted to a few examples does worse on others, so it gets only this much of the tolerance.
_MARGIN = 0.7
_MOST_NOISE = 1e-6  # between two plain runs, as from sums in another order
_LEAST_GAIN = 0.08  # of a layer's time. Less may be noise.
_LEAST_SHARE = 0.01  # of the model's time, that a group must save to be halved
# The moves to a precision end when all moves have taken so many trials and so many seconds.
_BUDGETS = {_FULL: (1, 3), "int16": (9, 20), "bfloat16": (10, 25), "int8": (14, 40)}
_LEAST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 3, 15, 0.5

Layer = tuple[str, ...]  # the names of products that can only have one precision between them


class Run(NamedTuple):
    outputs: Outputs
    seconds: float


Runner = Callable[[int], Run]  # runs the example with that number


class Subject(Protocol):
    """A model and its examples, as a door offers them."""

    count: int  # of the examples

    def plain(self) -> Runner:
        """The model without mklpack."""

    def accelerated(self, plan: Plan) -> Runner:
        """The model as `accelerate` makes it."""

    def layers(self) -> list[Layer]:
        """Those that take a precision, roughly in the order in which they run."""

    def decisive(self) -> Collection[str]:
        """The layers whose results go on to be rounded to whole numbers, as the durations of speech are."""

    def profile(self, plan: Plan) -> Mapping[str, float]:
        """Each layer's least time over a few `rounds` of all the examples."""


def rounds() -> Iterator[int]:
    """Count the repeats of a measurement: more for a quick one."""
    start = time.perf_counter()
    for number in range(_MOST_ROUNDS):
        if number >= _LEAST_ROUNDS and time.perf_counter() - start > _TIMING_SECONDS:
            return
        yield number


def checked_tolerance(tolerance: Any) -> float:
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise TypeError(f"tolerance must be a number, got {type(tolerance).__name__}")
    if not 0 < float(tolerance) < math.inf:
        raise ValueError(f"tolerance must be positive and finite, got {tolerance}")
    return float(tolerance)


def tune(subject: Subject, tolerance: float) -> Plan:
    """Return the fastest plan that the search finds within the tolerance."""
    with progress() as show:
        return _Search(subject, tolerance, show).run()


def _plain_outputs(subject: Subject) -> list[Outputs]:
    run = subject.plain()
    right = [run(number).outputs for number in range(subject.count)]
    for number, outputs in enumerate(right):
        if not outputs:
            raise ValueError(f"the model returns no numbers to compare on example {number}")
        for place, values in outputs.items():
            if values.dtype.kind in "fc" and np.isnan(values).any():
                raise ValueError(f"without mklpack, the model has NaN in its {place} on example {number}")
        if difference(run(number).outputs, outputs).error > _MOST_NOISE:
            raise ValueError(
                f"the model's output on example {number} changes from run to run, so no error can be "
                "measured. Turn off its dropout (by eval(), in PyTorch) and its noise, and give it any "
                "state as an input"
            )
    return right


Choice = dict[Layer, str]  # a precision for each layer


class Tried(NamedTuple):
    choice: Choice
    error: float


class _Search:
    def __init__(self, subject: Subject, tolerance: float, show: Show) -> None:
        self.subject, self.tolerance, self.show = subject, tolerance, show
        show("running the plain model", 0)
        self.right = _plain_outputs(subject)
        self.order = list(range(subject.count))  # the example that last failed comes first
        self.layers = subject.layers()
        # The least error there can change a length, too seldom for a few examples to show it.
        decisive = set(subject.decisive())
        self.free = [layer for layer in self.layers if decisive.isdisjoint(layer)]
        self.seconds: dict[str, dict[Layer, float]] = {}
        self.total = 0.0  # of the whole model in float32
        self.trials, self.began = 0, 0.0  # of the moves

    def run(self) -> Plan:
        allowed = self.single_precisions()
        best = min(allowed, key=lambda each: self.estimate(each.choice))
        bound, after = max(best.error, _MARGIN * self.tolerance), {}
        self.began = time.perf_counter()
        for precision in self.seconds:
            best = after[precision] = self.move(best, precision, bound)

        self.show("timing the best plans", 0.9)
        finalists: list[Choice] = []
        for choice, _ in best, after.get("int16", best), *allowed:  # noise may have misled the later moves
            if choice not in finalists:
                finalists.append(choice)
        return self.plan(self.race(finalists))

    def plan(self, choice: Choice) -> Plan:
        return {name: choice.get(layer, _FULL) for layer in self.layers for name in layer}

    def estimate(self, choice: Choice) -> float:
        return self.total + sum(
            self.seconds[p][layer] - self.seconds[_FULL][layer] for layer, p in choice.items()
        )

    def error(self, choice: Choice, bound: float) -> float:
        """The largest over the examples, or the first that is beyond `bound`."""
        run, worst = self.subject.accelerated(self.plan(choice)), 0.0
        for number in self.order:
            try:
                worst = max(worst, difference(run(number).outputs, self.right[number]).error)
            except Exception:  # a model may refuse what a narrow layer has made
                if set(choice.values()) <= {_FULL}:
                    raise
                worst = math.inf
            if worst > bound:
                self.order.sort(key=lambda each: each != number)
                break
        return worst

    def miss_of_float32(self) -> str:
        number = self.order[0]
        error, change = difference(self.subject.accelerated({})(number).outputs, self.right[number])
        found = f"changes the result: {change}" if change else f"gives an error of {error:.1e}"
        return f"even float32 {found}, on example {number}"

    def single_precisions(self) -> list[Tried]:
        """Time the layers in each precision. Return those within the tolerance, with their errors."""
        allowed = []
        for number, precision in enumerate(_PRECISIONS if self.free else [_FULL]):
            self.show(f"trying {precision}", 0.1 * number)
            choice = dict.fromkeys(self.free, precision)
            error = self.error(choice, self.tolerance)
            if error <= self.tolerance:
                allowed.append(Tried(choice, error))
            elif precision == _FULL:
                raise ValueError(f"no plan meets a tolerance of {self.tolerance:g}: {self.miss_of_float32()}")
            try:
                times = self.subject.profile(self.plan(choice))
            except Exception:
                if error < math.inf:
                    raise
                times = dict.fromkeys(self.plan(choice), self.total)  # too slow to be tried again
            self.seconds[precision] = {
                layer: sum(times.get(name, 0) for name in layer) for layer in self.free
            }
            self.total = self.total or sum(times.values())
        return allowed

    def is_spent(self, precision: str, extra_trials: int = 0) -> bool:
        trials, seconds = _BUDGETS[precision]
        return self.trials >= trials + extra_trials and time.perf_counter() - self.began > seconds

    def move(self, best: Tried, precision: str, bound: float) -> Tried:
        """Give one precision to as many as the error allows of the layers that are quicker in it."""
        now = {layer: self.seconds[best.choice[layer]][layer] for layer in self.free}
        gains = {layer: now[layer] - self.seconds[precision][layer] for layer in self.free}
        least = _LEAST_SHARE * self.estimate(best.choice)

        def gain(group: Sequence[Layer]) -> float:
            return sum(gains[layer] for layer in group)

        def attempt(group: Sequence[Layer]) -> Tried:
            self.trials += 1
            self.show(f"moving layers to {precision}", 0.4 + 0.5 * self.trials / (self.trials + 8))
            choice = best.choice | dict.fromkeys(group, precision)
            return Tried(choice, self.error(choice, bound))

        quicker = [layer for layer in self.free if gains[layer] > _LEAST_GAIN * now[layer]]
        waiting = [quicker] if gain(quicker) > least else []
        costly: list[tuple[float, list[Layer]]] = []  # groups that fit, but must not go ahead of the others
        while waiting and not self.is_spent(precision):
            waiting.sort(key=gain)
            group = waiting.pop()
            tried = attempt(group)
            # Independent errors add as squares.
            cost, left = tried.error**2 - best.error**2, bound**2 - best.error**2
            if cost <= left * gain(group) / (gain(group) + sum(map(gain, waiting))) and tried.error <= bound:
                best = tried
                continue
            if tried.error <= bound:
                costly.append((cost / gain(group), group))
            if len(group) > 1 and gain(group) > least:
                waiting += _halves(group, gains)

        for _, group in sorted(costly):
            rest = [layer for layer in group if best.choice[layer] != precision]
            if gain(rest) > least / 4 and not self.is_spent(precision, extra_trials=2):
                tried = attempt(rest)
                best = tried if tried.error <= bound else best
        return best

    def race(self, choices: list[Choice]) -> Choice:
        """Time whole models in turns. Another must clearly beat the first, which is the search's own."""
        choices = [
            each for each in choices if self.estimate(each) < 1.5 * self.estimate(choices[0])
        ] or choices
        if len(choices) == 1:
            return choices[0]
        runners = [self.subject.accelerated(self.plan(each)) for each in choices]
        times: list[list[float]] = [[] for _ in choices]
        for turn in rounds():
            for index in range(len(choices))[:: -1 if turn % 2 else 1]:
                times[index].append(sum(runners[index](number).seconds for number in self.order))
        # Noise only adds time, so the quicker half of the rounds says most.
        typical = [statistics.mean(sorted(each)[: len(each) // 2]) for each in times]
        typical[0] *= 0.98
        return choices[typical.index(min(typical))]


def _halves(group: list[Layer], gains: Mapping[Layer, float]) -> list[list[Layer]]:
    """Neighbours stay together, as they tend to matter alike. Each half saves about as much time."""
    sums = list(itertools.accumulate(gains[layer] for layer in group))
    middle = min(range(1, len(group)), key=lambda count: abs(sums[count - 1] - sums[-1] / 2))
    return [group[:middle], group[middle:]]
