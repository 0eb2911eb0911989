"""`frozen`, `precision` and `linear`: which weights a call sees, and in what precision."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_sequence
from torch_twins import STRICT, Decoder, Tagger, agree, gradients, leaves, loss, twins

from mklpack.convert import from_torch
from mklpack.torch import accelerate

pytestmark = [STRICT, pytest.mark.usefixtures("engine_only")]

X = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))
TOLERANCES = {None: 1e-5, "int16": 3e-4, "bfloat16": 1e-2, "int8": 2e-2}


def test_a_frozen_module_packs_once_and_refuses_backward(engine, packs):
    ours, theirs = twins(nn.LSTM(3, 5), frozen=True)
    agree(ours(X), theirs(X))
    with pytest.raises(RuntimeError, match="frozen=True"):
        ours(X)[0].sum().backward()
    packed = pack_sequence([X[:2, 0], X[:, 1]], enforce_sorted=False)
    agree(ours(packed), theirs(packed))
    assert packs == [None]
    agree(gradients(accelerate(ours), X), gradients(theirs, X))


REFRESHES = {
    "load_state_dict": lambda model: model.load_state_dict(model.state_dict()),
    "assign": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    "to": lambda model: model.to("cpu"),
    "there and back": lambda model: model.double().float(),
    "accelerate": lambda model: accelerate(model, frozen=True, linear=True),
}


@pytest.mark.parametrize("refresh", REFRESHES.values(), ids=REFRESHES)
@pytest.mark.parametrize("make", [Tagger, Decoder])
@torch.no_grad()
def test_what_brings_in_new_weights(packs, make, refresh):
    ours, theirs = twins(make(), frozen=True, linear=True)
    before, first = ours(X), len(packs)
    for parameter in [*ours.parameters(), *theirs.parameters()]:
        parameter.data.neg_()
    assert torch.equal(ours(X), before)
    refresh(ours)
    agree(ours(X), theirs(X))
    assert len(packs) == 2 * first > 0


@pytest.mark.parametrize("cls", [nn.GRU, nn.GRUCell])
@pytest.mark.parametrize("refresh", ["load_state_dict", "to", "accelerate"])
@torch.no_grad()
def test_modules_that_share_a_weight_pack_again_together(cls, refresh):
    pair = nn.ModuleList([nn.Linear(3, 15), cls(3, 5)])
    pair[0].weight = next(pair[1].parameters())
    ours, theirs = twins(pair, frozen=True, linear=True)
    for model in ours, theirs:
        model[1](X[0])
        model[0].weight.data.neg_()
    REFRESHES[refresh](ours[0])
    agree(ours[1](X[0]), theirs[1](X[0]))


@pytest.mark.parametrize("cls", [nn.GRU, nn.GRUCell, nn.Linear])
@torch.no_grad()
def test_new_data_never_passes_for_the_old_by_taking_its_address(cls):
    ours, theirs = twins(cls(3, 5), frozen=True, linear=True)
    ours(X[0])
    packed_from = weakref.ref(next(ours.parameters()).untyped_storage())
    for model in ours, theirs, ours, theirs:
        weight = next(model.parameters())
        weight.data = weight.data * 2
    assert packed_from() is not None
    agree(ours(X[0]), theirs(X[0]))
    assert packed_from() is None


@torch.no_grad()
def test_train_and_eval_do_not_pack_again(packs):
    ours, theirs = twins(nn.GRU(3, 16, 2, dropout=0.5).eval(), frozen=True)
    agree(ours(X), theirs(X))
    ours.weight_hh_l0.zero_()
    torch.manual_seed(1)
    first, second = ours.train()(X)[0], ours(X)[0]
    torch.manual_seed(1)
    assert torch.equal(ours(X)[0], first)
    assert not torch.equal(first, second)
    agree(ours.eval()(X), theirs(X))
    assert len(packs) == 1


@pytest.mark.parametrize("make", [Tagger, Decoder])
@pytest.mark.parametrize("wrap", [lambda p: p, torch.Tensor.detach], ids=["parameters", "tensors"])
@torch.no_grad()
def test_lent_weights_are_used_and_never_kept(make, wrap):
    ours, theirs = twins(make(), frozen=True, linear=True)
    lent = {name: wrap(parameter) for name, parameter in make().named_parameters()}
    for _ in range(2):
        agree(functional_call(ours, lent, (X,)), functional_call(theirs, lent, (X,)))
        agree(ours(X), theirs(X))
        for weight in lent.values():
            weight.data.neg_()


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("make", [Tagger, lambda: Tagger(nn.GRU), Decoder, lambda: Decoder(nn.LSTMCell)])
@torch.no_grad()
def test_precisions(engine, packs, make, precision):
    ours, theirs = twins(make(), frozen=True, precision=precision)
    agree(ours(X), theirs(X), TOLERANCES[precision])
    assert packs == [precision] * (len(list(ours.children())) if precision else 1)


@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
@torch.no_grad()
def test_a_precision_gives_the_bits_of_quantize(engine, precision):
    for module, x in [(nn.LSTM(3, 5, 2), X), (nn.Linear(3, 7), X), (nn.GRUCell(3, 5), X[0])]:
        layer = from_torch(module).quantize(precision)
        want = layer(x.numpy()) if x is X else layer(x[None].numpy())[1][0]
        got = leaves(accelerate(module, precision=precision)(x))[0]
        assert torch.equal(got, torch.from_numpy(want[0] if isinstance(want, tuple) else want))


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_linear_takes_any_shape_and_strides(engine, packs, bias):
    ours, theirs = twins(nn.Linear(3, 70, bias), frozen=True, linear=True)
    block = torch.randn(2, 4, 5, 6)
    for x in [
        X[0, 0],
        X[0],
        X,
        X[:, 0],
        X[:0],
        X.transpose(0, 1),
        block[..., :3],
        block[:, :3].movedim(1, 3),
    ]:
        agree(ours(x), theirs(x))
        assert ours(x).is_contiguous()
    assert len(packs) == 1


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_frozen_cell_and_head_can_be_trained(precision, fused):
    models = twins(Decoder(), frozen=True, linear=True, precision=precision)
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        for _ in range(2):
            total = loss(model(X))
            with torch.no_grad():
                model(X)  # as a target network is, between the two passes
            total.backward()
            optimiser.step()
            optimiser.zero_grad()
    with torch.no_grad():
        agree(*(model(X) for model in models))


@pytest.mark.parametrize("x", [X, X[0], X[0, 0]], ids=["steps", "batch", "alone"])
def test_training_is_noticed_through_an_activation_in_place(x):
    models = twins(nn.Sequential(nn.Linear(3, 5), nn.ELU(inplace=True)), frozen=True, linear=True)
    for model in models:
        with torch.no_grad():
            model(x)
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1, fused=True).step()
    with torch.no_grad():
        agree(*(model(x) for model in models))


def test_a_head_trains_on_a_frozen_body(packs):
    model = Tagger().requires_grad_(False)
    model.head.requires_grad_(True)
    ours, theirs = twins(model, frozen=True, linear=True)
    agree(gradients(ours, X), gradients(theirs, X))
    assert len(packs) == 2


def test_gradients_pass_through_a_frozen_cell_and_linear():
    ours, theirs = twins(Decoder().requires_grad_(False), precision="int8")
    x = X.clone().requires_grad_()
    agree(gradients(ours, x), gradients(theirs, x))


@torch.no_grad()
def test_a_frozen_cell_and_linear_see_a_change_in_place():
    models = twins(Decoder(), frozen=True, linear=True)
    for model in models:
        model(X)
        model.cell.weight_hh.neg_()
        model.head.bias.neg_()
    agree(*(model(X) for model in models))


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        ours, theirs = twins(Decoder(), frozen=True, linear=True)
        agree(ours(X), theirs(X))


@torch.no_grad()
def test_accelerating_again_takes_the_new_settings():
    ours, theirs = twins(Tagger(), precision="int8")
    assert (ours(X) - theirs(X)).abs().max() > 1e-4
    agree(accelerate(ours)(X), theirs(X))
    assert vars(ours.head).keys() == vars(theirs.head).keys()


@pytest.mark.parametrize(
    "change", [nn.Module.double, lambda module: prune.l1_unstructured(module, "weight_hh_l0", 0.5)]
)
@torch.no_grad()
def test_a_precision_that_cannot_be_had_warns_once(change):
    ours, theirs = map(change, twins(nn.GRU(3, 5), precision="int8"))
    x = X.to(ours.bias_hh_l0.dtype)
    with pytest.warns(UserWarning, match="in full precision, not int8") as caught:
        for _ in range(2):
            agree(ours(x), theirs(x))
    assert len(caught) == 1


@torch.no_grad()
def test_a_sum_too_long_for_int8_stays_in_full_precision():
    ours, theirs = twins(nn.Linear(2**17 + 1, 2), precision="int8")
    x = theirs.weight.sign()
    with pytest.warns(UserWarning, match="int8 allows"):
        agree(ours(x), theirs(x), 1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frozen": "no"}, TypeError, "frozen must be"),
        ({"linear": "yes"}, TypeError, "linear must be"),
        ({"linear": True}, ValueError, "linear=True needs frozen"),
        ({"precision": "int4"}, ValueError, "precision must be"),
        ({"precision": torch.int8}, ValueError, "precision must be"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    module = nn.GRU(3, 5)
    with pytest.raises(error, match=message):
        accelerate(module, **options)
    assert "forward" not in vars(module)
    with pytest.raises(TypeError, match="model must be"):
        accelerate(module.state_dict())


def test_training_one_module_reaches_another_that_shares_its_weight():
    pair, x = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]), torch.ones(2, 8)
    pair[1].weight = pair[0].weight
    trained, served = accelerate(pair, frozen=True, linear=True)
    with torch.no_grad():
        served(x)
    trained(x).sum().backward()
    torch.optim.Adam(trained.parameters(), 0.1, fused=True).step()
    with torch.no_grad():
        agree(served(x), x @ served.weight.T + served.bias)
