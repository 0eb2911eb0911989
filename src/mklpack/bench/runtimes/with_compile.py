"""A whole PyTorch model under `torch.compile`, with its default settings."""

from __future__ import annotations

from mklpack.bench.cases import Case, Data
from mklpack.bench.entrants import Entrant
from mklpack.bench.runtimes import Call, torch_models, with_torch

VERSION = with_torch.VERSION
set_threads = with_torch.set_threads


def prepare(case: Case, data: Data, entrant: Entrant, threads: int) -> Call:
    """The first call compiles, and is the one that is checked, not timed."""
    model = torch_models.make_model(case)
    model.compile()
    return torch_models.call_model(model, case)
