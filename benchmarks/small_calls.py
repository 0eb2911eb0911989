"""Time what `mklpack bench` has no peer for: tiny streams, their calls on rows, and less usual cells.

python benchmarks/small_calls.py
"""

import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

import mklpack as mp
from mklpack.bench.harness import measure_peak
from mklpack.bench.worker import time_calls

BLOCK = 512  # samples, as an audio host hands them over
ROUNDS, SECONDS = 9, 0.02
CELLS: dict[str, Callable[..., Any]] = {
    "LSTM": mp.LSTM,
    "LSTM, projected to half": lambda inputs, hidden: mp.LSTM(inputs, hidden, proj_size=hidden // 2),
    "GRU": mp.GRU,
    "GRU, reset first": partial(mp.GRU, reset_after=False),
    "RNN": mp.RNN,
    "RNN, ReLU": partial(mp.RNN, nonlinearity="relu"),
}
SHAPES = (100, 1, 128, 128), (100, 16, 128, 128), (50, 32, 256, 256)


def seconds(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Each call's median time, over rounds in which they take turns."""
    rounds = [{name: time_calls(call, SECONDS) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tiny_streams() -> None:
    print(f"| `stream.run` on {BLOCK} samples | ns a step |\n|---|--:|")
    layers = [("LSTM", 12), ("LSTM", 20), ("LSTM", 40), ("GRU", 16)]
    calls = {
        f"{kind}(1, {hidden})": partial(getattr(mp, kind)(1, hidden).stream().run, noise(BLOCK, 1))
        for kind, hidden in layers
    }
    for name, time in seconds(calls).items():
        print(f"| {name} | {time / BLOCK * 1e9:.0f} |")


def calls_on_rows() -> None:
    print("\n| LSTM(32, 32), 4 rows | µs a call | In plain steps |\n|---|--:|--:|")
    stream, x, rows = mp.LSTM(32, 32).stream(4), noise(4, 32), [2, 0, 3, 1]
    calls = {
        "step(x)": partial(stream.step, x),
        "step(x, rows=rows)": partial(stream.step, x, rows=rows),
        "select(rows)": partial(stream.select, rows),
        "reset(rows)": partial(stream.reset, rows),
    }
    times = seconds(calls)
    for name, time in times.items():
        print(f"| `{name}` | {time * 1e6:.2f} | {time / times['step(x)']:.1f} |")


def cells() -> None:
    print(f"\n| Share of the peak, by (T, N, I, H) | {' | '.join(map(str, SHAPES))} |")
    print(f"|---|{'--:|' * len(SHAPES)}")
    peak = measure_peak(1)
    shares: dict[str, list[str]] = {name: [] for name in CELLS}
    for steps, batch, inputs, hidden in SHAPES:
        layers, x = {name: make(inputs, hidden) for name, make in CELLS.items()}, noise(steps, batch, inputs)
        for name, time in seconds({name: partial(layer, x) for name, layer in layers.items()}).items():
            weights = sum(array.size for array in layers[name].state_dict().values() if array.ndim == 2)
            shares[name].append(f"{2 * steps * batch * weights / time / peak:.0%}")
    for name, row in shares.items():
        print(f"| {name} | {' | '.join(row)} |")


if __name__ == "__main__":
    mp.set_num_threads(1)
    tiny_streams()
    calls_on_rows()
    cells()
