"""The results as a picture: a line for each case, a mark for each runtime, a panel for each thread count."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from mklpack.bench.entrants import Entrant
from mklpack.bench.results import Results

# Okabe and Ito's colours, which the colour-blind can tell apart. Peers are hollow, each with its shape.
_COLOURS = {
    "native": "#0072B2",
    "mkl": "#D55E00",
    "torch": "#CC79A7",
    "onnxruntime": "#009E73",
    "openvino": "#E69F00",
}
_PEER_MARKERS = {"torch": "^", "onnxruntime": "s", "openvino": "D", "numpy": "v", "sgemm": "p"}
_OUR_MARKERS = {
    "": "o",
    "bfloat16": "P",
    "int16": "d",
    "int8": "X",
    "all int8": "h",
    "frozen": "*",
    "frozen int16": "d",
    "frozen int8": "X",
}
_NAMES = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "numpy": "NumPy"}


def draw(results: Results, processor: str, path: Path) -> None:
    cases = list(results.rows)
    has_peers = all(
        any(not row.entrant.is_ours and row.failure is None for row in rows) for rows in results.rows.values()
    )
    figure = Figure(figsize=(4 + 4 * len(results.peaks), 1.9 + 0.26 * len(cases)), layout="constrained")
    panels = figure.subplots(1, len(results.peaks), sharex=True, sharey=True, squeeze=False)[0]
    for axes, threads in zip(panels, results.peaks, strict=True):
        _draw_panel(axes, results, threads, has_peers)
    panels[0].set_yticks(range(len(cases)), [str(case) for case in cases])
    panels[0].set_ylim(len(cases) - 0.4, -0.6)
    figure.suptitle(processor, parse_math=False)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=1 + 2 * len(panels), frameon=False)
    figure.savefig(path, dpi=120)


def _draw_panel(axes: Axes, results: Results, threads: int, has_peers: bool) -> None:
    # Entrant -> line -> speed. A peer's ways of running in float32 are one mark, at the fastest.
    marks: dict[Entrant, dict[int, float]] = {}
    for line, rows in enumerate(results.rows.values()):
        timed = [row for row in rows if row.threads == threads and row.failure is None]
        peers = [row.seconds for row in timed if has_peers and not row.entrant.is_ours]
        for row in timed:
            plain_torch = row.entrant.runtime == "torch" and not row.entrant.precision
            entrant = Entrant("torch") if plain_torch else row.entrant
            speeds = marks.setdefault(entrant, {})
            speeds[line] = max(speeds.get(line, 0), min(peers, default=timed[0].seconds) / row.seconds)

    for entrant, speeds in marks.items():
        runtime, ours = entrant.runtime, entrant.is_ours
        axes.plot(
            list(speeds.values()),
            list(speeds),
            linestyle="",
            marker=_OUR_MARKERS.get(entrant.variant, "h") if ours else _PEER_MARKERS[runtime],
            markersize=8 if ours else 6,
            color=_COLOURS.get(runtime, "#666666"),
            fillstyle="full" if ours else "left" if entrant.variant else "none",
            zorder=4 if ours else 3,
            label=f"mklpack {entrant}"
            if ours
            else f"{_NAMES.get(runtime, runtime)} {entrant.variant}".strip(),
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=9))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.3g}\N{MULTIPLICATION SIGN}"))
    axes.update_datalim([(0.5, 0), (2, 0)])
    axes.set_xlabel(
        f"speed relative to {'the fastest peer' if has_peers else 'the first row'} (right is faster)"
    )
    axes.set_title(f"{threads} thread{'s' * (threads > 1)}")
    axes.grid(color="#e6e6e6")
    axes.tick_params(length=0)
    for spine in axes.spines.values():
        spine.set_visible(False)
