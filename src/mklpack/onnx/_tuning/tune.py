"""`explain` and `tune` for ONNX. The report and the search are in _base."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from onnxruntime import InferenceSession, OrtValue, SessionOptions

from ..._base import plans, tuning
from ..._base.report import Report
from ..._base.tuning import Layer, Runner
from .._arguments import Model, Precision, source_of
from .._graphs.operators import DOMAIN, PRODUCTS
from .._graphs.reading import Source, read_original
from .._sessions.accelerating import not_accelerating
from .._sessions.native import CPU
from .decisive_nodes import before_rounding
from .profiling import RUNTIME, Feed, options_for, profile, records_by_node, session_for, timed_run


def explain(path_or_model: Model, feed: Feed, *, precision: Precision | None = None) -> Report:
    """Run a model as `accelerate` makes it, and report who runs each node, in what precision and time.

    Parameters
    ----------
    path_or_model : path, onnx.ModelProto or bytes
        The model.
    feed : dict
        The model's inputs by name, as for `InferenceSession.run`. The model runs on it a few times.
    precision : str or dict, optional
        As for `accelerate`.

    Returns
    -------
    Report
        Print it, or read its `rows`: one for each node of the file, the costliest first. Each has `name`,
        `kind`, `accelerated`, `precision`, `share` of the time, and the `reason` why it was left or kept
        wider. Where several nodes run as one, the product has the time of all.

    Examples
    --------
    ```python
    print(mklpack.onnx.explain("model.onnx", {"x": x}, precision="int8"))
    ```
    """
    plan = plans.as_plan(precision)
    return Report(RUNTIME, profile(source_of(path_or_model), [_checked("feed", feed)], plan).layers)


def tune(path_or_model: Model, feeds: Iterable[Feed], *, tolerance: float = 1e-2) -> plans.Plan:
    """Return the fastest plan that can be found within a tolerance, for the `precision` of `accelerate`.

    It times the nodes, so run it on an idle machine of the kind that you deploy on.

    Parameters
    ----------
    path_or_model : path, onnx.ModelProto or bytes
        The model, which must not have been converted.
    feeds : iterable of dict
        A few real inputs, each as for `InferenceSession.run`. The tolerance is checked on these alone, so let
        them cover the lengths and levels that you expect.
    tolerance : float
        It bounds the relative L2 error of each floating-point output on each feed, against a plain session.
        Shapes and other outputs must stay equal.

    Returns
    -------
    dict
        A precision for the name of each node that can have one. It can be edited, kept as JSON, and given to
        `accelerating` and `convert` too.

    Raises
    ------
    ValueError
        If there is no feed, if a plain session's output has NaN or changes from run to run, or if even
        float32 misses the tolerance.

    Notes
    -----
    For other inputs, a plan that mixes precisions keeps 30% of the tolerance in reserve. Nodes whose results
    the model goes on to round to whole numbers, such as a speech model's durations, stay in float32: the
    least error there can change a length. So do nodes that no feed reaches. A plan holds what is asked for:
    a node that meets raw features and is given `"int8"` runs in int16.

    Examples
    --------
    ```python
    plan = mklpack.onnx.tune("model.onnx", [{"x": x} for x in recordings], tolerance=1e-3)
    session = mklpack.onnx.accelerate("model.onnx", precision=plan)
    ```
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
        original = read_original(source)
        if original and DOMAIN in original.opset_imports:
            raise ValueError(
                "path_or_model has been converted, which fixes its precisions: tune the original"
            )
        self._decisive = before_rounding(original) if original else set()

    def plain(self) -> Runner:
        with not_accelerating():
            return self._runner(InferenceSession(self.source, _options(), [CPU]))

    def accelerated(self, plan: plans.Plan) -> Runner:
        self._latest = session_for(self.source, plan, _options())
        return self._runner(self._latest)

    def _runner(self, session: InferenceSession) -> Runner:
        return lambda number: timed_run(session, self.feeds[number])

    def layers(self) -> list[Layer]:
        """Those that the feeds never reach stay in float32, since nothing is known of their errors."""
        plan = {"": "int8"}  # under which even a product that is kept wider gets int16
        self._latest, timed = profile(self.source, self.feeds, plan)
        reached = {layer.name for layer in timed if layer.precision}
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
        for layer in profile(self.source, self.feeds, plan).layers:
            seconds[layer.name] = seconds.get(layer.name, 0) + layer.seconds
        return seconds
