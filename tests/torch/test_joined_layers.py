"""What runs as one inside an accelerated nn.Sequential, and the functional calls of a user's module."""

import copy
import inspect
import pickle

import pytest
import torch
import torchscript
from layer_twins import assert_same, ran_on_engine, twins
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from mklpack.torch import accelerate, restore
from mklpack.torch._containers import functional_calls, sequential
from mklpack.torch._swaps import functions
from mklpack.torch._swaps.base import installed_swap

pytestmark = pytest.mark.usefixtures("untuned_host")


@pytest.fixture(autouse=True)
def small_stacks_are_joined(monkeypatch):
    monkeypatch.setattr(sequential, "_LEAST_JOINED", 0)


def dense():
    layers = nn.Linear(300, 270), nn.BatchNorm1d(270), nn.Dropout(), nn.ReLU(), nn.Linear(270, 40, bias=False)
    return nn.Sequential(*layers, nn.BatchNorm1d(40, affine=False), nn.Tanh()), torch.randn(150, 300)


def signal():
    padded = nn.Sequential(nn.ReflectionPad1d((2, 1)), weight_norm(nn.Conv1d(12, 20, 3)))
    layers = nn.ELU(), padded, nn.BatchNorm1d(20), nn.LeakyReLU(0.3), nn.ConstantPad1d(2, 0.0)
    more = nn.Conv1d(20, 16, 5, 2), nn.InstanceNorm1d(16), nn.GELU(), nn.ConstantPad1d(1, 0.5)
    last = nn.ConvTranspose1d(16, 6, 4, 2, groups=2), nn.BatchNorm1d(6), nn.Identity(), nn.SiLU(True)
    return nn.Sequential(*layers, *more, *last), torch.randn(2, 12, 3001)


def images():
    first = nn.Conv2d(1, 12, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2)
    second = nn.Conv2d(12, 20, 3, padding=1, padding_mode="reflect", bias=False), nn.BatchNorm2d(20), nn.ELU()
    third = nn.Conv2d(20, 20, 3, groups=4), nn.BatchNorm2d(20), nn.Conv2d(20, 9, 2), nn.AvgPool2d(2)
    return nn.Sequential(*first, *second, *third, nn.Conv2d(9, 9, 1)), torch.randn(2, 1, 50, 141)


every_stack = pytest.mark.parametrize("make", [dense, signal, images])
frozen_or_not = pytest.mark.parametrize("frozen", [False, True])


def made(make, **settings):
    stack, x = make()
    return *twins(stack.eval(), **settings), x


@every_stack
@frozen_or_not
@torch.no_grad()
def test_joined_layers_agree_with_float64(make, frozen, engine):
    ours, theirs, x = made(make, frozen=frozen)
    given = x.clone()
    assert_same(ours(x), theirs.double()(x.double()))
    assert torch.equal(x, given)
    assert ran_on_engine(ours)


@every_stack
@frozen_or_not
def test_every_part_of_a_stack_has_pytorchs_values_and_strides(make, frozen):
    stack, x = make()
    for end in range(3, len(stack)):
        ours, theirs = twins(stack[:end].eval(), frozen=frozen)
        with torch.no_grad():
            for each in (x, x[:1], x.movedim(1, -1).contiguous().movedim(-1, 1)):
                assert_same(ours(each), theirs(each))


@pytest.mark.parametrize(("make", "folded"), [(dense, 1), (signal, 2), (images, 4)])
@torch.no_grad()
def test_a_frozen_batch_norm_is_folded_and_never_stale(make, folded, monkeypatch):
    ours, theirs, x = made(make, frozen=True)
    with monkeypatch.context() as patch:
        patch.setattr(installed_swap(ours[folded]), "compute", None)
        patch.setattr(installed_swap(ours[folded]), "least", 0)
        ours(x)
    for name in ours.state_dict():
        for stack in (ours, theirs):
            stack.state_dict()[name].data.mul_(2)
        assert_same(ours(x), theirs(x), tolerance=1e-4)
    ours[folded].eps = theirs[folded].eps = 0.5
    assert_same(ours(x), theirs(x), tolerance=1e-4)
    ours[folded].train(), theirs[folded].train()
    assert_same(ours(x), theirs(x), tolerance=1e-4)
    assert_same(list(ours.buffers()), list(theirs.buffers()))


@every_stack
@torch.no_grad()
def test_a_hook_on_any_layer_sees_what_it_would_in_pytorch(make):
    ours, theirs, x = made(make, frozen=True)
    for name, _ in theirs.named_modules():
        if "parametrizations" in name:
            continue
        seen = [], []
        for stack, kept in zip((ours, theirs), seen, strict=True):
            layer = stack.get_submodule(name)
            with layer.register_forward_hook(lambda _, inputs, y, kept=kept: kept.extend([*inputs, y])):
                kept.append(stack(x))
        assert_same(*seen)  # and later layers have written over nothing that it kept


@every_stack
@pytest.mark.parametrize("intrusion", ["global hook", "forward of the class", "forward of the layer", "mode"])
@torch.no_grad()
def test_nothing_is_joined_past_the_users_code(make, intrusion, monkeypatch):
    ours, theirs, x = made(make, frozen=True)
    ours(x)
    if intrusion == "global hook":
        hook = nn.modules.module.register_module_forward_hook
        with hook(lambda layer, _, y: None if "parametriz" in type(layer).__module__ else y + 0.25):
            assert_same(ours(x), theirs(x))
    elif intrusion == "mode":
        with Counter() as first:
            ours(x)
        with Counter() as second:
            theirs(x)
        assert first.calls == second.calls
    else:
        for stack in (ours, theirs):
            for layer in stack:
                if isinstance(layer, (nn.ReLU, nn.ELU, nn.BatchNorm1d, nn.BatchNorm2d)):
                    if intrusion == "forward of the class":
                        monkeypatch.setattr(type(layer), "forward", lambda _, x: x.sin())
                    else:
                        layer.forward = torch.sin
        assert_same(ours(x), theirs(x))


@torch.no_grad()
def test_a_patched_image_convolution_gets_its_own_weights(monkeypatch):
    ours, theirs, x = made(images, frozen=True)
    usual = nn.Conv2d._conv_forward
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda layer, x, w, b: usual(layer, x, w / w.std(), b))
    assert_same(ours(x), theirs(x))


@torch.no_grad()
def test_a_convolution_with_its_own_forward_is_called_as_it_is():
    class Causal(nn.Conv1d):
        def forward(self, x):
            return super().forward(functional.pad(x, (2, 0)))

    ours, theirs = twins(nn.Sequential(nn.ELU(), Causal(8, 8, 3), nn.Tanh()), frozen=True)
    ours[1].forward = ours[1].forward
    x = torch.randn(1, 8, 5000)
    assert_same(ours(x), theirs(x))


class Counter(TorchFunctionMode):
    calls = ()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ not in (
            "__get__",
            "is_contiguous",
            "data_ptr",
            "stride",
        ):  # these compute nothing
            self.calls += (function,)
        return function(*arguments, **keywords or {})


@torch.no_grad()
def test_only_a_stack_with_a_large_result_is_joined(monkeypatch):
    monkeypatch.undo()
    stack = accelerate(nn.Sequential(nn.Conv1d(1, 64, 3), nn.ELU()))
    for length, is_joined in ((100, False), (3000, True)):
        stack(torch.randn(1, 1, length))
        assert ran_on_engine(stack) == is_joined


@torch.no_grad()
def test_an_activation_in_place_still_changes_the_callers_input():
    ours, theirs = twins(nn.Sequential(nn.ELU(inplace=True), nn.Conv1d(8, 8, 3), nn.ReLU()))
    x = torch.randn(1, 8, 5000)
    other = x.clone()
    assert_same([ours(x), x], [theirs(other), other])


@torch.no_grad()
def test_a_batch_norm_of_another_axis_is_not_folded():
    ours, theirs = twins(nn.Sequential(nn.Linear(300, 64), nn.BatchNorm1d(64), nn.ReLU()).eval(), frozen=True)
    x = torch.randn(3, 64, 300)
    assert_same(ours(x), theirs(x))


@every_stack
@torch.no_grad()
def test_a_stack_that_changes_after_accelerate(make):
    ours, theirs, x = made(make, frozen=True)
    ours(x)
    for stack in (ours, theirs):
        stack.insert(1, nn.Softsign())
        stack.append(nn.ReLU())
    assert_same(ours(x), theirs(x))
    assert torch.equal(restore(ours)(x), theirs(x))


@every_stack
@frozen_or_not
def test_a_stack_trains_and_passes_through_pytorchs_tools(make, frozen):
    ours, theirs, x = made(make, frozen=frozen)
    found = [torch.autograd.grad(each(x).square().sum(), list(each.parameters())) for each in (ours, theirs)]
    assert_same(*(torch.cat([each.flatten() for each in gradients]) for gradients in found), tolerance=1e-4)
    with torch.no_grad():
        right = theirs(x)
        assert torch.equal(copy.deepcopy(ours)(x), ours(x))
        assert torch.equal(torch.compile(ours, backend="eager", fullgraph=True)(x), right)
        assert torch.equal(torch.fx.symbolic_trace(restore(ours))(x), right)
    torch.compiler.reset()


@every_stack
@torch.no_grad()
def test_a_wrong_input_gets_pytorchs_error(make):
    ours, theirs, x = made(make, frozen=True)
    for wrong in (torch.cat([x, x], 1), x.double(), x[None, None].repeat(2, 1, *[1] * x.dim()).long(), None):
        with pytest.raises((RuntimeError, TypeError)) as expected:
            theirs(wrong)
        with pytest.raises(expected.type) as found:
            ours(wrong)
        assert str(found.value) == str(expected.value)


# ---- Functional calls


def smoothed(x, taps):
    return functional.conv1d(functional.pad(x, (4, 4), mode="reflect"), taps)


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps = nn.Buffer(torch.randn(2, 1, 9))
        self.head = nn.Conv1d(1, 3, 3)

    def forward(self, x, *, repeats=0):
        x = functional.glu(functional.elu(smoothed(x, self.taps), inplace=True).tanh(), dim=1)
        for _ in range(repeats):
            x = x.view_as(x)
        return self.head(functional.instance_norm(functional.avg_pool1d(x, 2)))


class Classifier(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.words, self.checkpointed = nn.Parameter(torch.randn(1500, 64)), checkpointed

    def loss(self, x, targets):
        return functional.cross_entropy(functional.linear(x, self.words), targets, ignore_index=3)

    def forward(self, x, targets):
        if self.checkpointed:
            return checkpoint(self.loss, x, targets, use_reentrant=False)
        return self.loss(x, targets)


@pytest.fixture
def taken(monkeypatch):
    """The names of the functions that the engine has computed for a user's module."""
    names = []

    def noting(function):
        def ours(*arguments, **keywords):
            result = function.ours(*arguments, **keywords)
            names.append(function.theirs.__name__)
            return result

        return functions.Function(function.theirs, ours, *function[2:])

    for theirs, function in functional_calls.FUNCTIONS.items():
        monkeypatch.setitem(functional_calls.FUNCTIONS, theirs, noting(function))
    return names


@torch.no_grad()
def test_functional_calls_run_on_the_engine(taken, best_engine):
    ours, theirs = twins(Filter())
    x = torch.randn(2, 1, 140000)
    assert_same(ours(x), theirs.double()(x.double()))
    assert taken == ["pad", "conv1d", "elu", "tanh", "glu", "avg_pool1d", "instance_norm"]
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert repr(restore(ours.head)) in repr(ours) == repr(theirs)
    for other in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        taken.clear()
        other(x)
        assert taken.count("conv1d") == 1  # that of `head` stays with PyTorch, as was asked


@torch.no_grad()
def test_the_mode_is_kept_only_for_inputs_on_which_it_takes_a_call():
    model, modes = accelerate(Filter()), []
    model.head.register_forward_pre_hook(lambda *_: modes.append(torch._C._len_torch_function_stack()))
    for length in (100, 100, 90, 40000, 100, 40000):
        model(torch.randn(1, 1, length))
    for _ in range(2):
        model(torch.randn(1, 1, 40000), repeats=3000)
    assert modes == [1, 0, 0, 1, 0, 1, 1, 0]


class Streaming(nn.Module):
    """Filters a whole signal, and then takes it a frame at a time."""

    def __init__(self):
        super().__init__()
        self.taps, self.cell = nn.Buffer(torch.randn(1, 1, 9)), nn.GRUCell(100, 8)
        self.modes = []

    def forward(self, x):
        h = None
        for frame in smoothed(x, self.taps).view(-1, 1, 100).tanh()[:300]:
            h = self.cell(frame * 2, h)
        self.modes.append(torch._C._len_torch_function_stack())
        return h


@torch.no_grad()
def test_an_input_gives_the_same_bits_every_time_and_a_long_loop_sheds_the_mode(taken):
    model = accelerate(Streaming())
    inputs = [torch.randn(1, 1, length) for length in (30000, 20000, 500, 9000)]
    first = [model(x) for x in inputs]
    assert "conv1d" in taken
    assert all(torch.equal(model(x), y) for x, y in zip(inputs, first, strict=True))
    assert model.modes[0] == torch._C._len_torch_function_stack() == 0


def test_an_error_leaves_no_mode_behind():
    with pytest.raises(RuntimeError, match="channels"):
        accelerate(Filter())(torch.randn(1, 2, 40000))
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize("checkpointed", [None, "inside", "outside"])
def test_functional_calls_in_training(checkpointed, taken):
    ours, theirs = twins(Classifier(checkpointed == "inside"))
    x, targets = torch.randn(500, 64, requires_grad=True), torch.randint(1500, (500,))
    found = []
    for model in (ours, theirs):
        outside = checkpointed == "outside"
        loss = checkpoint(model, x, targets, use_reentrant=False) if outside else model(x, targets)
        found.append([loss, *torch.autograd.grad(loss, [x, model.words])])
    assert_same(*found)
    assert taken == ([] if checkpointed else ["linear", "cross_entropy"])


def test_functional_calls_that_need_pytorchs_gradient_get_it(taken):
    ours, theirs = twins(Filter())
    x = torch.randn(1, 1, 40000, requires_grad=True)
    assert_same(*(torch.autograd.grad(model(x).square().sum(), x) for model in (ours, theirs)))
    assert not taken


@torch.no_grad()
def test_pytorchs_tools_see_the_functional_calls(taken):
    ours, theirs = twins(Filter())
    x = torch.randn(1, 1, 40000)
    right = theirs(x)
    outer = nn.Sequential(ours)
    assert torch.equal(torch.compile(outer, backend="eager", fullgraph=True)(x), right)
    assert torch.equal(torch.compile(ours, backend="eager", fullgraph=True)(x), right)
    torch.compiler.reset()
    assert torch.equal(torch.export.export(outer, (x,)).module()(x), right)
    assert torch.equal(torchscript.trace(outer, x, check_trace=False)(x), right)
    assert torch.equal(torch.vmap(ours)(x[None]), torch.vmap(theirs)(x[None]))
    with torch.autocast("cpu"):
        assert torch.equal(ours(x), theirs(x))
    assert not taken


def test_a_module_that_names_no_such_function_or_holds_attention_is_not_watched():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 3)

        def forward(self, x):
            return self.linear(x).relu()

    attending = Filter()
    attending.attention = nn.MultiheadAttention(4, 2)
    assert installed_swap(accelerate(Plain())) is installed_swap(accelerate(attending)) is None


@pytest.mark.parametrize(
    ("product", "shape"),
    [(lambda: nn.Linear(256, 256), (600, 256)), (lambda: nn.Conv1d(64, 256, 3), (9, 64, 99))],
)
@torch.no_grad()
def test_calls_that_are_joined_and_calls_too_small_for_that_keep_their_packs(
    untuned_host, packs, product, shape
):
    plain, x = nn.Sequential(product(), nn.BatchNorm1d(256)).eval(), torch.randn(shape)
    fast = accelerate(copy.deepcopy(plain), frozen=True)
    installed_swap(fast).least = x.numel()
    for batch in [x, x[:1]] * 3:
        torch.testing.assert_close(fast(batch), plain(batch), atol=1e-4, rtol=0)
    assert len(packs) == 2
