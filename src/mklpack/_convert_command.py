"""`mklpack convert`: `mklpack.onnx.convert` from a shell."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

from ._base import system
from ._base.extras import require
from ._bindings.numpy.engine import PRECISIONS


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="the ONNX file to read")
    parser.add_argument("target", type=Path, help="the file to write")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--precision", choices=list(PRECISIONS), help="of mklpack's nodes (default: float32)")
    choice.add_argument(
        "--tolerance",
        type=float,
        help="choose each node's precision, so that no output's relative error on --inputs is above this",
    )
    parser.add_argument(
        "--inputs",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FEED.npz",
        help="real inputs for --tolerance: a file for each call, as numpy.savez writes it",
    )


def run(options: argparse.Namespace) -> None:
    """Write the file, and say what to ship with it."""
    if (options.tolerance is None) != (options.inputs is None):
        raise ValueError("--tolerance and --inputs go together")

    from . import onnx
    from .bench.onnx_inputs import read_feed

    precision = options.precision
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        if options.inputs:
            session = require("onnxruntime", extra="onnx").InferenceSession(options.model)
            feeds = [read_feed(path, session) for path in options.inputs]
            del session  # tune makes its own
            precision = onnx.tune(options.model, feeds, tolerance=options.tolerance)
            counts = ", ".join(f"{count} in {name}" for name, count in Counter(precision.values()).items())
            print(f"plan: {counts or 'all in float32'}")
        onnx.convert(options.model, options.target, precision=precision)
    for warning in warned:
        print(f"warning: {warning.message}", file=sys.stderr)

    library = Path(onnx.library_path())
    print(f"wrote {options.target}. To run it, ONNX Runtime needs these two, with the first registered:")
    print(f"  {library}\n  {library.with_name(system.ENGINE_LIBRARY)}")
