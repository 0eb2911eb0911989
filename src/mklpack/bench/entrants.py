"""Who is timed: mklpack's backends and the peers, and which cases each can run. No peer is imported here."""

from __future__ import annotations

from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from mklpack.bench.cases import MODELS, Case

BACKENDS = ("native", "mkl")
PRECISIONS = ("int16", "bfloat16", "int8")
ALL_INT8 = "all int8"  # the first input product too
ACCELERATED = ("accelerate", "frozen", "frozen int16", "frozen int8")
MODULE = "module"  # of mklpack.torch
LOOPS = ("loop", "scripted loop")  # in PyTorch, for an option that it lacks
PLAIN = "plain"  # the case without its option
_TOLERANCES = {"int16": 1e-3, "bfloat16": 1.5e-2, "int8": 5e-2}

# Each peer's modules, and the packages that hold them.
PEERS = {
    "torch": {"torch": "torch"},
    "compile": {"torch": "torch"},  # torch.compile, on whole models
    "onnxruntime": {"onnxruntime": "onnxruntime", "onnx": "onnx"},
    "openvino": {"openvino": "openvino", "onnx": "onnx"},
    "numpy": {},
    "sgemm": {"mkl": "mkl-service"},
}


class Entrant(NamedTuple):
    runtime: str  # a backend or a peer
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.runtime} {self.variant}".strip()

    @property
    def is_ours(self) -> bool:
        return self.runtime in BACKENDS

    @property
    def precision(self) -> str | None:
        last = self.variant.rpartition(" ")[2]
        return last if last in _TOLERANCES else None

    @property
    def adapter(self) -> str:
        """Its module in `runtimes`."""
        if self.variant in ACCELERATED:
            return "with_accelerate"
        if self.variant in (MODULE, *LOOPS):
            return "with_modules"
        return "with_mklpack" if self.is_ours else f"with_{self.runtime}"

    @property
    def tolerance(self) -> float:
        """The error allowed against float64, relative to max(1, largest value)."""
        if self == ("torch", "int8"):  # quantize_dynamic has 7-bit inputs, and one scale for a whole matrix
            return 0.15
        return _TOLERANCES[self.precision] if self.precision else 1e-4

    def runs(self, case: Case) -> Case:
        """What it computes when it is entered for that case."""
        return replace(case, option="") if self.variant == PLAIN else case


def missing_packages(peer: str) -> list[str]:
    return [package for module, package in PEERS[peer].items() if find_spec(module) is None]


def can_quantize(case: Case) -> bool:
    return case.family in ("recurrent", "linear") and case.mode in ("inference", "streaming")


def ways_to_run(peer: Entrant, case: Case) -> list[Entrant]:
    """Every way that a peer has of running a case, if any. It is judged by the fastest."""
    if case.option:
        variants = [*LOOPS, ""] if case.layer in MODELS else [*LOOPS]
        return [Entrant("torch", variant) for variant in variants if peer.runtime == "torch"]
    if case.layer in MODELS:
        return [peer] if peer.runtime in ("torch", "compile") else []
    if peer.runtime == "compile":
        return []
    if case.depth > 1:
        return [peer] if (peer.runtime, case.mode) == ("onnxruntime", "inference") else []
    if peer.runtime == "torch":
        variants = ["padded", "packed"] if case.spread else [""]
        if case.layer == "lstm" and case.mode != "streaming":
            variants.append("no-onednn")
        if case.layer in ("lstm", "linear") and case.mode == "inference":
            variants.append("prepacked")
        return [Entrant("torch", variant) for variant in variants]
    if peer.runtime == "numpy":  # which has no erf, and no gradients of activations
        able = case.layer != "gelu" and (case.family, case.mode) != ("activation", "backward")
    elif peer.runtime == "sgemm":
        able = case.layer == "matmul"
    else:  # the runtimes of ONNX models
        able = can_quantize(case) and (peer.variant != "int8" or case.layer in ("lstm", "linear"))
    return [peer] if able else []
