"""Measure what `mklpack bench mamba` does not: a step of `generate`, training's memory, and the bare scans.

python benchmarks/state_space.py generate
python benchmarks/state_space.py memory
python benchmarks/state_space.py scans [--ggml path/to/libggml-cpu.so]
"""

import argparse
import copy
import ctypes
import multiprocessing
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from mklpack.bench.harness import measure_peak
from mklpack.bench.runtimes.state_space_models import MODELS
from mklpack.bench.suites import MODEL_SHAPES
from mklpack.bench.worker import time_calls
from mklpack.torch import accelerate, ssm

ROUNDS, TOKENS, TRAINING_STEPS = 5, 20, 1024
CHANNELS = 1536  # of a layer of the 130M models
# The multiply-adds that one update of one state needs at the least. Mamba's has seven in its exponential.
LEAST_WORK = {"mamba": 9, "mamba2": 2}


def models() -> Iterator[tuple[str, tuple[int, ...]]]:
    return ((name, shape) for name in MODELS for shape in MODEL_SHAPES[name])


def seconds(calls: Mapping[Any, Callable[[], Any]]) -> dict[Any, float]:
    """Each call's median time, over rounds in which they take turns."""
    rounds = [{name: time_calls(call, 0.02) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def generate() -> None:
    print("| A step of `generate` | transformers, ms | mklpack, ms | Ratio |\n|---|--:|--:|--:|")
    for name, shape in models():
        model = MODELS[name](*shape)
        plain = AutoModelForCausalLM.from_config(model.body.config).eval()
        both = plain, accelerate(copy.deepcopy(plain))
        run = {
            (each, count): partial(
                each.generate, model.prompts[:, :4], max_new_tokens=count, min_new_tokens=count
            )
            for each in both
            for count in (2, 2 + TOKENS)
        }
        times = seconds(run)
        theirs, ours = ((times[each, 2 + TOKENS] - times[each, 2]) / TOKENS for each in both)
        print(f"| {name} {shape} | {theirs * 1e3:.2f} | {ours * 1e3:.2f} | {theirs / ours:.2f} |")


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def training_peak(name: str, shape: tuple[int, ...], accelerated: bool, threads: int) -> int:
    """What one forward and backward pass adds to the memory of a fresh process, gradients included."""
    torch.set_num_threads(threads)
    model = MODELS[name](shape[0], TRAINING_STEPS, *shape[2:]).train()
    if accelerated:
        accelerate(model)
    before = resident_bytes("VmRSS")
    model().square().mean().backward()
    return resident_bytes("VmHWM") - before


def memory() -> None:
    print(
        f"| Training on {TRAINING_STEPS} steps | transformers, MB | mklpack, MB | Share |\n|---|--:|--:|--:|"
    )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__"])
    for name, shape in models():
        peaks = []
        for accelerated in (False, True):
            with ProcessPoolExecutor(1, context) as fresh:
                peaks.append(
                    fresh.submit(training_peak, name, shape, accelerated, torch.get_num_threads()).result()
                )
        print(f"| {name} {shape} | {peaks[0] / 1e6:.0f} | {peaks[1] / 1e6:.0f} | {peaks[1] / peaks[0]:.2f} |")


class Ggml:
    """llama.cpp's scan, from its library for the CPU."""

    class Settings(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))

    FLOAT32, INT32 = 0, 26

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        if not self.library.ggml_cpu_has_avx2() and not self.library.ggml_cpu_has_neon():
            raise SystemExit(f"{path} was built without vector instructions: build it with GGML_NATIVE=ON")
        self.context = self.call("ggml_init", self.Settings(1 << 28, None, False))

    def call(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        function = getattr(self.library, name)
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def tensor(self, values: Tensor) -> ctypes.c_void_p:
        kind = self.FLOAT32 if values.is_floating_point() else self.INT32
        sizes = (ctypes.c_int64 * values.dim())(*reversed(values.shape))
        tensor = self.call("ggml_new_tensor", self.context, kind, values.dim(), sizes)
        ctypes.memmove(self.call("ggml_get_data", tensor), values.data_ptr(), values.nbytes)
        return tensor

    def scan(self, expected: Tensor, *tensors: Tensor) -> Callable[[], Any]:
        """A call on the state, x, dt, A, B and C, whose output has been checked."""
        rows = torch.zeros(1, dtype=torch.int32)
        # Newer releases also take the number of states to return, which older ones ignore.
        arguments = *map(self.tensor, (*tensors, rows)), ctypes.c_int64(1)
        result, graph = (
            self.call("ggml_ssm_scan", self.context, *arguments),
            self.call("ggml_new_graph", self.context),
        )
        self.call("ggml_build_forward_expand", graph, result)
        run = partial(self.library.ggml_graph_compute_with_ctx, self.context, graph, torch.get_num_threads())
        run()
        y = torch.empty(expected.numel())
        ctypes.memmove(y.data_ptr(), self.call("ggml_get_data", result), y.nbytes)
        torch.testing.assert_close(y, expected.flatten(), rtol=1e-3, atol=1e-3)
        return run


def bare_scan(name: str, steps: int, ggml: Ggml | None) -> tuple[int, dict[str, Callable[[], Any]]]:
    """The updates in one layer's scan, and the calls that make them, on the layout that both prefer."""
    heads, size, states = (CHANNELS, 1, 16) if name == "mamba" else (CHANNELS // 64, 64, 128)
    x, dt = torch.randn(1, steps, heads, size), torch.randn(1, steps, heads) - 4
    A = -16 * torch.rand(heads, states if name == "mamba" else 1)
    B, C, state = (
        torch.randn(1, steps, 1, states),
        torch.randn(1, steps, 1, states),
        torch.zeros(1, heads, size, states),
    )
    if name == "mamba" and steps == 1:
        ours = partial(
            ssm.selective_state_update,
            state[:, :, 0].clone(),
            x.view(1, -1),
            dt[0],
            A,
            B[0],
            C[0],
            dt_softplus=True,
        )
    elif name == "mamba":
        ours = partial(
            ssm.selective_scan_fn, x[..., 0].mT, dt.mT, A, B[:, :, 0].mT, C[:, :, 0].mT, delta_softplus=True
        )
    elif steps == 1:
        tied = dt[0, ..., None].expand(-1, -1, size), A[..., None].expand(-1, size, states)
        ours = partial(ssm.selective_state_update, state.clone(), x[0], *tied, B[0], C[0], dt_softplus=True)
    else:
        ours = partial(ssm.mamba_chunk_scan_combined, x, dt, A[:, 0], B, C, 256, dt_softplus=True)
    y = ours().mT if name == "mamba" else ours()
    calls = {"mklpack": ours} | ({"ggml": ggml.scan(y, state, x, dt, A, B, C)} if ggml else {})
    return steps * CHANNELS * states, calls


def scans(ggml: Ggml | None) -> None:
    peak = measure_peak(torch.get_num_threads())
    print(f"The machine's limit is {peak / 1e9:.0f} GFLOP/s.\n")
    print("| Scan | mklpack, µs | ns an update | Share of the limit | llama.cpp, µs | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, work in LEAST_WORK.items():
        for steps in (512, 1):
            updates, calls = bare_scan(name, steps, ggml)
            times = seconds(calls)
            ours = times["mklpack"]
            row = f"| {name}, T = {steps} | {ours * 1e6:.0f} | {ours / updates * 1e9:.3f} "
            row += f"| {2 * work * updates / ours / peak:.0%} |"
            print(row + (f" {times['ggml'] * 1e6:.0f} | {times['ggml'] / ours:.1f} |" if ggml else " | |"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["generate", "memory", "scans"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--ggml", type=Path, help="libggml-cpu.so, from a build of llama.cpp for this processor"
    )
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    if args.measure == "scans":
        scans(Ggml(args.ggml) if args.ggml else None)
    else:
        {"generate": generate, "memory": memory}[args.measure]()


if __name__ == "__main__":
    main()
