"""Carry out a plan, showing each case as it finishes."""

from __future__ import annotations

from contextlib import closing

from rich.console import Console
from rich.progress import Progress

import mklpack
from mklpack.bench import overview, report
from mklpack.bench.arguments import STDOUT, Plan, write_json
from mklpack.bench.harness import Harness, measure_peak
from mklpack.bench.results import Results


def run(plan: Plan) -> int:
    """Return the exit status: 1 if mklpack failed or was wrong on any case."""
    console = Console(stderr=plan.json == STDOUT, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 120  # a file or a pipe has no edge to wrap at
    for line in plan.absent:
        console.print(line, soft_wrap=True)

    machine, entrants = mklpack.info(), plan.entrants()
    results = Results({threads: measure_peak(threads) for threads in plan.threads})
    # The bar is redrawn between cases only: a thread to animate it would take a core from the runtimes.
    progress = Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    harness = Harness(plan.backends + plan.peers, plan.threads, plan.seconds, plan.rounds)
    with closing(harness), progress:
        task = progress.add_task("loading", total=len(entrants))
        versions = harness.versions()
        if not plan.overview:
            report.show_heading(console, machine, versions, results)
        for done, case in enumerate(entrants):
            progress.update(task, description=str(case), completed=done, refresh=True)
            results.rows[case] = harness.run(case, entrants[case])
            if not plan.overview:
                report.show_case(console, case, results)

    summaries = results.summaries(plan.comparisons, plan.backends)
    if plan.overview:
        overview.show(console, machine, plan.backends, results)
    else:
        report.show_summaries(console, summaries)
    if plan.json:
        document = {"machine": machine, "versions": versions, **report.as_json(results, summaries)}
        write_json(document, plan.json)
    if plan.plot:
        from mklpack.bench.plot import draw  # Matplotlib is slow to import

        draw(results, f"{machine['cpu']}, {machine['isa']}", plan.plot)
    return int(any(row.failure for rows in results.rows.values() for row in rows if row.entrant.is_ours))
