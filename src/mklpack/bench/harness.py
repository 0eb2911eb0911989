"""Check, then time, everyone who runs a case.

Each runtime has a process of its own, so it shares no thread pool, OpenMP library or heap with another, and
a crash fails one row. Only one process works at a time.
"""

from __future__ import annotations

import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from mklpack._base import system
from mklpack._bindings.numpy.engine import fma_peak
from mklpack.bench.cases import MODELS, Arrays, Case
from mklpack.bench.entrants import Entrant
from mklpack.bench.results import Row
from mklpack.bench.runtimes import with_numpy

# A worker replies on its standard output, so from the start it prints to its standard error.
_START = (
    "import os, sys; replies = os.dup(1); os.dup2(2, 1); sys.path[:] = sys.argv[1:]; "
    "from mklpack.bench.worker import serve; serve(replies)"
)


class Failure(Exception):
    """A runtime raised, or its process died."""


def worker_environment() -> dict[str, str]:
    environment = dict(os.environ)
    # These hold OpenBLAS to an older processor's kernels, which would flatter us beside NumPy.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        environment.pop(name, None)
    # Both runtimes report to their makers unless told not to before they are imported. Versions of OpenVINO
    # that predate its variable stay silent in CI.
    return environment | {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}


class Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-c", _START, *sys.path]
        self.process = subprocess.Popen(
            command, env=worker_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.process.stdin and self.process.stdout
        self._requests, self._replies = self.process.stdin, self.process.stdout

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of `worker.Service`."""
        try:
            self._requests.write(pickle.dumps((method, arguments)))
            self._requests.flush()
            error, result = pickle.load(self._replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):  # ValueError: we have hung up
            self._hang_up()  # which ends a worker that still lives
            raise Failure(f"its process ended with status {self.process.wait()}") from None
        if error:
            raise Failure(error)
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._hang_up()

    def _hang_up(self) -> None:
        self._replies.close()
        with suppress(OSError):  # for a request that it never read
            self._requests.close()


def reference(case: Case) -> Arrays:
    """The right answer, in float64."""
    if case.layer in MODELS:
        from mklpack.bench.runtimes import torch_models  # PyTorch is optional

        return torch_models.reference(case)
    if case.option:
        from mklpack.bench.runtimes import torch_loops

        return torch_loops.reference(case)
    return with_numpy.reference(case)


def error_of(case: Case, answer: Arrays, right: Arrays, is_narrowed: bool = False) -> float:
    """The worst error of any array, relative to its largest right value. Infinite for a malformed one.

    For a published model in a narrow precision it is the relative L2 error, which `tune` goes by too.
    """
    # A model's outputs and gradients may all be far below 1.
    floor = 1e-3 if case.layer in MODELS else 1
    errors = []
    for name, want in right.items():
        if name not in answer or answer[name].shape != want.shape:
            return math.inf
        difference = np.abs(answer[name] - want)
        if case.spread and name == "y":  # a padded run has outputs in the padding too
            difference = np.where(case.live(), difference, 0)
        if is_narrowed and case.family == "published model":
            errors.append(np.linalg.norm(difference) / np.linalg.norm(want))
        else:
            errors.append(difference.max() / max(floor, np.abs(want).max()))
    return math.inf if np.isnan(errors).any() else float(max(errors))


def measure_peak(threads: int) -> float:
    """The float32 FLOP/s of that many threads, in a loop that never leaves the registers."""
    threads = min(threads, len(system.processors()))
    barrier = threading.Barrier(threads)

    def spin(_: int) -> tuple[float, float, float]:
        barrier.wait()
        start = time.perf_counter()
        return start, fma_peak(10_000_000), time.perf_counter()

    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            starts, flops, ends = zip(*pool.map(spin, range(threads)), strict=True)
            best = max(best, sum(flops) / (max(ends) - min(starts)))
    return best


class Harness:
    def __init__(self, runtimes: list[str], threads: list[int], seconds: float, rounds: int) -> None:
        self.threads, self.seconds, self.rounds = threads, seconds, rounds
        self.workers = {runtime: Worker() for runtime in runtimes}

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def versions(self) -> dict[str, str]:
        """Import every runtime, all at once."""

        def version(runtime: str) -> str:
            try:
                return str(self.workers[runtime].ask("version", Entrant(runtime)))
            except Failure as failure:
                return f"failed to load ({failure})"

        with ThreadPoolExecutor(len(self.workers)) as pool:
            names = ["mklpack" if Entrant(runtime).is_ours else runtime for runtime in self.workers]
            return dict(zip(names, pool.map(version, self.workers), strict=True))

    def run(self, case: Case, entrants: list[Entrant]) -> list[Row]:
        rows = [Row(case, entrant, threads) for threads in self.threads for entrant in entrants]
        self._check(case, rows)
        for turn in range(self.rounds):
            # Going round, and back, spreads any drift of the machine's speed over everyone.
            for row in reversed(rows) if turn % 2 else rows:
                if row.failure is None:
                    with self._turn(row) as worker:
                        seconds = worker.ask("time", row.entrant, row.threads, self.seconds / self.rounds)
                        row.rounds.append(seconds / case.steps_per_call)
        for row in rows:
            with self._turn(row, busy=False) as worker:
                worker.ask("forget")
        return rows

    def _check(self, case: Case, rows: list[Row]) -> None:
        right = {each: reference(each) for each in {row.entrant.runs(case) for row in rows}}
        for row in rows:
            with self._turn(row) as worker:
                own = row.entrant.runs(case)
                answer = worker.ask("prepare", own, row.entrant, row.threads)
                row.error = error_of(own, answer, right[own], row.entrant.precision is not None)
                if row.error > row.entrant.tolerance:
                    row.failure = f"wrong answer: off by {row.error:.1e}, allowed {row.entrant.tolerance:.1e}"

    @contextmanager
    def _turn(self, row: Row, busy: bool = True) -> Iterator[Worker]:
        """Lend a row its worker, and record a failure in the row."""
        worker = self.workers[row.entrant.runtime]
        try:
            yield worker
            if busy and row.threads > 1:
                worker.ask("rest")
        except Failure as failure:
            row.failure = row.failure or str(failure)
            if worker.process.poll() is not None:
                worker.close()
                self.workers[row.entrant.runtime] = Worker()
