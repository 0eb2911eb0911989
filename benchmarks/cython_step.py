"""The cost of one stream step from Cython, beside the same step from Python. Needs Cython and setuptools."""

import argparse
import statistics
import tempfile
from time import perf_counter

import numpy as np
import pyximport

import mklpack as mp

ROUNDS = 15
LAYERS = [(mp.GRU, 16), (mp.LSTM, 32), (mp.LSTM, 64), (mp.LSTM, 128), (mp.LSTM, 256)]


def python_steps(layer: mp.LSTM | mp.GRU, x: np.ndarray, y: np.ndarray, steps: int) -> float:
    step = layer.stream().step
    start = perf_counter()
    for _ in range(steps):
        step(x, y)
    return perf_counter() - start


def allocating_steps(layer: mp.LSTM | mp.GRU, x: np.ndarray, y: np.ndarray, steps: int) -> float:
    step = layer.stream().step
    start = perf_counter()
    for _ in range(steps):
        result = step(x)
    seconds = perf_counter() - start
    y[:] = result
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="in each round (default: %(default)s)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        pyximport.install(build_dir=folder)
        from step_loop import time_steps

    mp.set_num_threads(1)
    info = mp.info()
    print(
        f"{info['cpu']}, {info['isa']}, {info['backend']}; microseconds a step, median of {ROUNDS} rounds\n"
    )
    print("| Layer | Cython | Python, with `out` | Python |\n|---|--:|--:|--:|")
    for kind, size in LAYERS:
        layer = kind(size, size, rng=0)
        x = np.random.default_rng(0).standard_normal(size, np.float32)
        outputs = np.full((3, size), np.nan, np.float32)
        ways = list(zip((time_steps, python_steps, allocating_steps), outputs, strict=True))
        rounds = [[way(layer, x, y, steps) for way, y in ways] for _ in range(ROUNDS)]
        np.testing.assert_allclose(outputs[1:], outputs[[0, 0]], atol=1e-6, equal_nan=False)
        costs = [f"{1e6 * statistics.median(seconds) / steps:.2f}" for seconds in zip(*rounds, strict=True)]
        print(f"| `{kind.__name__}({size}, {size})` | {' | '.join(costs)} |")


if __name__ == "__main__":
    main()
