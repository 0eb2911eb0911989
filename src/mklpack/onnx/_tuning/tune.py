"""`explain` and `tune` for ONNX. The report and the search are in _base."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir
from onnxruntime import InferenceSession, OrtValue, SessionOptions

from ..._base import plans, tuning
from ..._base.outputs import outputs_in
from ..._base.report import Report
from ..._base.tuning import Layer, Run, Runner
from .._arguments import Model, Precision, original_for, source_of
from .._graphs.origins import PRODUCTS, name_of
from .._graphs.values import inputs_of, subgraphs
from .._rewriting.rewrite import DOMAIN
from .._sessions.accelerate import not_accelerating
from .._sessions.session_options import CPU, Source
from .profiling import RUNTIME, Feed, options_for, profile, records_by_node, session_for


def explain(path_or_model: Model, feed: Feed, *, precision: Precision | None = None) -> Report:
    """Run a model as `accelerate` makes it, and report who runs each node, in what precision and time.

    Parameters
    ----------
    path_or_model
        A path, an `onnx.ModelProto` or its bytes.
    feed
        The model's inputs by name, as for `InferenceSession.run`.
    precision
        As for `accelerate`.
    """
    plan = plans.as_plan(precision)
    return Report(RUNTIME, profile(source_of(path_or_model), [_checked("feed", feed)], plan))


def tune(path_or_model: Model, feeds: Iterable[Feed], *, tolerance: float = 1e-2) -> plans.Plan:
    """Return the fastest plan that can be found within a tolerance, for the `precision` of `accelerate`.

    Parameters
    ----------
    path_or_model
        A path, an `onnx.ModelProto` or its bytes.
    feeds
        A few real inputs, each a dict as for `InferenceSession.run`.
    tolerance
        It bounds the relative L2 error of each floating-point output on each feed. Shapes and other outputs
        must stay equal.
    """
    source, tolerance = source_of(path_or_model), tuning.checked_tolerance(tolerance)
    if isinstance(feeds, (Mapping, str)) or not isinstance(feeds, Iterable):
        raise TypeError(
            f"feeds must be a list of dicts, got {type(feeds).__name__}. For one feed, give [feed]"
        )
    checked = [_copied(_checked(f"feeds[{index}]", feed)) for index, feed in enumerate(feeds)]
    if not checked:
        raise ValueError("feeds is empty: tune needs at least one example of a real input")
    return tuning.tune(_Subject(source, checked), tolerance)


def _checked(name: str, feed: Any) -> dict[str, Any]:
    if not isinstance(feed, Mapping):
        raise TypeError(
            f"{name} must be a dict from the names of inputs to arrays, got {type(feed).__name__}"
        )
    return dict(feed)


def _copied(feed: dict[str, Any]) -> dict[str, Any]:
    """An iterator may fill the same arrays anew for each feed."""
    return copy.deepcopy({name: x.numpy() if isinstance(x, OrtValue) else x for name, x in feed.items()})


def _options() -> SessionOptions:
    """Several sessions are alive at once, and the threads of one must not spin while another is timed."""
    options = options_for()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class _Subject:
    def __init__(self, source: Source, feeds: list[dict[str, Any]]) -> None:
        self.source, self.feeds, self.count = source, feeds, len(feeds)
        self._latest: InferenceSession | None = None  # the next session shares its packs
        original = original_for(source, {})
        if original and DOMAIN in original.opset_imports:
            raise ValueError(
                "path_or_model has been converted, which fixes its precisions: tune the original"
            )
        self._decisive = set(map(name_of, _before_rounding(original))) if original else set()

    def plain(self) -> Runner:
        with not_accelerating():
            return self._runner(InferenceSession(self.source, _options(), [CPU]))

    def accelerated(self, plan: plans.Plan) -> Runner:
        self._latest = session_for(self.source, plan, _options())
        return self._runner(self._latest)

    def _runner(self, session: InferenceSession) -> Runner:
        names = [output.name for output in session.get_outputs()]

        def run(number: int) -> Run:
            start = time.perf_counter()
            results = session.run(None, self.feeds[number])
            seconds = time.perf_counter() - start
            return Run(outputs_in(dict(zip(names, results, strict=True))), seconds)

        return run

    def layers(self) -> list[Layer]:
        """Those that the feeds never reach stay in float32, since nothing is known of their errors."""
        plan = {"": "int8"}  # under which even a product that is kept wider gets int16
        self._latest = session_for(self.source, plan, _options())
        reached = {layer.name for layer in profile(self.source, self.feeds, plan) if layer.precision}
        layers, seen = [], set[str]()
        for group in records_by_node(self._latest).values():
            if group[0].precision not in (None, "float32") and group[0].name in reached:
                products = [record for record in group if record.kind in PRODUCTS] or group
                layers.append(tuple({record.name: None for record in products if record.name not in seen}))
                seen.update(layers[-1])
        return list(filter(None, layers))

    def decisive(self) -> set[str]:
        return self._decisive

    def profile(self, plan: plans.Plan) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for layer in profile(self.source, self.feeds, plan):
            seconds[layer.name] = seconds.get(layer.name, 0) + layer.seconds
        return seconds


def _before_rounding(model: ir.Model) -> set[ir.Node]:
    """Return the nodes whose values, and not only their shapes, reach one that rounds to whole numbers."""
    owners = {graph: node for node in model.graph.all_nodes() for graph in subgraphs(node)}
    waiting = [value for node in model.graph.all_nodes() if _rounds(node) for value in inputs_of(node)]
    seen, found = set(waiting), set()
    while waiting:
        value = waiting.pop()
        node = value.producer() or (
            owners.get(value.graph) if value.is_graph_input() and value.graph else None
        )
        if node is not None and not _is_whole(value, node):
            found.add(node)
            earlier = {
                *inputs_of(node),
                *(each for graph in subgraphs(node) for each in graph.outputs),
            } - seen
            seen |= earlier
            waiting += earlier
    return found


# A cast of what these give rounds nothing.
_GIVE_NO_FRACTION = (
    "Shape",
    "Size",
    "ArgMax",
    "ArgMin",
    "NonZero",
    "NonMaxSuppression",
    "IsNaN",
    "IsInf",
    "Equal",
    "Less",
    "Greater",
    "LessOrEqual",
    "GreaterOrEqual",
)


def _is_whole(value: ir.Value, node: ir.Node) -> bool:
    return node.op_type in _GIVE_NO_FRACTION or (node.op_type in ("TopK", "MaxPool") and value.index() == 1)


def _rounds(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return ir.DataType(node.attributes.get_int("to", 0)).is_integer()
    return node.op_type in ("Ceil", "Floor", "Round")
