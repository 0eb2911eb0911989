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
    "compile": "#000000",
    "onnxruntime": "#009E73",
    "openvino": "#E69F00",
}
# The variants of `native` differ in colour too: a run of one backend is mostly about them.
_VARIANT_COLOURS = {"frozen": "#56B4E9", "int16": "#117733", "int8": "#882255"}
_PEER_MARKERS = {
    "torch": "^",
    "compile": ">",
    "onnxruntime": "s",
    "openvino": "D",
    "numpy": "v",
    "sgemm": "p",
}
_OUR_MARKERS = {
    "": "o",
    "accelerate": "o",
    "bfloat16": "P",
    "int16": "d",
    "int8": "X",
    "all int8": "h",
    "frozen": "s",
    "frozen int16": "d",
    "frozen int8": "X",
}
_NAMES = {
    "torch": "PyTorch",
    "compile": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "numpy": "NumPy",
}


def draw(results: Results, processor: str, path: Path) -> None:
    cases = list(results.rows)
    baselines = [results.baseline(case, threads) for case in cases for threads in results.peaks]
    peers = {row.entrant.runtime for row in baselines if row} if all(baselines) else set()
    figure = Figure(figsize=(4 + 4 * len(results.peaks), 1.9 + 0.26 * len(cases)), layout="constrained")
    panels = figure.subplots(1, len(results.peaks), sharex=True, sharey=True, squeeze=False)[0]
    for axes, threads in zip(panels, results.peaks, strict=True):
        _draw_panel(axes, results, threads, peers)
    panels[0].set_yticks(range(len(cases)), [case.described(case.named_shape) for case in cases])
    panels[0].set_ylim(len(cases) - 0.4, -0.6)
    figure.suptitle(processor, parse_math=False)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3 * len(panels), frameon=False)
    figure.savefig(path, dpi=120)


def _label(entrant: Entrant, names_backend: bool) -> str:
    if entrant.is_ours:
        return f"mklpack {entrant if names_backend else entrant.variant}".strip()
    return f"{_NAMES.get(entrant.runtime, entrant.runtime)} {entrant.variant}".strip()


def _colour(entrant: Entrant) -> str:
    own = _VARIANT_COLOURS.get(entrant.precision or entrant.variant) if entrant.runtime == "native" else None
    return own or _COLOURS.get(entrant.runtime, "#666666")


def _draw_panel(axes: Axes, results: Results, threads: int, peers: set[str]) -> None:
    """`peers` are those that are the fastest on some case; none if a case has no peer."""
    # Entrant -> line -> speed. A peer's ways of running in float32 are one mark, at the fastest.
    marks: dict[Entrant, dict[int, float]] = {}
    for line, (case, rows) in enumerate(results.rows.items()):
        timed = [row for row in rows if row.threads == threads and row.failure is None]
        baseline = results.baseline(case, threads) if peers else None
        for row in timed:
            plain_torch = row.entrant.runtime == "torch" and not row.entrant.precision
            entrant = Entrant("torch") if plain_torch else row.entrant
            speeds = marks.setdefault(entrant, {})
            speeds[line] = max(speeds.get(line, 0), (baseline or timed[0]).seconds / row.seconds)

    backends = {entrant.runtime for entrant in marks if entrant.is_ours}
    for entrant, speeds in marks.items():
        runtime, ours = entrant.runtime, entrant.is_ours
        axes.plot(
            list(speeds.values()),
            list(speeds),
            linestyle="",
            marker=_OUR_MARKERS.get(entrant.variant, "h") if ours else _PEER_MARKERS[runtime],
            markersize=7 if ours else 6,
            color=_colour(entrant),
            fillstyle="full" if ours else "left" if entrant.variant else "none",
            zorder=3 if entrant.variant == "frozen" else 4,  # its square would hide the others
            label=_label(entrant, names_backend=len(backends) > 1),
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=9))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.3g}\N{MULTIPLICATION SIGN}"))
    axes.update_datalim([(0.5, 0), (2, 0)])
    names = [_NAMES.get(peer, peer) for peer in peers] or ["the first row"]
    axes.set_xlabel(f"speed-up over {names[0] if len(names) == 1 else 'the fastest peer'} (right is faster)")
    axes.set_title(f"{threads} thread{'s' * (threads > 1)}")
    axes.grid(color="#e6e6e6")
    axes.tick_params(length=0)
    for spine in axes.spines.values():
        spine.set_visible(False)
