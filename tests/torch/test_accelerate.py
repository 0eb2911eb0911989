"""The arguments of `accelerate`, what it says, and `restore`."""

import copy
import json
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch_twins import Decoder, Tagger, agree, twins

from mklpack._base import plans
from mklpack.torch import accelerate, restore
from mklpack.torch._swaps.base import installed_swap

X = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))


def two_parts():
    return nn.ModuleDict({"tag": Tagger(), "tagger": Tagger(nn.GRU)})


def precisions(model):
    swaps = {name: installed_swap(module) for name, module in model.named_modules()}
    return {name: swap.precision for name, swap in swaps.items() if swap and swap.precision}


@pytest.mark.parametrize(
    ("plan", "want"),
    [
        ({}, {}),
        ({"": "float32"}, {}),
        ({"tag.rnn": "int8"}, {"tag.rnn": "int8"}),
        (
            {"tag": "int16", "tag.embed": "float32", "tag.head": "INT8"},
            {"tag.rnn": "int16", "tag.head": "int8"},
        ),
        ({"tagger.rnn": "int8", "tagger": "float32", "tag": "float32", "": "int16"}, {"tagger.rnn": "int8"}),
    ],
    ids=str,
)
def test_the_longest_match_of_a_plan_wins(plan, want):
    model = accelerate(two_parts(), precision=json.loads(json.dumps(plan)))
    assert precisions(model) == precisions(pickle.loads(pickle.dumps(model))) == want


def test_a_plan_may_name_a_shared_module_by_either_path():
    model = two_parts()
    model["tagger"].rnn = model["tag"].rnn
    assert precisions(accelerate(model, precision={"tagger.rnn": "int8"})) == {"tag.rnn": "int8"}


def test_names_with_other_separators():
    plan = {"/enc": "int8", "/enc/a/": "int16"}
    got = [plans.precision_of(plan, name, separators="/") for name in ("/enc/b", "/enc/a/Conv", "/encoder")]
    assert got == ["int8", "int16", "float32"]


def test_float32_is_no_precision():
    swap = installed_swap(accelerate(nn.GRU(3, 5), precision="float32"))
    assert (swap.precision, swap.frozen) == (None, False)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frozen": "no"}, TypeError, "frozen must be"),
        ({"linear": "yes"}, TypeError, "linear must be"),
        ({"precision": "int4"}, ValueError, "precision must be"),
        ({"precision": torch.int8}, ValueError, "precision must be"),
        ({"precision": {"rnn": "int4"}}, ValueError, r"precision\['rnn'\] must be"),
        ({"precision": {0: "int8"}}, TypeError, "keys of precision"),
        ({"precision": {"rnn": "int8", "hed": "int8"}}, ValueError, "'hed', which matches no layer.*'head'"),
        ({"precision": {"rn": "int8"}}, ValueError, "matches no layer"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    model = Tagger()
    with pytest.raises(error, match=message):
        accelerate(model, **options)
    assert not any(map(installed_swap, model.modules()))


@pytest.mark.parametrize("function", [accelerate, restore])
def test_a_model_must_be_a_module(function):
    with pytest.raises(TypeError, match="model must be"):
        function(Tagger().state_dict())


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"precision": "int8"}], ids=str)
def test_linear_false_leaves_each_linear_alone(options):
    model = accelerate(Tagger(), **options)
    assert installed_swap(model.head)
    accelerate(model, linear=False, **options)
    assert installed_swap(model.rnn)
    assert "forward" not in vars(model.head)


@pytest.mark.parametrize("make", [Tagger, Decoder])
def test_restore_leaves_nothing_of_mklpack(make):
    ours, theirs = twins(make(), precision="int8")
    held = next(ours.children()).forward
    ours(X)
    assert restore(restore(ours)) is ours
    agree(ours(X), theirs(X), 0)
    agree(held(X[0]), next(theirs.children())(X[0]), 0)
    assert repr(ours) == repr(theirs)
    assert b"mklpack" not in pickle.dumps(ours)
    assert all(type(vars(module)) is dict for module in ours.modules())


def test_restore_takes_a_part():
    model = accelerate(two_parts(), precision="int8")
    restore(model["tag"])
    assert set(precisions(model)) == {"tagger.embed", "tagger.rnn", "tagger.head"}


@pytest.mark.parametrize(
    ("options", "label"), [({}, "on"), ({"frozen": True}, "frozen"), ({"precision": "int16"}, "int16")]
)
def test_print_shows_what_is_accelerated(options, label):
    model = accelerate(Tagger(), linear=False, **options)
    for each in model, copy.deepcopy(model):
        assert f"(rnn): LSTM(4, 5, num_layers=2, mklpack={label})" in str(each)
        assert repr(each.head) == repr(nn.Linear(5, 2))


def test_print_shows_a_layer_that_was_kept_wider():
    model = accelerate(nn.GRU(3, 5).double(), precision="int8")
    with pytest.warns(UserWarning, match="in full precision"):
        model(X.double())
    assert repr(model) == "GRU(3, 5, mklpack=full precision, not int8)"


def said(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **keywords)
    return [str(each.message) for each in caught if str(each.message).startswith("mklpack")]


def test_a_quantised_model_gets_one_warning_with_its_paths_and_the_remedy():
    (message,) = said(accelerate, torch.ao.quantization.quantize_dynamic(two_parts()))
    assert "leaves tag.rnn (LSTM) and tagger.rnn (GRU) to PyTorch" in message
    assert "Load the model unquantised" in message


def test_a_call_that_is_left_warns_once_by_path_and_is_recorded():
    model = accelerate(two_parts())
    swap = installed_swap(model["tagger"].rnn)
    assert (swap.ran_in, swap.reason) == (None, None)
    with torch.autocast("cpu"):
        (message,) = said(lambda: [model["tagger"](X) for _ in range(2)])
    assert "leaves tagger.rnn (GRU) to PyTorch: it runs under autocast" in message
    assert (swap.ran_in, "autocast" in swap.reason) == (None, True)
    model["tagger"](X)
    assert (swap.ran_in, swap.reason) == ("float32", None)
