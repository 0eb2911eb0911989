"""The flags of `mklpack bench`, and the plan that they make. All are checked before any timing."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import textwrap
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mklpack._base import system
from mklpack._base.backends import load_mkl
from mklpack._base.extras import require
from mklpack.bench.cases import FAMILIES, LAYERS, MODELS, RECURRENT, Case, Shape
from mklpack.bench.entrants import ACCELERATED, BACKENDS, PEERS, PRECISIONS, Entrant, missing_packages
from mklpack.bench.suites import SUITES, Comparison, quantized, usual_shapes, whole_models

STDOUT = Path("-")
MODES = ("inference", "streaming", "training", "backward")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAX_THREADS = 1024  # peers start every thread that they are allowed


@dataclass(frozen=True)
class Plan:
    comparisons: list[Comparison]
    backends: list[str]
    peers: list[str]
    threads: list[int]
    seconds: float
    rounds: int
    json: Path | None
    plot: Path | None
    absent: list[str]  # a line for each runtime that is left out
    overview: bool  # one screen, in place of every row

    def entrants(self) -> dict[Case, list[Entrant]]:
        """Each case once, with everyone who runs it: mklpack first."""
        found: dict[Case, set[Entrant]] = {}
        for comparison, backend in itertools.product(self.comparisons, self.backends):
            for case in comparison.cases:
                ours = Entrant(backend, comparison.variant)
                found.setdefault(case, set()).update([ours, *comparison.rivals(case, backend)])
        return {
            case: [
                each
                for runtime in self.backends + self.peers
                for each in sorted(all_)
                if each.runtime == runtime
            ]
            for case, all_ in found.items()
        }


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _shape(text: str) -> Shape:
    try:
        return tuple(map(_count, text.split(",")))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"expected positive sizes such as 100,1,64,64, got {text!r}"
        ) from None


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = textwrap.fill(
        "Check and time mklpack beside the other runtimes that are installed. With a suite, --layers, "
        "--modes, --shapes and --lengths pick among its cases. Without one, they make cases of your own."
    )
    parser.epilog = "\n\n".join(
        [
            textwrap.fill(f"suites: {', '.join(SUITES)}", subsequent_indent="  ", break_on_hyphens=False),
            textwrap.fill(f"layers: {', '.join(LAYERS)}", subsequent_indent="  "),
            "\n  ".join(["shapes:", *(f"{name}: {family.axes}" for name, family in FAMILIES.items())]),
            "example: mklpack bench --layers lstm --shapes 100,8,40,256 --threads 1 2",
        ]
    )
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help="default: quick, on one screen; or one ONNX file, to see what it would gain",
    )
    add(
        "--inputs", type=Path, metavar="FILE", help="an .npz file of the ONNX file's inputs; default: made up"
    )
    add("--layers", nargs="+", choices=LAYERS, metavar="LAYER", help="default: rnn lstm gru")
    add("--modes", nargs="+", choices=MODES, metavar="MODE", help=f"{', '.join(MODES)}; default: inference")
    add("--shapes", nargs="+", type=_shape, metavar="SHAPE", help="default: those of the layer's suite")
    add("--lengths", nargs="+", choices=("equal", "spread"), help="spread is from T/10 to T; default: equal")
    add("--precisions", nargs="+", choices=PRECISIONS, default=[], help="also time quantised layers")
    add(
        "--threads", nargs="+", type=_count, default=[1], metavar="N", help="one count or several; default: 1"
    )
    add("--backends", nargs="+", choices=BACKENDS, help="default: both")
    add(
        "--peers", nargs="*", choices=PEERS, metavar="PEER", help=f"{', '.join(PEERS)}, or none; default: all"
    )
    add("--time", type=float, default=0.25, metavar="SECONDS", help="spent on each row; default: %(default)s")
    add("--rounds", type=_count, default=5, metavar="N", help="that time is split into; default: %(default)s")
    add(
        "--json",
        nargs="?",
        type=Path,
        const=STDOUT,
        metavar="FILE",
        help="write the results; default: stdout",
    )
    add("--plot", type=Path, metavar="FILE", help=f"draw the results: {', '.join(PLOT_SUFFIXES)}")


def check_common(options: argparse.Namespace) -> None:
    """Raises ValueError for a bad value of a flag that suites and ONNX files both take."""
    if not 0 < options.time < math.inf:
        raise ValueError(f"--time must be a positive number of seconds, got {options.time}")
    if max(options.threads) > MAX_THREADS:
        raise ValueError(f"--threads must be at most {MAX_THREADS}, got {max(options.threads)}")
    for flag, path in (("--json", options.json), ("--plot", options.plot)):
        if path not in (None, STDOUT) and not _can_write(path):
            raise ValueError(f"{flag}: cannot write {str(path)!r}")


def write_json(document: dict[str, Any], path: Path) -> None:
    """Write to where --json says."""
    text = json.dumps(document, indent=1, allow_nan=False)
    if path == STDOUT:
        print(text)
    else:
        path.write_text(text + "\n", encoding="utf-8")


def to_plan(options: argparse.Namespace) -> Plan:
    """Raises ValueError for flags that make no sense together, and ImportError without the bench extra."""
    check_common(options)
    if options.plot and options.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}, got {str(options.plot)!r}")
    comparisons = _comparisons(options)
    memory = system.memory_bytes()
    for case in itertools.chain.from_iterable(comparison.cases for comparison in comparisons):
        if case.least_bytes() > memory:
            raise ValueError(f"{case} does not fit in this machine's {memory / 2**30:.0f} GiB of memory")

    require("rich", extra="bench")
    require("threadpoolctl", extra="bench")
    if options.plot:
        require("matplotlib", extra="bench")
    options_used = any(case.option for comparison in comparisons for case in comparison.cases)
    accelerated = any(comparison.variant in ACCELERATED for comparison in comparisons)
    if (accelerated or options_used) and missing_packages("torch"):
        require("torch", extra="torch")
    families = {case.family for comparison in comparisons for case in comparison.cases}
    if "state-space model" in families and find_spec("transformers") is None:
        raise ValueError("the state-space models need the transformers package: pip install transformers")

    wanted = Plan(
        comparisons,
        backends=list(dict.fromkeys(options.backends or BACKENDS)),
        peers=list(dict.fromkeys(PEERS if options.peers is None else options.peers)),
        threads=sorted(set(options.threads)),
        seconds=options.time,
        rounds=options.rounds,
        json=options.json,
        plot=options.plot,
        absent=[],
        overview=not (options.suites or _describes_cases(options)),
    )
    used = dict.fromkeys(entrant.runtime for entrants in wanted.entrants().values() for entrant in entrants)
    absent = {runtime: reason for runtime in used if (reason := _why_absent(runtime))}
    if "mkl" in absent and options.backends:
        raise ValueError(f"--backends mkl: {absent['mkl']}")
    return replace(
        wanted,
        backends=[backend for backend in wanted.backends if backend not in absent],
        peers=[peer for peer in wanted.peers if peer in used and peer not in absent],
        absent=[f"{runtime} is left out: {reason}" for runtime, reason in absent.items()],
    )


def _can_write(path: Path) -> bool:
    if os.path.exists(path):
        return not path.is_dir() and os.access(path, os.W_OK)
    return os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)


def _why_absent(runtime: str) -> str | None:
    if runtime in ("mkl", "sgemm"):
        try:
            load_mkl()
        except RuntimeError as error:
            return str(error)
    if runtime in PEERS and (packages := missing_packages(runtime)):
        return f"to time it, pip install {' '.join(packages)}"
    return None


def _describes_cases(options: argparse.Namespace) -> bool:
    return bool(options.layers or options.modes or options.shapes or options.lengths)


def _suite(name: str) -> list[Comparison]:
    """The default suite does without its whole model if PyTorch is missing."""
    if name == "quick" and missing_packages("torch"):
        return [comparison for comparison in SUITES[name] if comparison.variant not in ACCELERATED]
    return SUITES[name]


def _comparisons(options: argparse.Namespace) -> list[Comparison]:
    for name in options.suites:
        if name not in SUITES:
            raise ValueError(f"there is no suite {name!r} (choose from {', '.join(SUITES)})")
    if not options.suites and _describes_cases(options):
        comparisons = _own_comparisons(options)
    else:
        comparisons = [
            replace(comparison, cases=[case for case in comparison.cases if _is_picked(case, options)])
            for name in dict.fromkeys(options.suites or ["quick"])
            for comparison in _suite(name)
        ]
        if not any(comparison.cases for comparison in comparisons):
            raise ValueError(
                f"no case of {', '.join(options.suites)} matches; name no suite to make your own"
            )

    if options.precisions:
        plain = [comparison for comparison in comparisons if not comparison.variant]
        added = [new for old in plain for new in quantized(old.title, old.cases, options.precisions)]
        if not any(comparison.cases for comparison in added):
            raise ValueError(
                "--precisions adds to float32 inference or streaming of rnn, lstm, gru or linear"
            )
        comparisons += added
    return [each for index, each in enumerate(comparisons) if each.cases and each not in comparisons[:index]]


def _is_picked(case: Case, options: argparse.Namespace) -> bool:
    choices = (options.layers, options.modes, options.shapes, options.lengths)
    values = (case.layer, case.mode, case.shape, "spread" if case.spread else "equal")
    return all(chosen is None or value in chosen for chosen, value in zip(choices, values, strict=True))


def _own_comparisons(options: argparse.Namespace) -> list[Comparison]:
    comparisons = []
    for mode, lengths in itertools.product(options.modes or ["inference"], options.lengths or ["equal"]):
        spread = lengths == "spread"
        cases = [
            case
            for layer in options.layers or RECURRENT
            for case in _own_cases(layer, mode, options.shapes, spread)
        ]
        cases = list(dict.fromkeys(cases))
        layers = [case for case in cases if case.layer not in MODELS]
        comparisons.append(Comparison(mode + ", spread lengths" * spread, layers))
        comparisons += whole_models([case for case in cases if case.layer in MODELS])
    return comparisons


def _own_cases(layer: str, mode: str, shapes: list[Shape] | None, spread: bool) -> list[Case]:
    family = FAMILIES[LAYERS[layer]]
    if mode not in family.modes:
        raise ValueError(f"--modes: {layer} has {', '.join(family.modes)}, not {mode}")
    if spread and (layer not in RECURRENT or mode == "streaming"):
        raise ValueError(f"--lengths spread is for whole sequences of a recurrent layer, not {layer} {mode}")
    for shape in shapes or []:
        text = ",".join(map(str, shape))
        if len(shape) not in family.ranks:
            raise ValueError(f"--shapes: {layer} takes {family.axes}, got {text}")
        if (layer, mode) == ("batchnorm", "training") and math.prod(shape) == shape[1]:
            raise ValueError(f"--shapes: batchnorm trains on more than one value a channel, got {text}")
    return [Case(layer, mode, shape, spread) for shape in shapes or usual_shapes(layer, mode)]
