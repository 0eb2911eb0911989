"""`mklpack bench model.onnx`: its flags and its report."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import mklpack
from mklpack._base.extras import require
from mklpack._base.progress import progress
from mklpack._base.report import printable
from mklpack.bench import arguments
from mklpack.bench.entrants import PRECISIONS
from mklpack.bench.suites import SUITES

if TYPE_CHECKING:
    from rich.table import Table

    from mklpack.bench.onnx_file import Timing

_MOST_LAYERS = 15  # in the table. --json has all.
_NOT_FOR_FILES = ("layers", "modes", "shapes", "lengths", "peers", "plot")


def is_wanted(options: argparse.Namespace) -> bool:
    """Tell whether the command names a file, and not suites."""
    names = [name for name in options.suites if name not in SUITES]
    return options.inputs is not None or any(n.lower().endswith(".onnx") or Path(n).is_file() for n in names)


def _check(options: argparse.Namespace) -> Path:
    if len(options.suites) != 1 or options.suites[0] in SUITES:
        raise ValueError("name one ONNX file, and no suite: mklpack bench model.onnx --inputs feed.npz")
    for flag in _NOT_FOR_FILES:
        if getattr(options, flag) is not None:
            raise ValueError(f"--{flag} does not go with an ONNX file")
    if len(set(options.backends or ())) > 1:
        raise ValueError("--backends takes one backend with an ONNX file")
    arguments.check_common(options)
    if not Path(options.suites[0]).is_file():
        raise ValueError(f"there is no file {options.suites[0]!r}")
    return Path(options.suites[0])


def run(options: argparse.Namespace) -> int:
    """Raises ValueError for a bad flag, file or input, and ImportError without the onnx extra."""
    path = _check(options)
    require("onnx", extra="onnx")
    version = require("onnxruntime", extra="onnx").__version__
    from rich.console import Console

    from mklpack.bench import onnx_file

    if options.backends:
        try:
            mklpack.set_backend(options.backends[0])
        except RuntimeError as error:
            raise ValueError(f"--backends: {error}") from error
    machine = mklpack.info()
    console = Console(stderr=options.json == arguments.STDOUT, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    with progress() as show:
        show("loading", 0)
        feed = onnx_file.checked_feed(path, options.inputs)
    console.print(f"{machine['cpu']}, {machine['isa']}, {machine['backend']}; onnxruntime {version}")
    shapes = ", ".join(f"{name!r} {array.shape}" for name, array in feed.items())
    console.print(
        f"inputs: {shapes}" if options.inputs else f"made-up inputs (pass --inputs for your own): {shapes}"
    )

    precisions = ["float32", *dict.fromkeys(options.precisions or PRECISIONS)]
    reports = {}
    with progress() as show:
        for number, precision in enumerate(precisions):
            show(f"profiling {precision}", number / len(precisions))
            reports[precision] = onnx_file.report_on(path, feed, precision)
    for precision in precisions[:2]:  # a reduced precision may take more nodes, and keep some wider
        console.print(f"\nin {precision}:", reports[precision].table(_MOST_LAYERS), sep="")

    timings, counts = [], sorted(set(options.threads))
    with progress() as show:
        for number, threads in enumerate(counts):
            show("making sessions", number / len(counts))
            sessions = onnx_file.sessions_for(path, threads, precisions)
            timings += onnx_file.compare(
                sessions,
                feed,
                threads,
                options.time,
                options.rounds,
                lambda done, number=number: show("timing", (number + done) / len(counts)),  # type: ignore[misc]
            )
    console.print(
        "", _table(timings), "error: the largest relative L2 error of an output, as tune bounds it", sep=""
    )
    if onnx_file.is_noisy(sessions[onnx_file.PLAIN], feed):
        console.print("The model's output changes from run to run. Turn its noise off to see the errors.")

    if options.json:
        document = {
            "machine": machine,
            "versions": {"onnxruntime": version},
            "shares": {precision: report.share for precision, report in reports.items()},
            "layers": {precision: [row._asdict() for row in report] for precision, report in reports.items()},
            "rows": [row._asdict() for row in timings],
        }
        arguments.write_json(document, options.json)
    return 0


def _table(timings: list[Timing]) -> Table:
    from rich.table import Column, Table

    from mklpack.bench.onnx_file import PLAIN
    from mklpack.bench.report import duration

    figures = (Column(name, justify="right") for name in ("threads", "time", "speed-up"))
    table = Table("", *figures, "error", box=None, pad_edge=False)
    for row in timings:
        gain = f"{row.speedup:.2f}x", printable(row.change) or f"{row.difference:.1e}"
        table.add_row(row.name, str(row.threads), duration(row.seconds), *(() if row.name == PLAIN else gain))
    return table
