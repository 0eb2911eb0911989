"""`mklpack bench model.onnx`: its flags and its report."""

from __future__ import annotations

import argparse
import math
import sys
from functools import partial
from pathlib import Path

import mklpack
from mklpack._base.extras import require
from mklpack.bench import arguments
from mklpack.bench.entrants import PRECISIONS
from mklpack.bench.suites import SUITES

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
    from mklpack.bench import onnx_file
    from mklpack.bench.report import duration

    if options.backends:
        try:
            mklpack.set_backend(options.backends[0])
        except RuntimeError as error:
            raise ValueError(f"--backends: {error}") from error
    machine = mklpack.info()
    feed = onnx_file.checked_feed(path, options.inputs)
    show = partial(print, file=sys.stderr if options.json == arguments.STDOUT else sys.stdout, flush=True)
    show(f"{machine['cpu']}, {machine['isa']}, {machine['backend']}; onnxruntime {version}")
    shapes = ", ".join(f"{name!r} {array.shape}" for name, array in feed.items())
    show(f"inputs: {shapes}" if options.inputs else f"made-up inputs (pass --inputs for your own): {shapes}")

    precisions = ["float32", *dict.fromkeys(options.precisions or PRECISIONS)]
    shares: dict[str, float] = {}
    described = None
    for precision in precisions:
        outcome, shares[precision] = onnx_file.survey(path, feed, machine["backend"], precision)
        taken = ", ".join(f"{count} {operator}" for operator, count in outcome.taken.items())
        if taken != described:  # a reduced precision may take more nodes
            show(f"{precision}: mklpack takes {taken or 'no node'}, with {shares[precision]:.0%} of the time")
            for reason in outcome.reasons():
                show(f"  {reason}")
        described = taken

    show(f"\n{'':12} {'threads':>7} {'time':>10} {'speed-up':>9} {'difference':>11}")
    timings = []
    for threads in sorted(set(options.threads)):
        sessions = onnx_file.sessions_for(path, threads, precisions)
        for row in onnx_file.compare(sessions, feed, threads, options.time, options.rounds):
            figures = "" if row.name == onnx_file.PLAIN else f" {row.speedup:8.2f}x {row.difference:11.1e}"
            show(f"{row.name:12} {threads:7} {duration(row.seconds):>10}{figures}")
            timings.append(
                row._asdict() | {"difference": row.difference if row.difference < math.inf else None}
            )
    show("difference: the largest change of an output, relative to max(1, its largest value)")

    if options.json:
        document = {
            "machine": machine,
            "versions": {"onnxruntime": version},
            "shares": shares,
            "rows": timings,
        }
        arguments.write_json(document, options.json)
    return 0
