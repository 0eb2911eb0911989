"""Measures what docs/safety.md describes: crowded cores, subnormal numbers, memory, and Ctrl-C.

Each check runs in a fresh process on each backend. The exit status is 1 for a leak, a wrong result or a call
that does not stop. Timings need an idle machine. `huge` needs 10 GB of memory, and runs only when named.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import mklpack as mp

SPAWN = multiprocessing.get_context("spawn")
MB = 1e6
# What the allocators' bookkeeping may add. A leak of 400 bytes a layer, or 2 a step, would exceed it.
NO_GROWTH = 1.0


class Figure(NamedTuple):
    """A measurement, and the most that it can be without showing a fault."""

    what: str
    value: float
    unit: str
    most: float | None = None

    @property
    def is_fault(self) -> bool:
        return self.most is not None and not self.value <= self.most

    def __str__(self) -> str:
        warning = f"  (a fault: over {self.most:g})" if self.is_fault else ""
        return f"{self.what:<70}{self.value:>9.3g} {self.unit}{warning}".rstrip()


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def megabytes(field: str = "VmRSS") -> float:
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / MB


def megabytes_without_caches() -> float:
    """Caches of freed blocks hold whatever sizes came last, and swing by enough to hide a leak."""
    mp.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    return megabytes()


def reset_peak() -> None:
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")


def best_times(*calls: Callable[[], object], rounds: int) -> list[float]:
    """The calls take turns, so that a slow spell of the machine falls on all of them."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[i] = min(best[i], time.perf_counter() - start)
    return best


def train(layer: Any, x: np.ndarray, **options: Any) -> mp.Gradients:
    (y, _), tape = layer.forward(x, **options)
    return layer.backward(tape, y)


def calls_per_second(together: Any, seconds: float = 4.0) -> float:
    layer, x = mp.LSTM(512, 512), normal(50, 2, 512)
    layer(x)
    together.wait()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        layer(x)
        calls += 1
    return calls / elapsed


def crowded() -> Iterator[Figure]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    def throughput(processes: int) -> float:
        with SPAWN.Manager() as manager, ProcessPoolExecutor(processes, SPAWN) as pool:
            return sum(pool.map(calls_per_second, [manager.Barrier(processes)] * processes))

    alone, together = throughput(1), throughput(3)
    yield Figure("LSTM(512, 512), 2 sequences of 50 steps, one process on two cores", alone, "calls/s")
    yield Figure("throughput of three such processes, against one alone", together / alone, "x")


def subnormal() -> Iterator[Figure]:
    x, dy = normal(50, 16, 128), normal(50, 16, 128)
    tiny = np.float32(1e-40)
    for kind in mp.RNN, mp.LSTM, mp.GRU:
        layer = kind(128, 128, bias=False)  # a bias would lift the states out of the subnormal range
        cases = [(x, dy, layer.forward(x)[1]), (x * tiny, dy * tiny, layer.forward(x * tiny)[1])]
        passes = {
            "forward": [lambda layer=layer, x=x: layer.forward(x) for x, _, _ in cases],
            "backward": [lambda layer=layer, dy=dy, t=t: layer.backward(t, dy) for _, dy, t in cases],
        }
        for name, calls in passes.items():
            usual, slowed = best_times(*calls, rounds=50)
            yield Figure(
                f"{kind.__name__} {name}: time on subnormal input, against usual", slowed / usual, "x"
            )
    yield Figure("the caller's subnormals flushed afterwards", float(tiny * np.float32(1e30) == 0), "of 1", 0)


def many_layers() -> Iterator[Figure]:
    x = normal(5, 2, 32)
    mp.LSTM(32, 32)(x)
    before, space = megabytes(), megabytes("VmSize")
    layers = [mp.LSTM(32, 32) for _ in range(1000)]
    for layer in layers:
        layer(x)
    yield Figure("memory of 1,000 LSTM(32, 32), each called once", megabytes() - before, "MB")
    yield Figure("their address space", (megabytes("VmSize") - space) / 1000, "GB")


def churn() -> Iterator[Figure]:
    rng = np.random.default_rng(0)

    def make_train_and_drop(count: int) -> float:
        for _ in range(count):
            kind = (mp.RNN, mp.LSTM, mp.GRU)[rng.integers(3)]
            inputs, hidden, steps, batch, depth = rng.integers(1, [97, 97, 31, 17, 3]).tolist()
            layer = kind(inputs, hidden, depth, bidirectional=bool(rng.integers(2)), dropout=0.1)
            g = train(layer, normal(steps, batch, inputs), lengths=rng.integers(steps + 1, size=batch))
            with layer.edit() as p:
                for name, gradient in g.params.items():
                    p[name] -= 0.01 * gradient
        return megabytes()

    # Without the collector, a reference cycle that kept weights alive would show as growth.
    gc.disable()
    make_train_and_drop(500)
    after = megabytes_without_caches()
    # A leak would go on at the same rate, where the allocators' high-water marks settle.
    for span, most in ("first", None), ("second", None), ("third", NO_GROWTH):
        before, cached = after, make_train_and_drop(3000)
        after = megabytes_without_caches()
        yield Figure(
            f"growth over the {span} 3,000 layers made, trained and dropped", after - before, "MB", most
        )
    yield Figure("freed memory then waiting for reuse", cached - after, "MB")


def stream_steps() -> Iterator[Figure]:
    stream, x = mp.LSTM(32, 32).stream(), normal(32)
    for _ in range(1000):
        stream.step(x)
    before = megabytes()
    for _ in range(1_000_000):
        stream.step(x)
    yield Figure("growth over a million stream steps", megabytes() - before, "MB", NO_GROWTH)


def long_sequence() -> Iterator[Figure]:
    layer, x = mp.LSTM(32, 32), normal(400_000, 32)
    layer(x[:100])
    reset_peak()
    before = megabytes()
    y, _ = layer(x)
    beyond = megabytes("VmHWM") - before - y.nbytes / MB
    yield Figure("400,000 steps of LSTM(32, 32), peak beyond the output", beyond, "MB", 30)
    short, long = best_times(lambda: layer(x[:40_000]), lambda: layer(x), rounds=3)
    yield Figure("time of a step there, against one of 40,000", long / short / 10, "x")


def seconds_to_stop(call: Callable[[], object], after: float = 0.3) -> float:
    """From a signal that comes during a call to its exception; NaN if the call is over before the signal."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, after)
    try:
        call()
    except KeyboardInterrupt:
        return time.perf_counter() - start - after
    signal.setitimer(signal.ITIMER_REAL, 0)
    return float("nan")


def ctrl_c() -> Iterator[Figure]:
    lstm, linear = mp.LSTM(64, 1024), mp.Linear(4096, 4096)
    weight = mp.PackedWeight(linear.state_dict()["weight"])
    norm = mp.BatchNorm(4096, activation="gelu", dtype="float64")
    # Zeros take no memory while they are only read.
    x, rows, wide = np.zeros((20_000, 4, 64), "f4"), np.zeros((50_000, 4096), "f4"), np.zeros((100_000, 4096))
    (y, _), tape = lstm.forward(x[:5000])
    z, linear_tape = linear.forward(rows[:20_000])
    calls = {
        "LSTM inference": lambda: lstm(x),
        "LSTM forward": lambda: lstm.forward(x),
        "LSTM backward": lambda: lstm.backward(tape, y),
        "a stream's chunk": lambda: lstm.stream(4).run(x),
        "matmul": lambda: rows @ weight,
        "Linear": lambda: linear(rows),
        "Linear's weight gradient": lambda: linear.backward(linear_tape, z, input_grad=False),
        "BatchNorm": lambda: norm(wide, use_global_stats=False),
        "gelu": lambda: mp.gelu(wide),
        "softmax": lambda: mp.softmax(wide),
    }
    for name, call in calls.items():
        yield Figure(f"Ctrl-C ends {name} after", seconds_to_stop(call), "s", 1)


def huge() -> Iterator[Figure]:
    """Inputs and results of over 2**31 elements. They are zero but for rows where an index could wrap."""
    width = 32
    rows = 2**31 // width + 1001
    marked = np.array([0, 1, *(2**bits // width + i for bits in (29, 30, 31) for i in (-1, 0)), rows - 1])
    x = np.zeros((rows, width), np.float32)
    x[marked] = normal(len(marked), width)
    few = x[marked].astype(np.float64)

    def error(what: str, got: np.ndarray, want: np.ndarray) -> Figure:
        return Figure(f"{what}, relative error", np.abs(got - want).max() / np.abs(want).max(), "", 1e-5)

    yield error("tanh", mp.tanh(x)[marked], np.tanh(few))
    yield error("softmax", mp.softmax(x)[marked], np.exp(few) / np.exp(few).sum(1, keepdims=True))
    b = normal(width, width)
    yield error("matmul", (x @ mp.PackedWeight(b))[marked], few @ b)
    mean = few.sum(0) / rows
    want = (few - mean) / np.sqrt((few**2).sum(0) / rows - mean**2 + 1e-5)
    yield error("BatchNorm", mp.BatchNorm(width)(x, use_global_stats=False)[marked], want)

    # With no recurrent weights each step stands alone, and the reference needs only the marked rows.
    rnn = mp.RNN(width, width, bias=False)
    rnn.load_state_dict({"weight_ih_l0": b.T / 8, "weight_hh_l0": 0 * b})
    offsets = np.append(np.arange(0, rows, 2**20), rows)
    yield error("RNN", rnn(x, offsets=offsets)[0][marked], np.tanh(few @ b / 8))

    linear = mp.Linear(width, 1)
    dy = np.ones((rows, 1), np.float32)
    g = linear.backward(linear.forward(x)[1], dy, input_grad=False)
    yield error("Linear's weight gradient", g.params["weight"][0], few.sum(0))


CHECKS = {
    check.__name__: check
    for check in (crowded, subnormal, many_layers, churn, stream_steps, long_sequence, ctrl_c, huge)
}


def report(name: str) -> bool:
    """Prints a check's figures, and returns whether none shows a fault."""
    sound = True
    for figure in CHECKS[name]():
        print(f"{mp.get_backend():<8}{figure}", flush=True)
        sound &= not figure.is_fault
    return sound


def main() -> int:
    info = mp.info()
    backends = ["native", "mkl"] if info["mkl_version"] else ["native"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="check", help=", ".join(CHECKS))
    parser.add_argument("--backend", choices=backends, help="only this one")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.checks if name not in CHECKS]:
        parser.error(f"unknown checks {unknown}: choose from {', '.join(CHECKS)}")

    print(f"{info['cpu']}, {info['isa']}, {info['threads']} threads", flush=True)
    sound = True
    for name in arguments.checks or [name for name in CHECKS if name != "huge"]:
        for backend in [arguments.backend] if arguments.backend else backends:
            os.environ["MKLPACK_BACKEND"] = backend
            with ProcessPoolExecutor(1, SPAWN) as pool:
                sound &= pool.submit(report, name).result()
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
