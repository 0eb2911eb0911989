"""Times each node of the user's file with ONNX Runtime's profiler, in the session that `accelerate` makes."""

from __future__ import annotations

import bisect
import json
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnxruntime import InferenceSession, SessionOptions

from ..._base.outputs import outputs_in
from ..._base.plans import Plan
from ..._base.report import NO_SUCH_OPERATOR, NOT_REACHED, Timed
from ..._base.tuning import Run, rounds
from .._arguments import Precision
from .._graphs.operators import PRODUCTS
from .._graphs.reading import Source
from .._rewriting.outcome import Record
from .._sessions.accelerate import accelerate
from .._sessions.accelerator import outcome_of
from .._sessions.native import CPU

Feed = Mapping[str, Any]

RUNTIME = "ONNX Runtime"
_OURS = "Dense", "Convolution", "Recurrent", "Cell", "CellLoop", "Formula", "Guard"
_ENCLOSING = "If", "Loop", "Scan"  # their time is that of other nodes


class Profile(NamedTuple):
    session: InferenceSession
    layers: list[Timed]


def options_for(threads: int = 0) -> SessionOptions:
    """The defaults, but for the threads. Errors are raised, and need not be logged too."""
    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return options


def session_for(source: Source, precision: Precision, options: SessionOptions) -> InferenceSession:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "accelerate swapped no node")  # its rows say why
        warnings.filterwarnings("ignore", "precision has no effect")
        return accelerate(source, options, [CPU], precision=precision)


def timed_run(session: InferenceSession, feed: Feed) -> Run:
    start = time.perf_counter()
    results = session.run(None, feed)
    seconds = time.perf_counter() - start
    names = [output.name for output in session.get_outputs()]
    return Run(outputs_in(dict(zip(names, results, strict=True))), seconds)


def records_by_node(session: InferenceSession) -> dict[str, list[Record]]:
    """For each node that a session runs, the user's nodes whose work it does. Products come first."""
    outcome, groups = outcome_of(session), defaultdict(list)
    for record in outcome.records if outcome else ():
        if record.node is not None and record.kind != "Constant":
            groups[record.node].append(record)
    return {node: sorted(group, key=lambda each: each.kind not in PRODUCTS) for node, group in groups.items()}


def profile(source: Source, feeds: Sequence[Feed], plan: Plan, threads: int = 0) -> Profile:
    """Return each node's least time over a few rounds of all the feeds."""
    with tempfile.TemporaryDirectory() as folder:
        options = options_for(threads)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = session_for(source, plan, options)
        try:
            for _ in rounds():
                for feed in feeds:
                    session.run(None, dict(feed))
        finally:
            path = session.end_profiling()
        events = json.loads(Path(path).read_bytes(), strict=False)
    return Profile(session, _layers(records_by_node(session), _least_times(events, len(feeds))))


def _least_times(events: list[dict[str, Any]], runs_in_a_round: int) -> dict[tuple[str, str], float]:
    """Return seconds by a node's name and operator."""
    starts = [event["ts"] for event in events if event["name"] == "model_run"][::runs_in_a_round]
    sums: dict[tuple[str, str], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            node = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]
            # The profiler rounds down to whole microseconds.
            sums[node][bisect.bisect(starts, event["ts"])] += (
                0 if node[1] in _ENCLOSING else event["dur"] + 0.5
            )
    # It may have run out of room in its last round.
    return {node: 1e-6 * min(list(each.values())[:-1] or each.values()) for node, each in sums.items()}


def _layers(groups: dict[str, list[Record]], times: dict[tuple[str, str], float]) -> list[Timed]:
    seconds: dict[str, float] = {}
    others = []
    names = {name for name, _ in times}
    unseen = {node: group[0] for node, group in groups.items() if node not in names}
    for (name, operator), duration in times.items():
        node = name if name in groups else _renamed(name, operator, unseen)
        if node is not None:
            seconds[node] = seconds.get(node, 0) + duration
        elif operator in _OURS and not groups:  # the file has been converted
            others.append(Timed(name, operator, "as converted", duration, ""))
        else:  # ONNX Runtime has added it
            others.append(Timed(name, operator, None, duration, NO_SUCH_OPERATOR))

    layers = []
    for node, (chief, *fused) in groups.items():
        layers.append(_timed(chief, seconds.get(node)))
        for record in fused:  # their time is the chief's
            has_own = record.kind in PRODUCTS or record.operator is None
            record = record if has_own else record._replace(precision=None, reason="")
            layers.append(_timed(record, 0 if node in seconds else None))
    return layers + others


def _renamed(name: str, operator: str, unseen: dict[str, Record]) -> str | None:
    """Find a node that ONNX Runtime has given another layout, or that has no name in what it runs."""
    alike = [node for node, record in unseen.items() if operator.removeprefix("Fused") == record.kind]
    echoed = [node for node in alike if name.startswith(unseen[node].name)]
    node = max(echoed, key=len) if echoed else next(iter(alike), None)
    if node is not None:
        del unseen[node]
    return node


def _timed(record: Record, seconds: float | None) -> Timed:
    if record.operator is None:
        return Timed(record.name, record.kind, None, seconds or 0, record.reason or NO_SUCH_OPERATOR)
    if seconds is None:
        return Timed(record.name, record.kind, None, 0, NOT_REACHED)
    return Timed(record.name, record.kind, record.precision or "float32", seconds, record.reason)
