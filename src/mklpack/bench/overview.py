"""The results on one screen: a line for each case, and a column for each backend and precision."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from mklpack.bench import report
from mklpack.bench.cases import MODELS, Case
from mklpack.bench.entrants import PRECISIONS
from mklpack.bench.results import Results, Row

_Columns = dict[str, tuple[str, str | None]]  # heading -> backend, precision


def show(console: Console, machine: dict[str, Any], backends: list[str], results: Results) -> None:
    first, *others = backends
    columns: _Columns = {first: (first, None)}
    columns |= {precision: (first, precision) for precision in PRECISIONS}
    columns |= {backend: (backend, None) for backend in others}
    for threads in results.peaks:
        console.print(f"{machine['cpu']}, {machine['isa']}, {threads} thread{'s' * (threads > 1)}")
        console.print(
            f"Time on the {first} backend, and speed-ups over the fastest float32 peer: above 1 is faster\n"
        )
        console.print(_table(results, threads, columns))
    console.print("\nT steps, N sequences, I inputs, H hidden units; matmul is (rows, K) by (K, M).")
    if any(case.layer in MODELS for case in results.rows):
        console.print("The model is a whole one in PyTorch, after mklpack.torch.accelerate.")
    console.print("`mklpack bench quick` shows every runtime's time, and `--help` the other suites.")
    for row in itertools.chain.from_iterable(results.rows.values()):
        if row.failure is not None:
            console.print(f"{row.case}, {report.failure(row)}", style="red", soft_wrap=True)


def _table(results: Results, threads: int, columns: _Columns) -> Table:
    figures = (Column(heading, justify="right") for heading in columns)
    time = Column("time", justify="right")
    table = Table("", "shape", time, "peer", *figures, box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for case, rows in results.rows.items():
        peer = results.baseline(case, threads)
        ours = [row for row in rows if row.entrant.is_ours and row.threads == threads and not row.failure]
        for title, line in _lines(case, ours):
            seconds = {(row.entrant.runtime, row.entrant.precision): row.seconds for row in line}
            times = [seconds.get(column) for column in columns.values()]
            theirs = peer.seconds if peer else times[0]
            table.add_row(
                title,
                case.named_shape,
                report.duration(times[0]) if times[0] else "",
                peer.entrant.runtime if peer else "itself",
                *(f"{theirs / each:.1f}x" if theirs and each else "" for each in times),
            )
    return table


def _lines(case: Case, rows: list[Row]) -> Iterator[tuple[str, list[Row]]]:
    """A whole model has a line for `accelerate` as it comes, and one for `frozen` and the precisions."""
    if case.layer in MODELS:
        yield f"{case.layer} model", [row for row in rows if row.entrant.variant == "accelerate"]
        yield "  frozen", [row for row in rows if row.entrant.variant != "accelerate"]
    else:
        yield f"{case.layer} {case.mode}", rows
