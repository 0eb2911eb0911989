"""A recurrent option inside PyTorch: a module of `mklpack.torch`, or the loop that it replaces."""

from __future__ import annotations

from typing import Any

import mklpack as mp
import mklpack.torch
from mklpack.bench.cases import MODELS, Case, Data
from mklpack.bench.entrants import Entrant
from mklpack.bench.runtimes import Call, torch_models, with_accelerate, with_torch
from mklpack.bench.runtimes.torch_loops import Looped

set_threads = with_accelerate.set_threads
# TorchScript profiles its first calls, and only then optimises.
_WARM_UP_CALLS = 4


def prepare(case: Case, data: Data, entrant: Entrant, threads: int) -> Call:
    if entrant.is_ours:
        mp.set_backend(entrant.runtime)
    scripted = entrant.variant == "scripted loop"
    call = _call(case, data, entrant.is_ours, scripted)
    if scripted:  # on a twin, since a step changes the weights; the compiled loop is shared
        twin = _call(case, data, entrant.is_ours, scripted)
        for _ in range(_WARM_UP_CALLS):
            twin.run()
    return call


def _call(case: Case, data: Data, ours: bool, scripted: bool) -> Call:
    if case.layer in MODELS:
        return torch_models.call_model(_policy(case, ours, scripted), case)
    weights = {name: with_torch.tensor(array) for name, array in data.weights.items()}
    if ours:
        module = getattr(mklpack.torch, case.layer.upper())(*case.shape[2:], **case.keywords())
        module.load_state_dict(weights)
    else:
        module = Looped(case.layer, weights, scripted)
    return with_torch.call_module(module, case, with_torch.tensor(data.x), with_torch.tensor(data.dy), "")


def _policy(case: Case, ours: bool, scripted: bool) -> Any:
    """Its replay is one call with `resets`. The rollout stays a call a step, as an environment demands."""
    policy: Any = torch_models.make_model(case)
    weights = policy.memory.state_dict()
    if ours:
        policy.memory = mklpack.torch.LSTM(policy.memory.input_size, policy.memory.hidden_size)
        policy.memory.load_state_dict(weights)
    else:
        policy.memory = Looped("lstm", weights, scripted)
    policy.replay = lambda features: policy.memory(features, resets=policy.ended.bool())[0]
    return policy
