"""A write to one value of a frozen weight, which PyTorch does not count, amid calls of one frame."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch_twins import agree, twins

from mklpack.torch import accelerate, restore
from mklpack.torch._swaps import packs
from mklpack.torch._swaps.base import installed_swap

pytestmark = pytest.mark.usefixtures("untuned_host")

# Each with its input's shape and a weight's name. They are too large to be compared whole at every call.
LAYERS = {
    "GRU": (lambda: nn.GRU(128, 128), (1, 128), "weight_ih_l0"),
    "cell": (lambda: nn.LSTMCell(128, 128), (1, 128), "weight_ih"),
    "Linear": (lambda: nn.Linear(256, 256), (1, 256), "weight"),
    "Conv1d": (lambda: nn.Conv1d(128, 256, 3), (1, 128, 3), "weight"),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(256, 128, 3), (1, 256, 1), "weight"),
}


@pytest.fixture(params=LAYERS.values(), ids=LAYERS)
def case(request):
    """A frozen model, its plain twin, an input, and the name of a weight in their only layer."""
    make, shape, name = request.param
    with torch.no_grad():
        yield *twins(nn.Sequential(make()), frozen=True), torch.randn(shape), name


def stream(model, x, frames=10):
    for _ in range(frames):
        model(x)


def is_sampling(model):
    return not installed_swap(model[0]).packs.suspect_calls


WAYS = {
    "attribute": lambda model, name: getattr(model[0], name).data,
    "parameters": lambda model, name: next(model.parameters()).data,
    "the layer's parameters": lambda model, name: next(model[0].parameters()).data,
    "get_parameter": lambda model, name: model.get_parameter(f"0.{name}").data,
    "numpy": lambda model, name: getattr(model[0], name).detach().numpy(),
    "state dict": lambda model, name: model.state_dict()[f"0.{name}"].numpy(),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_next_call_sees_it(case, way):
    ours, theirs, x, name = case
    for row in 3, 50, 101:
        stream(ours, x)
        assert is_sampling(ours)
        for model in ours, theirs:
            way(model, name)[row, 37] = 9
        agree(ours(x), theirs(x))


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("frames_before", [0, 10])
def test_so_it_does_through_an_alias_that_is_kept(case, way, frames_before):
    ours, theirs, x, name = case
    stream(ours, x, frames_before)
    aliases = [way(model, name) for model in (ours, theirs)]
    for row in 3, 50, 101:
        stream(ours, x)
        aliases[0][row, 37] = aliases[1][row, 37] = 9
        agree(ours(x), theirs(x))
    aliases.clear()
    stream(ours, x)
    assert is_sampling(ours)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_so_it_does_in_a_copy(case, clone):
    ours, theirs, x, name = case
    ours = clone(ours)
    stream(ours, x)
    for model in ours, theirs:
        getattr(model[0], name).data[101, 37] = 9
    agree(ours(x), theirs(x))


def test_so_it_does_in_a_model_from_inference_mode():
    with torch.inference_mode():
        ours, theirs = twins(nn.Linear(256, 256), frozen=True)
        x = torch.randn(1, 256)
        stream(ours, x)
        ours.weight[101, 37] = theirs.weight[101, 37] = 9
        agree(ours(x), theirs(x))


@torch.no_grad()
def test_so_it_does_under_weight_norm():
    ours, theirs = twins(weight_norm(nn.Conv1d(128, 256, 3)), frozen=True)
    x = torch.randn(1, 128, 3)
    stream(ours, x)
    for model in ours, theirs:
        model.parametrizations.weight.original1.data[101, 37] = 9
    agree(ours(x), theirs(x))


def test_what_people_keep_for_other_reasons_does_not_slow_a_model(case):
    ours, theirs, x, _ = case
    loaded = copy.deepcopy(theirs.state_dict())
    ours.load_state_dict(loaded, assign=True)
    kept = loaded, ours.state_dict(), torch.optim.SGD(ours.parameters())
    stream(ours, x)
    assert kept and is_sampling(ours)


KEEPERS = {
    "as it is": lambda model: model.state_dict(),
    "in a plain dict": lambda model: {name: each.cpu() for name, each in model.state_dict().items()},
    "in a given dict": lambda model: model.state_dict(destination={}),
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
@torch.no_grad()
def test_nor_does_a_state_dict_with_tied_and_normed_weights(keep):
    layers = nn.Embedding(256, 256), nn.Linear(256, 256), weight_norm(nn.Conv1d(3, 256, 256))
    layers[1].weight = layers[0].weight
    model, x = accelerate(nn.Sequential(*layers), frozen=True), torch.arange(3)
    stream(model, x)
    kept = keep(model)
    stream(model, x)
    assert is_sampling(model[1:]) and is_sampling(model[2:])
    kept["an alias"] = layers[1].weight.detach().numpy()
    stream(model, x)
    assert not is_sampling(model[1:])


@torch.no_grad()
def test_nor_does_one_that_ends_with_a_tied_weight():
    layers = nn.ModuleList([nn.Linear(256, 256), nn.Embedding(256, 256)])
    layers[1].weight = layers[0].weight
    kept = accelerate(layers, frozen=True).state_dict()
    stream(layers[0], torch.randn(1, 256))
    assert kept and is_sampling(layers)


def test_an_alias_stays_suspect_for_other_threads_while_one_looks_for_it(case, monkeypatch):
    ours, _, x, name = case
    alias, look, meanwhile = getattr(ours[0], name).data, packs.have_new_aliases, []
    monkeypatch.setattr(
        packs, "have_new_aliases", lambda weights: meanwhile.append(is_sampling(ours)) or look(weights)
    )
    stream(ours, x)
    assert alias.any() and meanwhile and not any(meanwhile)


def test_no_model_is_slowed_by_code_that_looks_at_a_weight_in_every_call(case):
    ours, _, x, name = case
    sampled = []
    for _ in range(1200):
        assert getattr(ours[0], name).is_cpu
        sampled.append(is_sampling(ours))
        ours(x)
    assert sampled[-500:].count(False) < 10


@pytest.mark.parametrize("undo", [accelerate, restore])
def test_a_model_that_is_not_frozen_is_asked_as_quickly_as_ever(case, undo):
    assert type(vars(undo(case[0])[0])).__getitem__ is dict.__getitem__


class Curious(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(256, 256)

    def forward(self, x):
        return self.layer(x) + self.layer.bias + sum(each.mean() for each in self.parameters())


@pytest.mark.parametrize("precision", [None, "int16"])
@torch.no_grad()
def test_the_compiler_follows_code_that_asks_for_weights(precision):
    ours, theirs = twins(Curious(), frozen=True, precision=precision)
    compiled, x = torch.compile(ours, fullgraph=True, backend="aot_eager"), torch.randn(1, 256)
    stream(compiled, x)
    agree(compiled(x), theirs(x), 1e-3)
    stream(ours.layer, x)
    assert is_sampling([ours.layer])


class Streamer(nn.Sequential):
    def listen(self, x):
        stream(self, x, 400)


@torch.no_grad()
def test_a_long_first_call_does_not_count_as_asking_for_weights():
    ours, theirs = twins(Streamer(nn.GRUCell(256, 256)), precision="int16")
    x = torch.ones(1, 256)
    ours.listen(x)
    stream(ours, x)
    for model in ours, theirs:
        model[0].weight_ih.data[700, 37] = 9
    agree(ours(x), theirs(x), 1e-3)
