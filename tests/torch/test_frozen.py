"""`frozen` and `precision`: which weights a call sees, and in what precision."""

import time
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_sequence
from torch_twins import Decoder, Tagger, agree, gradients, leaves, loss, second_gradients, twins

from mklpack._bindings.torch import door
from mklpack.convert import from_torch
from mklpack.torch import accelerate
from mklpack.torch._swaps.base import installed_swap

pytestmark = pytest.mark.usefixtures("engine_only", "untuned_host")

X = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))
TOLERANCES = {None: 1e-5, "float32": 1e-5, "int16": 3e-4, "bfloat16": 1e-2, "int8": 2e-2}


@pytest.fixture(params=[True, False], ids=["dlpack", "attributes"])
def either_way(request):
    """Of finding where a tensor lies."""
    door.use_dlpack(request.param)
    yield
    door.use_dlpack(True)


def test_a_frozen_module_packs_once_and_gives_gradients(engine, packs):
    ours, theirs = twins(nn.LSTM(3, 5, 2, bidirectional=True), frozen=True)
    packed = pack_sequence([X[:2, 0], X[:, 1]], enforce_sorted=False)
    x = X.clone().requires_grad_()
    agree(ours(X), theirs(X))
    agree(ours(packed), theirs(packed))
    agree(gradients(ours, x), gradients(theirs, x))
    agree(gradients(ours, packed), gradients(theirs, packed))
    agree(second_gradients(ours, x), second_gradients(theirs, x), 1e-4)
    assert packs == [None]


# Each is too large to be compared whole at every call.
KINDS = {
    "LSTM": lambda: nn.LSTM(256, 64),
    "GRU": lambda: nn.GRU(256, 64, 2),
    "cell": lambda: nn.GRUCell(256, 64),
    "Linear": lambda: nn.Linear(256, 256),
}
FRAME = torch.randn(1, 256, generator=torch.Generator().manual_seed(0))


def settle(module, x=FRAME):
    """Make the first calls, which compare every value. Returns the last result."""
    return [module(x) for _ in range(5)][-1]


def first_weight(module):
    return next(module.parameters())


def step_fused(weights):
    for parameter in weights:
        parameter.grad = parameter.detach().flip(0)
    torch.optim.SGD(weights, 0.5, fused=True).step()


def give_data(weight, change):
    weight.data = change(weight.data)


def other_strides(data):
    return data.as_strided(data.shape, (1, len(data)))


def negated(state):
    return {name: -value for name, value in state.items()}


# Each is given a module, and the list of its weights. That is made early, as to ask for one causes suspicion.
CHANGES = {
    "copy_": lambda m, w: w[0].copy_(w[0].flip(0)),
    "copy_ through data": lambda m, w: w[0].data.copy_(w[0].flip(0)),
    "average": lambda m, w: w[0].data.lerp_(w[0].flip(0), 0.01),
    "mask through data": lambda m, w: w[0].data.mul_(w[0].flip(0) > -0.04),
    "bias through data": lambda m, w: w[-1].data[7].add_(1),
    "numpy": lambda m, w: w[0].detach().numpy().__imul__(-1),
    "fused optimiser": lambda m, w: step_fused(w),
    "other memory": lambda m, w: give_data(w[0], torch.neg),
    "other strides": lambda m, w: give_data(w[0], other_strides),
    "load_state_dict": lambda m, w: m.load_state_dict(negated(m.state_dict())),
    "assign": lambda m, w: m.load_state_dict(negated(m.state_dict()), assign=True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_next_call_answers_from_the_present_weights(either_way, mode, make, change):
    with mode():
        ours, theirs = twins(make(), precision="int16")
        weights = {module: list(module.parameters()) for module in (ours, theirs)}
        before = settle(ours)
        for module in ours, theirs:
            change(module, weights[module])
        agree(ours(FRAME), theirs(FRAME), 3e-4)
        assert not torch.equal(leaves(before)[0], leaves(ours(FRAME))[0])


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
@torch.no_grad()
def test_one_value_that_pytorch_counts_is_noticed(make):
    ours, theirs = twins(make(), frozen=True)
    weights = first_weight(ours), first_weight(theirs)
    settle(ours)
    for weight in weights:
        weight[101, 37] = 9
    agree(ours(FRAME), theirs(FRAME))


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(
    ("where", "rows", "calls"),
    [((101,), 160, 1), ((slice(None), 37), 20, 1), ((101, 37), 512, 1), ((101, 37), 1, 2200)],
    ids=["row", "column", "value", "value, frame by frame"],
)
@torch.no_grad()
def test_the_sample_meets_an_uncounted_change_to_a_parameter_that_was_held(make, where, rows, calls):
    ours, theirs = twins(make(), frozen=True)
    x = FRAME.expand(rows, -1)
    weights = first_weight(ours), first_weight(theirs)
    settle(ours)
    for weight in weights:
        weight.data[where] = 0.3
    for _ in range(calls - 1):
        ours(x)
    agree(ours(x), theirs(x))


@pytest.mark.parametrize("when", ["at first", "after a pause"])
@torch.no_grad()
def test_any_value_that_a_person_changes_is_noticed_at_once(when):
    ours, theirs = twins(KINDS["LSTM"](), frozen=True)
    weights = first_weight(ours), first_weight(theirs)
    ours(FRAME)
    if when == "after a pause":
        settle(ours)
        time.sleep(3.1)
    for weight in weights:
        weight.data[101, 37] = 9
    agree(ours(FRAME), theirs(FRAME))


@torch.no_grad()
def test_any_value_of_a_small_weight_is_noticed_at_once():
    ours, theirs = twins(nn.GRUCell(3, 5).double(), frozen=True)
    weights = first_weight(ours), first_weight(theirs)
    for index in range(45):
        settle(ours, X[0].double())
        for weight in weights:
            weight.data.view(-1)[index].neg_()
        agree(ours(X[0].double()), theirs(X[0].double()), 1e-12)


@pytest.mark.parametrize("rows", [slice(10), slice(5, 15), slice(None, None, 2)], ids=str)
@torch.no_grad()
def test_a_weight_that_is_cut_gives_the_new_shape(either_way, rows):
    ours, theirs = twins(nn.Linear(256, 64, bias=False), frozen=True)
    ours(FRAME)
    for module in ours, theirs:
        module.weight.data = module.weight.data[rows]
    agree(ours(FRAME), theirs(FRAME))


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("offset", "kept"), [(0, 0), (64, 0), (0, 400)])
@torch.no_grad()
def test_a_weight_whose_storage_has_shrunk_raises(either_way, make, frozen, offset, kept):
    module = accelerate(make(), frozen=frozen)
    weight = first_weight(module)
    weight.data = torch.randn(offset + weight.numel())[offset:].view_as(weight)
    module(FRAME)
    weight.untyped_storage().resize_(kept)
    with pytest.raises(RuntimeError, match="storage"):
        module(FRAME)


def test_an_input_whose_storage_was_freed_raises():
    x = X.clone()[1:]
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        accelerate(nn.LSTM(3, 5))(x)


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_forgetting_no_grad_changes_no_bit(packs, make, precision):
    ours, theirs = twins(make(), precision=precision)
    installed_swap(ours).raw_input = False
    with torch.no_grad():
        want = ours(FRAME)
    for _ in range(2):
        agree(ours(FRAME), want, 0)
        agree(gradients(ours, FRAME), gradients(theirs, FRAME), 5 * TOLERANCES[precision])
    assert packs == [precision]


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_after_a_backward_pass_every_value_is_compared(make):
    """An optimiser may change a few values, and not count it."""
    ours, theirs = twins(make(), precision="int16")
    weights = first_weight(ours), first_weight(theirs)
    loss(ours(FRAME)).backward()
    settle(ours)  # as a target network is, between the two passes
    for weight in weights:
        weight.data[101, 37] = 9
    agree(ours(FRAME), theirs(FRAME), 1e-3)


@torch.no_grad()
def test_new_data_never_passes_for_the_old_by_taking_its_address():
    ours, theirs = twins(nn.GRU(3, 5), frozen=True)
    ours(X[0])
    packed_from = weakref.ref(first_weight(ours).untyped_storage())
    for model in ours, theirs, ours, theirs:
        give_data(first_weight(model), lambda data: data * 2)
    assert packed_from() is not None
    agree(ours(X[0]), theirs(X[0]))
    assert packed_from() is None


@pytest.mark.parametrize("precision", [None, "int16"])
def test_dropout_has_pytorchs_masks(packs, precision):
    modules = twins(nn.GRU(3, 16, 3, dropout=0.5, bidirectional=True), frozen=True, precision=precision)
    results = []
    for module in modules:
        torch.manual_seed(1)
        results.append((module(X), gradients(module, X)))
    agree(*results, 3 * TOLERANCES[precision])
    assert packs == [precision]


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
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
@torch.no_grad()
def test_precisions(engine, make, precision):
    ours, theirs = twins(make(), frozen=True, precision=precision)
    installed_swap(ours).raw_input = False
    agree(ours(FRAME), theirs(FRAME), TOLERANCES[precision])
    assert (installed_swap(ours).ran_in, installed_swap(ours).reason) == (precision or "float32", None)


@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
@torch.no_grad()
def test_a_precision_gives_the_bits_of_quantize(engine, precision):
    for module, x in [(nn.LSTM(3, 5, 2), X), (nn.GRUCell(3, 5), X[0])]:
        layer = from_torch(module).quantize(precision)
        want = layer(x.numpy())[0] if x is X else layer(x[None].numpy())[1][0]
        assert torch.equal(leaves(accelerate(module, precision=precision)(x))[0], torch.from_numpy(want))


@pytest.mark.parametrize("precision", [None, "int16"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("make", [Tagger, Decoder])
def test_a_frozen_model_can_be_trained(make, precision, fused):
    models = twins(make(), frozen=True, precision=precision)
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        for _ in range(2):
            loss(model(X)).backward()
            optimiser.step()
            optimiser.zero_grad()
    agree(*(model(X) for model in models), TOLERANCES[precision])


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_result_may_be_changed_in_place(make):
    modules = twins(make(), frozen=True)
    with torch.backends.mkldnn.flags(enabled=False):  # whose LSTM keeps its result
        for module in modules:
            y = leaves(module(FRAME))[0]
            (y.relu_() if module is modules[0] else y.relu()).sum().backward()
    agree(*(first_weight(module).grad for module in modules))


@pytest.mark.parametrize("make", [Tagger, Decoder])
def test_gradients_pass_through_fixed_weights(make):
    ours, theirs = twins(make().requires_grad_(False), frozen=True)
    x = X.clone().requires_grad_()
    agree(gradients(ours, x), gradients(theirs, x))


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_model_from_inference_mode_may_be_called_outside_it(make):
    with torch.inference_mode():
        module = accelerate(make(), precision="int16")
        installed_swap(module).raw_input = False
        want = module(FRAME)
    agree(module(FRAME), want, 0)


@torch.no_grad()
def test_accelerating_again_takes_the_new_settings():
    ours, theirs = twins(Tagger(), precision="int8")
    assert (ours(X) - theirs(X)).abs().max() > 1e-5
    agree(accelerate(ours)(X), theirs(X), 1e-6)


COMPUTED = {
    "pruning": lambda module: prune.l1_unstructured(module, "weight_hh_l0", 0.5),
    "weight norm": lambda module: parametrizations.weight_norm(module, "weight_hh_l0"),
}


@pytest.mark.parametrize("change", COMPUTED.values(), ids=COMPUTED)
@torch.no_grad()
def test_a_weight_that_is_computed_for_each_call_keeps_its_precision_and_its_pack(packs, change):
    ours, theirs = map(change, twins(nn.GRU(3, 5), precision="int16"))
    for _ in range(3):
        agree(ours(X), theirs(X), 3e-4)
    assert (packs, installed_swap(ours).ran_in) == (["int16"], "int16")


@torch.no_grad()
def test_a_precision_that_cannot_be_had_warns_once():
    ours, theirs = twins(nn.GRU(3, 5).double(), precision="int8")
    with pytest.warns(UserWarning, match=r"in full precision, not int8.*float\(\)") as caught:
        for _ in range(2):
            agree(ours(X.double()), theirs(X.double()))
    assert len(caught) == 1


@torch.no_grad()
def test_a_sum_too_long_for_int8_is_in_int16():
    ours, theirs = twins(nn.RNNCell(2**17 + 1, 1, nonlinearity="relu"), precision="int8")
    installed_swap(ours).raw_input = False
    x = theirs.weight_ih.sign()
    agree(ours(x), theirs(x), 1e-3)
    assert "131,072" in installed_swap(ours).reason
