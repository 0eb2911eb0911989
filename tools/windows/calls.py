"""The calls that speed.py times. It answers each line "threads;name" with that call's seconds."""

import functools
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

import mklpack as mp
from mklpack.bench.worker import time_calls
from mklpack.torch import accelerate, ssm

Call = Callable[[], object]


def values(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def inference(layer: mp.LSTM | mp.GRU | mp.Linear, shape: tuple[int, ...], precision: str = "") -> Call:
    return functools.partial(layer.quantize(precision) if precision else layer, values(*shape))


def training(layer: mp.LSTM | mp.GRU | mp.BatchNorm, *shape: int) -> Call:
    x = values(*shape)

    def call() -> object:
        result, tape = layer.forward(x)
        return layer.backward(tape, result[0] if isinstance(result, tuple) else result)

    return call


def step(layer: mp.LSTM | mp.GRU) -> Call:
    return functools.partial(layer.stream().step, values(1, layer.input_size), values(1, layer.hidden_size))


def module(plain: torch.nn.Module, *shape: int) -> Call:
    return functools.partial(accelerate(plain.eval(), frozen=True), torch.from_numpy(values(*shape)))


def selective_scan(channels: int, steps: int) -> Call:
    u, dt, sides = torch.randn(1, channels, steps), torch.rand(1, channels, steps), torch.randn(1, 16, steps)
    return functools.partial(ssm.selective_scan_fn, u, dt, -torch.rand(channels, 16), sides, sides)


def chunked_scan(heads: int, steps: int) -> Call:
    x, dt, sides = (
        torch.randn(1, steps, heads, 64),
        torch.rand(1, steps, heads),
        torch.randn(1, steps, 1, 128),
    )
    return functools.partial(ssm.mamba_chunk_scan_combined, x, dt, -torch.rand(heads), sides, sides, 64)


CALLS: dict[str, Callable[[], Call]] = {
    "LSTM 256, batch 16": lambda: inference(mp.LSTM(256, 256), (32, 16, 256)),
    "LSTM 256, batch 1": lambda: inference(mp.LSTM(256, 256), (100, 1, 256)),
    "GRU 64, batch 4": lambda: inference(mp.GRU(64, 64), (100, 4, 64)),
    "LSTM 256, batch 16, int16": lambda: inference(mp.LSTM(256, 256), (32, 16, 256), "int16"),
    "LSTM 256, batch 1, int16": lambda: inference(mp.LSTM(256, 256), (100, 1, 256), "int16"),
    "LSTM 256, batch 16, int8": lambda: inference(mp.LSTM(256, 256), (32, 16, 256), "int8"),
    "GRU 256, batch 1, int8": lambda: inference(mp.GRU(256, 256), (100, 1, 256), "int8"),
    "LSTM 256, batch 1, bfloat16": lambda: inference(mp.LSTM(256, 256), (100, 1, 256), "bfloat16"),
    "LSTM 256, batch 16, bfloat16": lambda: inference(mp.LSTM(256, 256), (32, 16, 256), "bfloat16"),
    "LSTM 256, batch 16, mkl": lambda: inference(mp.LSTM(256, 256, backend="mkl"), (32, 16, 256)),
    "LSTM 128, training": lambda: training(mp.LSTM(128, 128), 32, 16, 128),
    "LSTM 128, stream step": lambda: step(mp.LSTM(128, 128)),
    "GRU 32, stream step": lambda: step(mp.GRU(32, 32)),
    "Linear 512, 256 rows": lambda: inference(mp.Linear(512, 512), (256, 512)),
    "Linear 512, 256 rows, int8": lambda: inference(mp.Linear(512, 512), (256, 512), "int8"),
    "BatchNorm, training": lambda: training(mp.BatchNorm(256), 512, 256),
    "gelu": lambda: functools.partial(mp.gelu, values(512, 256)),
    "tanh": lambda: functools.partial(mp.tanh, values(512, 256)),
    "softmax": lambda: functools.partial(mp.softmax, values(512, 256)),
    "PyTorch's GRU 256": lambda: module(torch.nn.GRU(256, 256), 32, 8, 256),
    "PyTorch's Conv1d 128, 5 taps": lambda: module(torch.nn.Conv1d(128, 128, 5), 1, 128, 1000),
    "PyTorch's Conv1d 256, depthwise": lambda: module(torch.nn.Conv1d(256, 256, 7, groups=256), 1, 256, 500),
    "selective scan": lambda: selective_scan(512, 256),
    "Mamba-2's scan": lambda: chunked_scan(8, 256),
}


@functools.cache
def call_named(name: str) -> Call:
    return CALLS[name]()


torch.set_grad_enabled(False)
for line in sys.stdin:
    if line.strip() == "names":
        print(";".join(CALLS), flush=True)
        continue
    threads, name = line.strip().split(";")
    mp.set_num_threads(int(threads))
    torch.set_num_threads(int(threads))
    seconds = time_calls(call_named(name), 0.02)
    time.sleep(0.01 * (int(threads) > 1))  # for threads to stop spinning
    print(seconds, flush=True)
