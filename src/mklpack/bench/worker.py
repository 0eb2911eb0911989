"""The process in which one runtime runs. The only timing loop is here."""

from __future__ import annotations

import gc
import importlib
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np

from mklpack.bench.cases import Arrays, Case, make_data
from mklpack.bench.entrants import Entrant
from mklpack.bench.runtimes import Call

# Calls are timed in batches of about this long, so that reading the clock costs nothing.
_BATCH_SECONDS = 1e-3
# Other threads' processor time is brought up to date at the scheduler's tick, which may be 16 ms.
_IDLE_WINDOW = 0.017
# Intel's OpenMP spins longest, for 0.2 s; but the environment can tell a runtime to spin for ever.
_IDLE_PATIENCE = 0.5


def time_calls(
    run: Callable[[], Any], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The median time of a call, over about `seconds`.

    The first call wakes threads and fills caches. It counts only if it takes the whole time.
    """
    start = clock()
    run()
    latest = clock() - start
    if latest >= seconds:
        return latest
    samples: list[float] = []
    while not samples or clock() - start < seconds:
        calls = int(_BATCH_SECONDS / max(latest, 1e-7)) + 1
        before = clock()
        for _ in range(calls):
            run()
        latest = (clock() - before) / calls
        samples.append(latest)
    return statistics.median(samples)


def wait_until_idle() -> None:
    """Return when this process's threads have stopped spinning, so that the next runtime has every core."""
    deadline = time.monotonic() + _IDLE_PATIENCE
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_WINDOW)
        if time.process_time() - before < _IDLE_WINDOW / 10:
            return


def _adapter(entrant: Entrant) -> ModuleType:
    return importlib.import_module(f"mklpack.bench.runtimes.{entrant.adapter}")


class Service:
    """What the harness can ask of a worker."""

    def __init__(self) -> None:
        self._calls: dict[tuple[Entrant, int], Call] = {}

    def version(self, entrant: Entrant) -> str:
        return str(_adapter(entrant).VERSION)

    def prepare(self, case: Case, entrant: Entrant, threads: int) -> Arrays:
        """Build the call, and return its first answer."""
        _adapter(entrant).set_threads(threads)
        call = self._calls[entrant, threads] = _adapter(entrant).prepare(
            case, make_data(case), entrant, threads
        )
        with call.context():
            return {name: np.asarray(value) for name, value in call.answer(call.run()).items()}

    def time(self, entrant: Entrant, threads: int, seconds: float) -> float:
        call = self._calls[entrant, threads]
        _adapter(entrant).set_threads(threads)
        gc.disable()
        try:
            with call.context():
                return time_calls(call.run, seconds)
        finally:
            gc.enable()

    def rest(self) -> None:
        wait_until_idle()

    def forget(self) -> None:
        self._calls.clear()


def serve(descriptor: int) -> None:
    """Answer (method, arguments) with (error, result) until the harness goes away."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the harness's to handle
    service = Service()
    with suppress(EOFError, OSError), open(descriptor, "wb") as replies:
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            reply: tuple[str | None, Any]
            try:
                reply = None, getattr(service, method)(*arguments)
            except Exception as error:  # whatever a peer raises, it fails that row alone
                reply = f"{type(error).__name__}: {' '.join(str(error).split())}", None
            replies.write(pickle.dumps(reply))
            replies.flush()
