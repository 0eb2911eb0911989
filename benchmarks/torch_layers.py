"""Times single layers that are not recurrent after `mklpack.torch.accelerate`, over plain PyTorch.

    python benchmarks/torch_layers.py [--threads N] [linear] [others]

The sizes run from those that are left to PyTorch, which are in brackets, to those that gain most. No figure
should be much below 1.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table
from torch import nn

from mklpack.bench.runtimes.with_accelerate import follow_as_intel
from mklpack.torch import accelerate
from mklpack.torch._swaps.base import installed_swap

ROUNDS, ROUND_SECONDS = 5, 1e-3
WAYS: dict[str, dict[str, Any]] = {
    "default": {},
    "frozen": {"frozen": True},
    "int16": {"precision": "int16"},
    "training": {},
}
LINEARS = [(128, 2), (128, 7), (512, 17), (32, 128), (256, 64), (256, 256), (1024, 1024), (200, 4000)]
ROWS = [1, 4, 8, 16, 64, 256, 1024]
VALUES = [256, 8192, 32768, 262144, 2097152]
# Each with the shape of its input, where -1 takes up the rest of the values.
OTHERS: list[tuple[Callable[[], nn.Module], tuple[int, ...]]] = [
    *((make, (1, 32, -1)) for make in (nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Tanh, nn.Sigmoid)),
    (partial(nn.GLU, 1), (1, 32, -1)),
    (partial(nn.ReflectionPad1d, 2), (1, 32, -1)),
    (partial(nn.MaxPool1d, 3), (1, 32, -1)),
    (partial(nn.AvgPool1d, 2), (1, 32, -1)),
    (partial(nn.MaxPool2d, 2), (1, 4, 8, -1)),
    (partial(nn.MaxPool2d, 3, 2, 1), (1, -1, 16, 16)),
    (partial(nn.AvgPool2d, 2), (1, -1, 16, 16)),
    (partial(nn.InstanceNorm1d, 32), (1, 32, -1)),
    (partial(nn.BatchNorm1d, 128), (-1, 128)),
    (partial(nn.BatchNorm1d, 32), (2, 32, -1)),
    (partial(nn.BatchNorm2d, 8), (-1, 8, 4, 4)),
]


def seconds_of(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def speed_up(plain: nn.Module, x: torch.Tensor, way: str) -> str:
    training = way == "training"
    ours = accelerate(copy.deepcopy(plain.train(training)), **WAYS[way])
    if swap := installed_swap(ours):
        swap.raw_input = False  # as in the middle of a model
    dy = torch.randn_like(plain(x))
    x = x.detach().requires_grad_(training)

    def call_of(module: nn.Module) -> Callable[[], Any]:
        leaves = [x, *module.parameters()]
        return (lambda: torch.autograd.grad(module(x), leaves, dy)) if training else partial(module, x)

    with torch.set_grad_enabled(training):
        calls = call_of(plain), call_of(ours)
        count = int(ROUND_SECONDS / min(seconds_of(call, 1) for call in calls * 2)) + 1
        ratio = statistics.median(
            seconds_of(calls[0], count) / seconds_of(calls[1], count) for _ in range(ROUNDS)
        )
    return f"{ratio:.2f}" if swap and swap.ran_in else f"({ratio:.2f})"


def table_of(title: str, sizes: list[int]) -> Table:
    return Table(title, "", *(Column(str(size), justify="right") for size in sizes), box=None)


def linears() -> Table:
    table = table_of("Linear, by rows", ROWS)
    for inputs, outputs in LINEARS:
        layer = nn.Linear(inputs, outputs)
        for way in WAYS:
            cells = (speed_up(layer, torch.randn(rows, inputs), way) for rows in ROWS)
            table.add_row(f"{inputs} to {outputs}", way, *cells)
    return table


def others() -> Table:
    table = table_of("Others, by values", VALUES)
    for make, shape in OTHERS:
        name = type(layer := make()).__name__
        for way in ("default", "training") if name.startswith("BatchNorm") else ("default",):
            cells = (speed_up(layer, torch.randn(values).view(shape), way) for values in VALUES)
            table.add_row(f"{name} on {shape}", way, *cells)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["linear", "others"])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    follow_as_intel()
    torch.set_num_threads(options.threads)
    for name, make in {"linear": linears, "others": others}.items():
        if name in options.tables:
            Console(markup=False, width=120).print(make())


if __name__ == "__main__":
    main()
