"""What the tests of mklpack.torch share: a module beside a plain copy of itself."""

import copy

import torch
from support import assert_close
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from mklpack.torch import accelerate


class Tagger(nn.Module):
    def __init__(self, cls=nn.LSTM, **options):
        super().__init__()
        self.embed = nn.Linear(3, 4)
        self.rnn = cls(4, 5, 2, **options)
        self.head = nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])


class Decoder(nn.Module):
    def __init__(self, cls=nn.GRUCell):
        super().__init__()
        self.cell, self.head = cls(3, 5), nn.Linear(5, 2)

    def forward(self, x):
        state = None
        for frame in x:
            state = self.cell(frame, state)
        return self.head(leaves(state)[0])


def twins(module, **options):
    return accelerate(copy.deepcopy(module), **options), module


def leaves(value):
    if isinstance(value, PackedSequence):
        return [value.data]
    return [value] if isinstance(value, torch.Tensor) else [leaf for part in value for leaf in leaves(part)]


def agree(got, want, tol=1e-5):
    for a, b in zip(leaves(got), leaves(want), strict=True):
        assert a.dtype == b.dtype
        assert_close(a.detach().double().numpy(), b.detach().double().numpy(), tol)


def loss(outputs):
    return sum(torch.sin(leaf + k).sum() for k, leaf in enumerate(leaves(outputs)))


def gradients(module, *inputs, pick=lambda outputs: outputs, create_graph=False, **keywords):
    sources = [t for t in (*leaves(inputs), *module.parameters()) if t.requires_grad]
    return torch.autograd.grad(loss(pick(module(*inputs, **keywords))), sources, create_graph=create_graph)


def second_gradients(module, *inputs, **keywords):
    """Those of a gradient penalty."""
    penalty = sum(each.square().sum() for each in gradients(module, *inputs, create_graph=True, **keywords))
    return torch.autograd.grad(
        penalty, [t for t in (*leaves(inputs), *module.parameters()) if t.requires_grad]
    )


def random_state(module, x):
    state = module(x) if isinstance(module, nn.RNNCellBase) else module(x)[1]
    parts = [torch.randn(part.shape, dtype=part.dtype, requires_grad=True) for part in leaves(state)]
    return tuple(parts) if len(parts) == 2 else parts[0]
