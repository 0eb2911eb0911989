"""A PyTorch module after `mklpack.torch.accelerate`, called exactly as the PyTorch peer's is."""

from __future__ import annotations

import os

import mklpack as mp
from mklpack._bindings.numpy import engine
from mklpack.bench.cases import MODELS, Case, Data
from mklpack.bench.entrants import Entrant
from mklpack.bench.runtimes import Call, torch_models, with_torch
from mklpack.torch import accelerate

VERSION = mp.__version__


def follow_as_intel() -> None:
    """Under benchmarks/as_intel.py, choose between mklpack and PyTorch as on one of Intel's processors."""
    if os.environ.get("MKLPACK_BENCH_AS_INTEL"):
        engine.set_host_products_are_tuned(True)


def set_threads(count: int) -> None:
    mp.set_num_threads(count)
    with_torch.set_threads(count)


def prepare(case: Case, data: Data, entrant: Entrant, threads: int) -> Call:
    follow_as_intel()
    mp.set_backend(entrant.runtime)
    whole = case.layer in MODELS
    module = torch_models.make_model(case) if whole else with_torch.make_module(case, data)
    accelerate(module, frozen=entrant.variant == "frozen", precision=entrant.precision)
    if whole:
        return torch_models.call_model(module, case)
    return with_torch.call_module(module, case, with_torch.tensor(data.x), with_torch.tensor(data.dy), "")
