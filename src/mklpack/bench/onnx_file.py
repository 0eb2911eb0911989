"""What `mklpack.onnx.accelerate` gains on one ONNX file."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from onnxruntime import InferenceSession

from mklpack._base.outputs import difference
from mklpack._base.report import Report
from mklpack.bench.onnx_inputs import Feed, made_up, read_feed, running
from mklpack.bench.worker import time_calls, wait_until_idle
from mklpack.onnx._tuning.profiling import RUNTIME, options_for, profile, session_for, timed_run

PLAIN = "onnxruntime"


class Timing(NamedTuple):
    name: str  # PLAIN, or a precision
    threads: int
    seconds: float
    speedup: float  # over the plain session: the median of the rounds' ratios
    difference: float | None  # the largest relative L2 error of an output; None if there is a `change`
    change: str  # of a shape or a label


def checked_feed(path: Path, inputs: Path | None) -> Feed:
    """The arrays of `inputs`, or made-up ones. Raises ValueError unless the model runs on them."""
    try:
        session = InferenceSession(path, options_for(1))
    except Exception as error:  # its exceptions have no base class of their own
        raise ValueError(f"ONNX Runtime cannot load {str(path)!r}: {error}") from error
    if inputs:
        return read_feed(inputs, session)
    return running(session, made_up(session.get_inputs()), "made-up inputs will not do, so pass --inputs")


def report_on(path: Path, feed: Feed, precision: str) -> Report:
    """What `explain` says, on one thread."""
    return Report(RUNTIME, profile(str(path), [feed], {"": precision}, threads=1).layers)


def sessions_for(path: Path, threads: int, precisions: Iterable[str]) -> dict[str, Any]:
    """The plain session, and ours at each precision."""
    ours = {name: session_for(str(path), name, options_for(threads)) for name in precisions}
    return {PLAIN: InferenceSession(path, options_for(threads)), **ours}


def is_noisy(session: InferenceSession, feed: Feed) -> bool:
    """Tell whether a model's output changes from run to run."""
    return difference(*(timed_run(session, feed).outputs for _ in range(2))).error > 1e-6


def compare(
    sessions: Mapping[str, Any],
    feed: Feed,
    threads: int,
    seconds: float,
    rounds: int,
    show: Callable[[float], None] = lambda done: None,
) -> list[Timing]:
    """Time each session for about `seconds`, in turns. `show` is told the share that is done."""
    right = timed_run(sessions[PLAIN], feed).outputs
    differences = {
        name: difference(timed_run(session, feed).outputs, right) for name, session in sessions.items()
    }
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for turn in range(rounds):
        show(turn / rounds)
        for name in list(sessions)[:: -1 if turn % 2 else 1]:
            run = partial(sessions[name].run, None, feed)
            if threads > 1:
                wait_until_idle()  # each session has threads of its own, which spin
                time_calls(run, seconds / rounds)  # the kernel is slow to spread threads that have slept
            times[name].append(time_calls(run, seconds / rounds))
    return [
        Timing(
            name,
            threads,
            statistics.median(own),
            statistics.median(plain / time for plain, time in zip(times[PLAIN], own, strict=True)),
            None if differences[name].change else differences[name].error,
            differences[name].change,
        )
        for name, own in times.items()
    ]
