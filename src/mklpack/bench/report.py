"""The results as tables and as JSON."""

from __future__ import annotations

import itertools
import math
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from mklpack.bench.cases import Case
from mklpack.bench.results import Results, Row, Summary

# Widths are fixed so that the tables, printed one case at a time, line up.
_ROW_COLUMNS = {"threads": 7, "time": 9, "spread": 6, "GFLOP/s": 7, "of peak": 7, "vs peers": 8}
_SUMMARY_COLUMNS = {"threads": 7, "cases": 5, "mean": 6, "worst": 6}


def _table(columns: dict[str, int], *last: str, header: bool) -> Table:
    figures = (Column(name, justify="right", width=width) for name, width in columns.items())
    return Table(Column(width=19), *figures, *last, box=None, show_header=header, padding=(0, 0, 0, 1))


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}"


def failure(row: Row) -> str:
    return f"{row.entrant}, threads {row.threads}: {row.failure}"


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def show_heading(
    console: Console, machine: dict[str, Any], versions: dict[str, str], results: Results
) -> None:
    console.print(f"{machine['cpu']}, {machine['isa']}; the default backend is {machine['backend']}")
    console.print("; ".join(f"{runtime} {version}" for runtime, version in versions.items()))
    peaks = (f"{peak / 1e9:.0f} GFLOP/s on {threads}" for threads, peak in results.peaks.items())
    console.print(f"FMA peak by thread count: {', '.join(peaks)}")
    console.print("vs peers: the fastest peer's time over this one's, so above 1 is faster\n")
    console.print(_table(_ROW_COLUMNS, header=True))


def show_case(console: Console, case: Case, results: Results) -> None:
    console.print(case.described(case.named_shape), style="bold")
    table = _table(_ROW_COLUMNS, header=False)
    for row in results.rows[case]:
        if row.failure is None:
            speed = row.flops_per_second
            table.add_row(
                str(row.entrant),
                str(row.threads),
                duration(row.seconds),
                _figure(row.spread, "{:.0%}"),
                _figure(speed and speed / 1e9, "{:.1f}"),
                _figure(results.share_of_peak(row), "{:.0%}"),
                _figure(results.ratio_to_peers(row), "{:.2f}x"),
                style="cyan" if row.entrant.is_ours else None,
            )
    if table.row_count:
        console.print(table)
    for row in results.rows[case]:
        if row.failure is not None:
            console.print(f" {failure(row)}", style="red", soft_wrap=True)


def show_summaries(console: Console, summaries: list[Summary]) -> None:
    if not summaries:
        return
    console.print("\nSpeed-ups: the geometric mean, and the worst case")
    console.print(_table(_SUMMARY_COLUMNS, header=True))
    for (title, against), group in itertools.groupby(summaries, lambda each: (each.title, each.against)):
        console.print(f"{title}, against {against}", style="bold", soft_wrap=True)
        table = _table(_SUMMARY_COLUMNS, "worst case", header=False)
        for summary in group:
            counted = len(summary.ratios)
            table.add_row(
                str(summary.entrant),
                str(summary.threads),
                str(counted) if counted == summary.cases else f"{counted}/{summary.cases}",
                f"{summary.mean:.2f}x",
                f"{summary.ratios[summary.worst_case]:.2f}x",
                f" {summary.worst_case}",
            )
        console.print(table)


def as_json(results: Results, summaries: list[Summary]) -> dict[str, Any]:
    return {
        "peak_gflops": {str(threads): peak / 1e9 for threads, peak in results.peaks.items()},
        "rows": [_row_as_json(row, results) for rows in results.rows.values() for row in rows],
        "summaries": [
            {
                "title": summary.title,
                "against": summary.against,
                **summary.entrant._asdict(),
                "threads": summary.threads,
                "cases": summary.cases,
                "compared": len(summary.ratios),
                "mean": summary.mean,
                "worst": summary.ratios[summary.worst_case],
                "worst_case": str(summary.worst_case),
            }
            for summary in summaries
        ],
    }


def _row_as_json(row: Row, results: Results) -> dict[str, Any]:
    case = asdict(row.case)
    case["lengths"] = "spread" if case.pop("spread") else "equal"
    record = {
        **case,
        **row.entrant._asdict(),
        "threads": row.threads,
        "error": None if row.error == math.inf else row.error,
        "failure": row.failure,
    }
    if row.failure is not None:
        return record
    speed = row.flops_per_second
    return record | {
        "seconds": row.seconds,
        "rounds": row.rounds,
        "spread": row.spread,
        "gflops": speed and speed / 1e9,
        "share_of_peak": results.share_of_peak(row),
        "ratio": results.ratio_to_peers(row),
    }
