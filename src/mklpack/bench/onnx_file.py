"""What `mklpack.onnx.accelerate` gains on one ONNX file."""

from __future__ import annotations

import json
import math
import re
import statistics
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from mklpack._base.arrays import Array
from mklpack.bench.worker import time_calls, wait_until_idle
from mklpack.onnx import accelerate
from mklpack.onnx._optimizer import optimize
from mklpack.onnx._outcome import Outcome
from mklpack.onnx._protos import nested, subgraphs
from mklpack.onnx._rewrite import rewrite

Feed = dict[str, Array]

PLAIN = "onnxruntime"
_MADE_UP_LENGTH = 100
_PROFILED_RUNS = 5


class Timing(NamedTuple):
    name: str  # PLAIN, or a precision
    threads: int
    seconds: float
    speedup: float  # over the plain session: the median of the rounds' ratios
    difference: float  # from its outputs, relative to max(1, their largest value)


def options_for(threads: int) -> onnxruntime.SessionOptions:
    """The defaults, but for the threads. Errors are raised, and need not be logged too."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return options


def checked_feed(path: Path, inputs: Path | None) -> Feed:
    """The arrays of `inputs`, or made-up ones. Raises ValueError unless the model runs on them."""
    try:
        session = onnxruntime.InferenceSession(path, options_for(1))
    except Exception as error:  # its exceptions have no base class of their own
        raise ValueError(f"ONNX Runtime cannot load {str(path)!r}: {error}") from error
    feed = _read_feed(inputs) if inputs else {each.name: _make_up(each) for each in session.get_inputs()}
    try:
        session.run(None, feed)
    except Exception as error:
        advice = (
            "--inputs does not suit the model" if inputs else "made-up inputs will not do, so pass --inputs"
        )
        raise ValueError(f"{advice}: {error}") from error
    return feed


def _read_feed(path: Path) -> Feed:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"--inputs: cannot read {str(path)!r} as an .npz file of arrays: {error}") from error


def _make_up(declared: Any) -> Array:
    """A batch of one, and 100 along any other free axis. Whole numbers are ones, or 100 for lengths."""
    match = re.fullmatch(r"tensor\((float|double|float16|bool|u?int(?:8|16|32|64))\)", declared.type)
    if not match:
        raise ValueError(f"cannot make up a {declared.type} for {declared.name!r}, so pass --inputs")
    dtype = np.dtype({"float": "float32"}.get(match[1], match[1]))
    free = [axis for axis, length in enumerate(declared.shape) if not isinstance(length, int)]
    batch = [axis for axis in free if re.search(r"batch|^[nb]$", str(declared.shape[axis]), re.IGNORECASE)]
    shape = [
        1 if axis in (batch or free[:1]) else _MADE_UP_LENGTH if axis in free else length
        for axis, length in enumerate(declared.shape)
    ]
    if dtype.kind == "f":
        return np.random.default_rng(0).standard_normal(shape).astype(dtype)
    return np.full(shape, _MADE_UP_LENGTH if "len" in declared.name.lower() else 1, dtype)


def survey(path: Path, feed: Feed, backend: str, precision: str) -> tuple[Outcome, float]:
    """The nodes that we take, and their share of the time that ONNX Runtime's profiler sees on one thread."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = ir.to_proto(optimize(str(path), options_for(1)).model())
        nodes = list(nested(model.graph.node))
        for number, node in enumerate(nodes):
            node.name = f"node{number}"
        enclosing = {node.name for node in nodes if any(subgraphs(node))}  # their time is that of other nodes
        (folder / "named.onnx").write_bytes(model.SerializeToString())
        outcome = rewrite(ir.load(folder / "named.onnx"), precision)
        ours = {record.name for record in outcome.records if record.operator}

        options = options_for(1)
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
        session = onnxruntime.InferenceSession(folder / "named.onnx", options)
        for _ in range(_PROFILED_RUNS):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())

    first_run = next((event for event in events if event["name"] == "model_run"), {"ts": 0, "dur": 0})
    warm = [event for event in events if event["ts"] >= first_run["ts"] + first_run["dur"]] or events
    times = [(e["name"].removesuffix("_kernel_time"), e["dur"]) for e in warm if e["cat"] == "Node"]
    total = sum(time for node, time in times if node not in enclosing)
    return outcome, sum(time for node, time in times if node in ours) / max(total, 1)


def sessions_for(path: Path, threads: int, precisions: Iterable[str]) -> dict[str, Any]:
    """The plain session, and ours at each precision."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "accelerate swapped no node")  # the survey says why
        ours = {name: accelerate(path, options_for(threads), precision=name) for name in precisions}
    return {PLAIN: onnxruntime.InferenceSession(path, options_for(threads)), **ours}


def compare(
    sessions: Mapping[str, Any], feed: Feed, threads: int, seconds: float, rounds: int
) -> list[Timing]:
    """Time each session for about `seconds`, in turns."""
    right = sessions[PLAIN].run(None, feed)
    differences = {name: _difference(session.run(None, feed), right) for name, session in sessions.items()}
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for turn in range(rounds):
        for name in list(sessions)[:: -1 if turn % 2 else 1]:
            run = partial(sessions[name].run, None, feed)
            if threads > 1:
                wait_until_idle()  # each session has threads of its own, which spin
                time_calls(run, seconds / rounds)  # the kernel is slow to spread threads that have slept
            times[name].append(time_calls(run, seconds / rounds))
    return [
        Timing(
            name,
            threads,
            statistics.median(own),
            statistics.median(plain / time for plain, time in zip(times[PLAIN], own, strict=True)),
            differences[name],
        )
        for name, own in times.items()
    ]


def _difference(got: Any, want: Any) -> float:
    """Outputs may be sequences and maps too. Other shapes, labels or NaNs are infinitely different."""
    if isinstance(want, dict):
        return _difference(list(got.values()), list(want.values()))
    if isinstance(want, list):
        return max(map(_difference, got, want), default=0.0) if len(got) == len(want) else math.inf
    got, want = np.asarray(got), np.asarray(want)
    if want.dtype.kind not in "fiub" or got.shape != want.shape:
        return 0.0 if np.array_equal(got, want) else math.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    return float(np.abs(got[finite] - want[finite]).max(initial=0) / np.abs(want[finite]).max(initial=1))
