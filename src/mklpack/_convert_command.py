"""`mklpack convert`: `mklpack.onnx.convert` from a shell."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from ._base import system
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


def _read_feeds(model: Path, paths: list[Path]) -> list[dict[str, Any]]:
    """Raises ValueError, with the file's name, unless the model runs on each."""
    from onnxruntime import InferenceSession

    from .bench.onnx_inputs import read_feed

    session, feeds = InferenceSession(model), [read_feed(path) for path in paths]
    for path, feed in zip(paths, feeds, strict=True):
        for each in session.get_inputs():
            if each.type == "tensor(float)" and each.name in feed and feed[each.name].dtype.kind == "f":
                feed[each.name] = feed[each.name].astype("float32", copy=False)  # NumPy's default is float64
        try:
            session.run(None, feed)
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own
            raise ValueError(f"--inputs: {str(path)!r} does not suit the model: {error}") from error
    return feeds


def run(options: argparse.Namespace) -> None:
    """Write the file, and say what to ship with it."""
    if (options.tolerance is None) != (options.inputs is None):
        raise ValueError("--tolerance and --inputs go together")

    from . import onnx

    precision = options.precision
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        if options.inputs:
            feeds = _read_feeds(options.model, options.inputs)
            precision = onnx.tune(options.model, feeds, tolerance=options.tolerance)
            counts = ", ".join(f"{count} in {name}" for name, count in Counter(precision.values()).items())
            print(f"plan: {counts or 'all in float32'}")
        onnx.convert(options.model, options.target, precision=precision)
    for warning in warned:
        print(f"warning: {warning.message}", file=sys.stderr)

    library = Path(onnx.library_path())
    print(f"wrote {options.target}. To run it, ONNX Runtime needs these two, with the first registered:")
    print(f"  {library}\n  {library.with_name(system.ENGINE_LIBRARY)}")
