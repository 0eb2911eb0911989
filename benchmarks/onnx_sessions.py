"""What an accelerated or converted session costs in memory and in time to start, beside a plain one.

The model is ddddocr's common.onnx, from examples/requirements-data.txt. Each figure is from a new process.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # else it reports its use over the network

import numpy as np
import onnxruntime
from rich.console import Console
from rich.table import Table

import mklpack.onnx as mo

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from datafiles import data_file

FEED = {"input1": np.random.default_rng(0).random((1, 1, 64, 160), np.float32)}
FURTHER_SESSIONS = 3


class Way(NamedTuple):
    """One way to make a session."""

    name: str  # "plain", "accelerate" or "converted"
    precision: str
    path: Path
    threads: int

    def session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 3  # the file declares a wrong shape for its output
        if self.name == "accelerate":
            return mo.accelerate(self.path, options, precision=self.precision)
        if self.name == "converted":
            options.register_custom_ops_library(mo.library_path())
        return onnxruntime.InferenceSession(self.path, options)

    def session_that_has_run(self) -> onnxruntime.InferenceSession:
        session = self.session()
        session.run(None, FEED)
        return session


def megabytes(*fields: str) -> float:
    lines = (line.split() for line in Path("/proc/self/smaps_rollup").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0].rstrip(":") in fields) / 1024


def first_answer(way: Way) -> float:
    start = time.perf_counter()
    session = way.session_that_has_run()  # noqa: F841  # it is freed after the clock has stopped
    return (time.perf_counter() - start) * 1e3


def memory(way: Way) -> tuple[float, float]:
    """That of the first session, and of each further one."""
    sessions, sizes = [], [megabytes("Rss")]
    for _ in range(1 + FURTHER_SESSIONS):
        sessions.append(way.session_that_has_run())
        gc.collect()
        sizes.append(megabytes("Rss"))
    return sizes[1] - sizes[0], (sizes[-1] - sizes[1]) / FURTHER_SESSIONS


def forked_worker(way: Way) -> float:
    """The private memory of a process that is forked before the first run, once it has run."""
    session = way.session()
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        session.run(None, FEED)
        os.write(writing, str(megabytes("Private_Clean", "Private_Dirty")).encode())
        os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    return float(os.read(reading, 100))


def in_new_process(measure: Callable[[Way], object], way: Way):  # noqa: ANN201
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, way).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5, help="of the time, whose median is shown")
    arguments = parser.parse_args()

    original = data_file("ddddocr", "ddddocr/common.onnx")
    with tempfile.TemporaryDirectory() as folder:
        ways = [Way("plain", "float32", original, arguments.threads)]
        for precision in "float32", "int8":
            mo.convert(original, converted := Path(folder, f"{precision}.onnx"), precision=precision)
            ways.append(Way("accelerate", precision, original, arguments.threads))
            ways.append(Way("converted", precision, converted, arguments.threads))
        rounds = [[in_new_process(first_answer, way) for way in ways] for _ in range(arguments.rounds)]
        rows = [
            (
                way.path.stat().st_size / 2**20,
                statistics.median(times),
                *in_new_process(memory, way),
                in_new_process(forked_worker, way),
            )
            for way, times in zip(ways, zip(*rounds, strict=True), strict=True)
        ]

    titles = "File, MB", "First answer, ms", "First session, MB", "Each further, MB", "Forked worker, MB"
    table = Table("Session", *titles)
    for way, row in zip(ways, rows, strict=True):
        cells = (f"{own:.0f} ({own / plain:.2f}x)" for own, plain in zip(row, rows[0], strict=True))
        table.add_row(f"{way.name}, {way.precision}", *cells)
    Console().print(table)


if __name__ == "__main__":
    main()
