"""Runs float32 values through each element-wise activation and its gradient, and prints the worst errors.

    python tools/sweep_activations.py                   # all 2**32, on both backends
    python tools/sweep_activations.py --stride 1001     # every 1001st, in seconds

MKLPACK_MAX_ISA chooses the instruction set. The exit status is 1 if an error exceeds its limit.
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import mklpack as mp
from mklpack._base.arrays import Array

VALUE_LIMIT = 4  # ulp
SLOPE_LIMIT = 2e-6  # of max(1, |slope|)
BLOCK = 2**16  # a power of two below 2**23, so that a block of neighbouring floats is evenly spaced
SMALLEST_NORMAL = 2.0**-126
NEGLIGIBLE = 2.0**-34  # relative: a thousandth of an ulp
RAMP = np.arange(float(BLOCK))

Formula = Callable[[Array], Array]


class Case(NamedTuple):
    name: str
    value: Formula  # both in float64
    slope: Formula
    parameters: dict[str, Any] = {}  # noqa: RUF012
    floor: float = SMALLEST_NORMAL  # a value's error is counted in ulp of max(floor, |value|)


class Worst(NamedTuple):
    error: float
    x: float


def finite(x: Array) -> Array:
    """Stands in for x where the limit of inf * 0 is wanted."""
    return np.clip(x, -1e50, 1e50)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def normal_cdf(x: Array) -> Array:
    return 0.5 * torch.special.erfc(torch.from_numpy(x * -math.sqrt(0.5))).numpy()


def gelu_slope(x: Array) -> Array:
    return normal_cdf(x) + finite(x) * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def gelu_gate(x: Array) -> Array:
    """(1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2."""
    return sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


def gelu_tanh_slope(x: Array) -> Array:
    x = finite(x)
    gate = gelu_gate(x)
    return gate + x * gate * (1 - gate) * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x * x)


def gated(gate: Formula) -> Formula:
    return lambda x: np.maximum(x, -1e50) * gate(x)


CASES = {
    "relu": Case("relu", lambda x: np.maximum(x, 0), lambda x: (x > 0) * 1.0),
    "tanh": Case("tanh", np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "sqrt": Case("sqrt", np.sqrt, lambda x: 0.5 / np.sqrt(x + 0.0)),
    "abs": Case("abs", np.abs, np.sign),
    "sigmoid": Case("sigmoid", sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "silu": Case("silu", gated(sigmoid), lambda x: sigmoid(x) * (1 + finite(x) * sigmoid(-x))),
    "softplus": Case("softplus", lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))), sigmoid),
    "leaky_relu": Case(
        "leaky_relu", lambda x: np.where(x > 0, x, 0.01 * x), lambda x: np.where(x > 0, 1, 0.01)
    ),
    "elu": Case("elu", lambda x: np.where(x > 0, x, np.expm1(x)), lambda x: np.exp(np.minimum(x, 0))),
    "hard_sigmoid": Case(
        "hard_sigmoid", lambda x: np.clip(x / 6 + 0.5, 0, 1), lambda x: (abs(x) < 3) / 6, floor=1
    ),
    "gelu": Case("gelu", gated(normal_cdf), gelu_slope, floor=1),
    "gelu (tanh)": Case("gelu", gated(gelu_gate), gelu_tanh_slope, {"approximate": "tanh"}, floor=1),
}


def blocks(stride: int) -> Iterator[Array]:
    steps = np.arange(BLOCK, dtype=np.uint32) * np.uint32(stride)
    for first in range(0, 2**32, BLOCK * stride):
        yield (steps[: len(range(first, 2**32, stride))] + np.uint32(first)).view(np.float32)


def exact(formula: Formula, x: Array) -> Array:
    x = x.astype(np.float64)
    return np.where(np.isnan(x), np.nan, formula(x))


def shortcut(formula: Formula, x: Array, floor: float) -> Array:
    """The results on a block of neighbours; just one if they are all the same.

    Most floats are tiny or huge, and there every formula is flat, or a straight line, to within NEGLIGIBLE.
    """
    ends = x[[0, BLOCK // 2, -1]]
    probes = exact(formula, ends)
    first, middle, last = probes.tolist()
    slack = NEGLIGIBLE * max(abs(middle), floor)
    if math.isinf(middle):
        return exact(formula, x)
    if abs(first - middle) + abs(last - middle) < slack or np.isnan(probes).all():
        return probes[1:2]
    step = (last - first) / (BLOCK - 1)
    if not abs(first + step * (BLOCK // 2) - middle) < slack:
        return exact(formula, x)
    for ratio in 1, 0.5, -1:  # float32 holds these lines exactly, and is quicker to compare
        if np.abs(probes - ends * ratio).max() < slack and abs(middle) > 2 * SMALLEST_NORMAL:
            return x * ratio
    return first + step * RAMP


def errors(got: Array, want: Array, floor: float, in_ulp: bool) -> Array:
    """A NaN or inf must match exactly. A subnormal result may be zero."""
    want = want.astype(np.float64)
    size = np.maximum(np.abs(want), floor)
    unit = (size.view(np.int64) & (0x7FF << 52)).view(np.float64) * 2.0**-23 if in_ulp else size
    error = np.nan_to_num(np.abs(got - want) / unit, nan=np.inf, posinf=np.inf)
    flushed = (got == 0) & (np.abs(want) < SMALLEST_NORMAL)
    return np.where(flushed | (got == want) | (np.isnan(got) & np.isnan(want)), 0, error)


def may_exceed(error: float, got: Array, want: Array, floor: float, in_ulp: bool) -> bool:
    """A cheap bound over a block of neighbours, which clears nearly all of them."""
    if want.size == 1:
        if np.isnan(want[0]):
            return not np.isnan(got).all()
        gap = max(got.max() - want[0], want[0] - got.min())
    else:
        difference = got - want
        gap = max(difference.max(), -difference.min())
    size = max(floor, float(want.min()), -float(want.max()))
    return not float(gap) <= error * (2.0 ** (math.frexp(size)[1] - 24) if in_ulp else size)


def sweep(case: Case, gradient: bool, backends: Sequence[str], stride: int) -> list[Worst]:
    """The worst error on each backend. The last one is left as the default."""
    function = getattr(mp, case.name + "_backward" * gradient)
    formula, measure = (case.slope, (1.0, False)) if gradient else (case.value, (case.floor, True))
    ones = np.ones(BLOCK, np.float32)
    # Starting from a sample's worst lets may_exceed clear the early blocks too.
    worst = sweep(case, gradient, backends, 4001) if stride == 1 else [Worst(0, 0)] * len(backends)
    with np.errstate(all="ignore"):
        for x in blocks(stride):
            want = shortcut(formula, x, measure[0]) if stride == 1 else exact(formula, x)
            for i, backend in enumerate(backends):
                mp.set_backend(backend)
                got = function(x, *[ones[: x.size]] * gradient, **case.parameters)
                if stride > 1 or may_exceed(worst[i].error, got, want, *measure):
                    error = errors(got, want, *measure)
                    if error.max() > worst[i].error:
                        worst[i] = Worst(float(error.max()), float(x[error.argmax()]))
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--stride", type=int, default=1, help="the step between bit patterns")
    parser.add_argument("--backends", nargs="+", choices=["native", "mkl"], default=["native", "mkl"])
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    if not 1 <= arguments.stride < 2**32:
        parser.error("--stride must be from 1 to 2**32 - 1")
    torch.set_num_threads(1)
    mp.set_num_threads(1)
    print(f"{mp.info()['cpu']}, {mp.info()['isa']}, stride {arguments.stride}")
    failed = False
    for label in arguments.only:
        for gradient, kind, limit in (False, "value, ulp", VALUE_LIMIT), (True, "slope", SLOPE_LIMIT):
            found = sweep(CASES[label], gradient, arguments.backends, arguments.stride)
            cells = (
                f"{name} {w.error:<8.3g} at {w.x:<16.9g}"
                for name, w in zip(arguments.backends, found, strict=True)
            )
            over = any(w.error > limit for w in found)
            print(f"{label:13}{kind:11}", *cells, "OVER THE LIMIT" * over, flush=True)
            failed |= over
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
