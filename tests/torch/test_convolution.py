"""Accelerated nn.Conv1d and nn.ConvTranspose1d behave as PyTorch's own do."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

from mklpack.torch import accelerate, restore
from mklpack.torch._swaps.base import installed_swap
from mklpack.torch._swaps.folding import Statistics

FROZEN = pytest.mark.parametrize("frozen", [False, True], ids=["live", "frozen"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(functional.pad(x, (self.kernel_size[0] - 1, 0)))


class Masked(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(x, self.weight * (self.weight > 0), self.bias)


class Functional(nn.Conv1d):
    def forward(self, x):
        return functional.conv1d(x, self.weight, self.bias, padding=1)


class Trimmed(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x)[..., :-2]


MODULES = {
    "plain": lambda: nn.Conv1d(48, 40, 3, padding=1),
    "strided": lambda: nn.Conv1d(48, 40, 5, 3),
    "same": lambda: nn.Conv1d(48, 40, 5, padding="same", dilation=2, bias=False),
    "reflect": lambda: nn.Conv1d(48, 40, 4, padding="same", padding_mode="reflect"),
    "circular": lambda: nn.Conv1d(48, 40, 4, 2, 3, padding_mode="circular"),
    "depthwise": lambda: nn.Conv1d(48, 48, 3, padding="valid", groups=48),
    "transposed": lambda: nn.ConvTranspose1d(48, 40, 4, 2, 1, output_padding=1, groups=2),
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv1d(48, 40, 3)),
    "weight norm by taps": lambda: parametrizations.weight_norm(nn.Conv1d(48, 40, 3), dim=2),
    "weight norm of all": lambda: parametrizations.weight_norm(nn.Conv1d(48, 40, 3), dim=None),
    "transposed weight norm": lambda: parametrizations.weight_norm(nn.ConvTranspose1d(48, 40, 4, 2)),
    "hook": lambda: nn.utils.weight_norm(nn.Conv1d(48, 40, 3)),
    "transposed hook": lambda: nn.utils.weight_norm(nn.ConvTranspose1d(48, 40, 4, 2), dim=1),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Conv1d(48, 40, 3)),
    "causal subclass": lambda: Causal(48, 40, 3),
    "masked subclass": lambda: Masked(48, 40, 3),
}
EACH_MODULE = pytest.mark.parametrize("name", MODULES)


def twins(name, **options):
    """A plain module and an accelerated one, with weights that weight norm has to scale."""
    modules = []
    for _ in range(2):
        torch.manual_seed(1)
        modules.append(MODULES[name]())
        for parameter in modules[-1].parameters():
            parameter.data.mul_(1 + torch.rand_like(parameter))
    return modules[0], accelerate(modules[1], **options)


def ran_in(module):
    return installed_swap(module).ran_in


def assert_like(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())
    assert ours.stride() == theirs.stride()


@EACH_MODULE
@FROZEN
@torch.no_grad()
def test_results_and_strides(best_engine, name, frozen):
    plain, fast = twins(name, frozen=frozen)
    for x in torch.randn(2, 48, 150), torch.randn(48, 9), torch.randn(3, 20, 48).mT:
        assert_like(fast(x), plain(x))
        assert ran_in(fast) == "float32"
    assert fast.state_dict().keys() == plain.state_dict().keys()
    for ours, theirs in zip(fast.buffers(), plain.buffers(), strict=True):
        assert torch.equal(ours, theirs)  # so a parametrization ran as often


@EACH_MODULE
@FROZEN
def test_gradients_are_pytorchs(name, frozen):
    plain, fast = twins(name, frozen=frozen)
    x = torch.randn(2, 48, 30, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(m(x).relu_().square().sum(), [x, *m.parameters()]) for m in (fast, plain)
    )
    assert ran_in(fast) == ("float32" if frozen else None)
    for mine, right in zip(ours, theirs, strict=True):
        assert_like(mine, right)


ERRORS = {"float32": (0, 2e-6), "int16": (2e-5, 5e-4), "bfloat16": (5e-4, 5e-3), "int8": (3e-3, 3e-2)}


@pytest.mark.parametrize("asked", ["int16", "bfloat16", "int8"])
@pytest.mark.parametrize(
    "name", ["strided", "depthwise", "transposed weight norm", "hook", "masked subclass"]
)
def test_the_precision_is_as_reported_at_any_length_and_without_no_grad(name, asked):
    plain, fast = twins(name, precision=asked)
    installed_swap(fast).raw_input = False
    transformed = "float32" if asked == "bfloat16" else "int16"
    expected = {"strided": asked, "depthwise": "float32"}.get(name, transformed)
    for length in 8, 300:
        x = torch.randn(2, 48, length)
        with torch.no_grad():
            y, right = fast(x), plain(x)
        assert ran_in(fast) == expected and bool(installed_swap(fast).reason) == (expected != asked)
        least, most = ERRORS[expected]
        assert least <= (y - right).norm() / right.norm() < most
        if expected != "float32":
            assert torch.equal(fast(x), y) and ran_in(fast) == expected


@EACH_MODULE
@FROZEN
@torch.no_grad()
def test_weights_are_never_stale(name, frozen):
    plain, fast = twins(name, frozen=frozen)
    x = torch.randn(1, 48, 100)
    for module in plain, fast:
        module(x)
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        new = torch.randn_like(theirs)
        ours.data.copy_(new), theirs.data.copy_(new)
        assert_like(fast(x), plain(x))
        assert_like(fast.weight, plain.weight)


@pytest.mark.parametrize("kind", [Functional, Trimmed])
@torch.no_grad()
def test_other_subclasses_are_reached_as_functional_calls(kind):
    plain, x = kind(48, 40, 4), torch.randn(1, 48, 2000)
    fast = accelerate(copy.deepcopy(plain))
    assert_like(fast(x), plain(x))
    assert ran_in(fast) == "float32"


@torch.no_grad()
def test_a_global_hook_sees_weight_norm():
    plain, fast = twins("weight norm", frozen=True)
    x = torch.randn(1, 48, 30)
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: 2 * y):
        assert_like(fast(x), plain(x))


@pytest.mark.parametrize("name", ["weight norm", "hook", "transposed hook"])
@torch.no_grad()
def test_a_frozen_weight_norm_is_computed_once(name, monkeypatch):
    _, fast = twins(name, frozen=True)
    x = torch.randn(1, 48, 100)
    y = fast(x)
    monkeypatch.setattr(torch, "_weight_norm", None)
    assert torch.equal(fast(x), y)


@torch.no_grad()
def test_the_hook_of_weight_norm_can_be_copied_removed_and_restored():
    plain, fast = twins("hook", frozen=True)
    x = torch.randn(1, 48, 30)
    fast(x)
    for other in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert_like(other(x), plain(x))
        assert_like(nn.utils.remove_weight_norm(other)(x), plain(x))
        assert ran_in(other) == "float32"
    assert b"mklpack" not in pickle.dumps(restore(fast))


@torch.no_grad()
def test_others_who_change_a_normed_weight_are_heard():
    x = torch.randn(1, 48, 30)
    plain, fast = twins("hook", frozen=True)
    for module in plain, fast:
        module.register_forward_pre_hook(lambda m, _: setattr(m, "weight", 2 * m.weight))
    assert_like(fast(x), plain(x))

    plain, fast = twins("weight norm", frozen=True)
    for module in plain, fast:
        parametrize.register_parametrization(module, "weight", nn.Tanh())
    assert_like(fast(x), plain(x))


@FROZEN
@torch.no_grad()
def test_attributes_that_change_and_output_size(frozen):
    plain, fast = twins("transposed", frozen=frozen)
    x = torch.randn(2, 48, 70)
    for size in [140], [2, 40, 141]:
        assert_like(fast(x, output_size=size), plain(x, output_size=size))
    plain.stride = fast.stride = (3,)
    assert_like(fast(x), plain(x))
    assert ran_in(fast) == "float32"


@FROZEN
@torch.no_grad()
def test_what_the_engine_cannot_take_is_left(frozen):
    plain, fast = twins("plain", frozen=frozen)
    assert fast(torch.randn(0, 48, 5)).shape == (0, 40, 5)
    x = torch.randn(2, 48, 30)
    with torch.autocast("cpu"):
        assert torch.equal(fast(x), plain(x))
    for module in plain, fast:
        module.weight.data = module.weight.data.mT.contiguous().mT
    assert_like(fast(x), plain(x))
    assert torch.equal(fast.bfloat16()(x.bfloat16()), plain.bfloat16()(x.bfloat16()))


@torch.no_grad()
def test_a_call_that_would_gain_nothing_is_left_in_silence():
    plain = nn.Conv1d(128, 2, 1)
    fast, x = accelerate(copy.deepcopy(plain), precision="int16"), torch.randn(1, 128, 500)
    for _ in range(3):
        assert torch.equal(fast(x), plain(x))
        assert ran_in(fast) is None and "one tap" in installed_swap(fast).reason
    assert_like(fast(x[..., :9]), plain(x[..., :9]))
    assert ran_in(fast) == "float32"


BAD_CALLS = {
    "channels": ("plain", lambda m: m(torch.randn(1, 47, 9))),
    "axes": ("plain", lambda m: m(torch.randn(1, 1, 48, 9))),
    "dtype": ("plain", lambda m: m(torch.randn(1, 48, 9).double())),
    "a list": ("plain", lambda m: m([1.0])),
    "too short": ("depthwise", lambda m: m(torch.randn(1, 48, 2))),
    "no frames": ("transposed", lambda m: m(torch.randn(1, 48, 0))),
    "too short to reflect": ("reflect", lambda m: m(torch.randn(1, 48, 2))),
    "too short to wrap": ("circular", lambda m: m(torch.randn(1, 48, 2))),
    "output size": ("transposed", lambda m: m(torch.randn(1, 48, 9), [50])),
    "output padding": (
        "transposed",
        lambda m: (setattr(m, "output_padding", (2,)), m(torch.randn(1, 48, 9))),
    ),
    "stride": ("plain", lambda m: (setattr(m, "stride", (0,)), m(torch.randn(1, 48, 9)))),
    "groups": ("plain", lambda m: (setattr(m, "groups", 3), m(torch.randn(1, 144, 9)))),
    "bias": ("plain", lambda m: (setattr(m.bias, "data", torch.ones(3)), m(torch.randn(1, 48, 9)))),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
@FROZEN
@torch.no_grad()
def test_errors_are_pytorchs(fault, frozen):
    name, call = BAD_CALLS[fault]
    plain, fast = twins(name, frozen=frozen)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
        call(plain)
    with pytest.raises(theirs.type) as ours:
        call(fast)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    "name", ["strided", "reflect", "transposed weight norm", "weight norm by taps", "hook", "causal subclass"]
)
def test_compile_keeps_the_precision_and_the_gradient(name):
    torch.compiler.reset()
    plain, fast = twins(name, precision="int8")
    installed_swap(fast).raw_input = False
    x = torch.randn(2, 48, 20, requires_grad=True)
    y = torch.compile(fast, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(y, fast(x))
    assert_like(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, plain(x))))


@pytest.mark.parametrize("name", ["transposed", "weight norm", "causal subclass"])
@torch.no_grad()
def test_export_and_pickles(name):
    plain, fast = twins(name, frozen=True)
    x = torch.randn(2, 48, 20)
    program = torch.export.export(fast, (x,))
    assert "mklpack" not in program.graph_module.code
    assert torch.equal(program.module()(x), plain(x))
    if name != "weight norm":  # which PyTorch cannot pickle
        torch.save(fast, file := io.BytesIO())
        fast = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_like(copy.deepcopy(fast)(x), plain(x))


@pytest.mark.parametrize("name", ["depthwise", "transposed", "weight norm"])
@torch.no_grad()
def test_a_batch_norm_is_folded_in_and_followed(name):
    plain, fast = twins(name, frozen=True)
    norm = nn.BatchNorm1d(plain.out_channels).eval()
    x = torch.randn(2, 48, 70)
    for tensor in norm.running_mean, norm.running_var, norm.weight, norm.bias:
        tensor.data.uniform_(0.5, 2)
        folded = Statistics(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps)
        assert_like(installed_swap(fast).fused(x, norm=folded), norm(plain(x)))
