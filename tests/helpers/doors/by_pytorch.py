"""An accelerated module. It fails if the layer was left to PyTorch, which would agree with anybody."""

import torch

from mklpack.torch import accelerate
from mklpack.torch._swaps.base import installed_swap

from .case import differentiate, named


def check_taken(model):
    swap = installed_swap(model.layer)
    assert swap is not None, "the layer was not swapped"
    assert swap.ran_in is not None, f"the layer was left: {swap.reason}"


def infer(case, precision, frozen=True):
    model = accelerate(case.model(), frozen=frozen, precision=precision if frozen else None)
    with torch.no_grad():
        outputs = model(torch.from_numpy(case.x))
    check_taken(model)
    return named(outputs)


def train(case, frozen):
    model = accelerate(case.model(training=True), frozen=frozen)
    gradients = differentiate(model, case, torch.float32)
    check_taken(model)
    return gradients
