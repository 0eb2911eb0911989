"""Linear, norms, activations, padding, pooling and cross entropy after `accelerate`, against PyTorch."""

import copy
import io
import pickle
import re
from functools import partial

import pytest
import torch
import torchscript
from layer_twins import assert_same, ran_on_engine, twins
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mklpack.torch import accelerate
from mklpack.torch._swaps.base import installed_swap

# Each with an input that is large enough to be taken, and of sizes that fit no vector.
TRAINED = {
    "linear": (partial(nn.Linear, 259, 203), (3, 67, 259)),
    "linear without bias": (partial(nn.Linear, 531, 131, bias=False), (141, 531)),
    "batch norm of rows": (partial(nn.BatchNorm1d, 301), (443, 301)),
    "batch norm 1d": (partial(nn.BatchNorm1d, 19, momentum=None), (7, 19, 1011)),
    "batch norm 2d": (partial(nn.BatchNorm2d, 19, affine=False, momentum=0.3), (5, 19, 47, 31)),
    "batch norm 3d": (partial(nn.BatchNorm3d, 11, track_running_stats=False), (3, 11, 17, 13, 19)),
}
SIGNAL, IMAGES = (2, 21, 811), (2, 13, 37, 71)
SERVED = {
    "elu": (partial(nn.ELU, 0.7), SIGNAL),
    "gelu": (nn.GELU, SIGNAL),
    "gelu by tanh": (partial(nn.GELU, "tanh"), IMAGES),
    "silu": (nn.SiLU, SIGNAL),
    "softplus": (nn.Softplus, SIGNAL),
    "tanh": (nn.Tanh, IMAGES),
    "sigmoid": (nn.Sigmoid, SIGNAL),
    "glu of channels": (partial(nn.GLU, 1), (3, 22, 811)),
    "glu of the last axis": (nn.GLU, (3, 121, 134)),
    "reflection": (partial(nn.ReflectionPad1d, (5, 2)), SIGNAL),
    "replication": (partial(nn.ReplicationPad1d, (0, 9)), (47, 811)),
    "max pool 1d": (partial(nn.MaxPool1d, 3), (2, 21, 12503)),
    "max pool 2d": (partial(nn.MaxPool2d, 3, 2, 1), IMAGES),
    "average pool 1d": (partial(nn.AvgPool1d, 4, 2, 1), SIGNAL),
    "average pool 2d": (partial(nn.AvgPool2d, (2, 3), ceil_mode=True), IMAGES),
    "instance norm 1d": (partial(nn.InstanceNorm1d, 21, affine=True), SIGNAL),
    "instance norm 2d": (partial(nn.InstanceNorm2d, 13), IMAGES),
}
LAYERS = TRAINED | SERVED
every_layer = pytest.mark.parametrize("name", LAYERS)
trained_layers = pytest.mark.parametrize("name", TRAINED)
pytestmark = pytest.mark.usefixtures("untuned_host")


def made(name, **settings):
    make, shape = LAYERS[name]
    return *twins(make(), **settings), 2 * torch.randn(shape) + 0.5


def gradients(module, x, **options):
    y = module(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    leaves = [each for each in (x, *module.parameters()) if each.requires_grad]
    return y, *torch.autograd.grad(y, leaves, dy, **options)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@torch.no_grad()
def test_inference_agrees_with_float64(name, dtype, engine):
    ours, theirs, x = made(name, frozen=engine.backend == "mkl")
    y = ours.eval().to(dtype)(x.to(dtype))
    assert ran_on_engine(ours)
    assert_same(y, theirs.eval().double()(x.double()))


@every_layer
@torch.no_grad()
def test_threads_change_no_bit(name, on_threads):
    ours, _, x = made(name)
    x = torch.cat([x] * 9)
    assert torch.equal(on_threads(1, ours.eval(), x), on_threads(3, ours, x))


def layouts(x):
    yield x.transpose(0, 1).contiguous().transpose(0, 1)
    yield x.mT.contiguous().mT
    yield torch.cat([x, x], -1)[..., 1 : 1 + x.shape[-1]]
    yield torch.cat([x, x], 1)[:, : x.shape[1]]
    yield torch.stack([x, x], -1)[..., 0]
    yield x[:1].expand_as(x)
    yield x.movedim(1, -1).contiguous().movedim(-1, 1)
    yield x[:1].movedim(1, -1).contiguous().movedim(-1, 1)
    yield torch._neg_view(x)
    yield x[:0]


@every_layer
@torch.no_grad()
def test_any_layout_gives_pytorchs_values_and_strides(name):
    ours, theirs, x = made(name)
    for view in layouts(x):
        if len(view) or not name.startswith(("instance", "replication")):
            before = view.clone()
            assert_same(ours.eval()(view), theirs.eval()(view))
            assert torch.equal(view, before)


@every_layer
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_a_nan_goes_where_pytorchs_does(name, training):
    ours, theirs, x = made(name)
    x.view(-1)[[0, 1, 4097, -1]] = torch.nan
    assert_same(ours.train(training)(x), theirs.train(training)(x))


@trained_layers
@pytest.mark.parametrize("training", [False, True])
def test_gradients_and_running_statistics_agree_with_float64(name, training, engine):
    ours, theirs, x = made(name, frozen=engine.backend == "mkl")
    ours.train(training), theirs.train(training).double()
    for each in (x, x.movedim(1, -1).contiguous().movedim(-1, 1) * 3):
        each.requires_grad_()
        assert_same(gradients(ours, each), gradients(theirs, each.double()))
        assert ran_on_engine(ours)
    assert_same(list(ours.buffers()), list(theirs.buffers()))


@trained_layers
@pytest.mark.parametrize("still", ["input", "weight", "bias"])
def test_what_needs_no_gradient_gets_none(name, still):
    ours, theirs, x = made(name)
    for module in (ours, theirs):
        for key, parameter in module.named_parameters():
            parameter.requires_grad_(key != still)
    x.requires_grad_(still != "input" or not list(ours.parameters()))
    assert_same(gradients(ours, x), gradients(theirs, x))


@trained_layers
@pytest.mark.parametrize("training", [False, True])
def test_second_derivatives_and_batched_gradients(name, training):
    ours, theirs, x = made(name)
    x = x.double().requires_grad_()
    found = []
    for module in (ours.double().train(training), theirs.double().train(training)):
        first = torch.autograd.grad(module(x).sin().sum(), [x, *module.parameters()], create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), [x, *module.parameters()])
        y = module(x)
        batched = torch.autograd.grad(y, x, torch.stack([y.cos(), y.sin()]).detach(), is_grads_batched=True)
        found.append([*second, *batched])
    assert ran_on_engine(ours)
    assert_same(*found)


@trained_layers
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_changes_to_the_output(name, reentrant):
    ours, theirs, x = made(name)
    x.requires_grad_()
    found = []
    for module in (ours, theirs):
        x.grad = None
        checkpoint(lambda x, module=module: module(x).relu_(), x, use_reentrant=reentrant).sum().backward()
        found.append([x.grad, *(each.grad for each in module.parameters()), *module.buffers()])
    assert_same(*found, tolerance=1e-3)


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize("frozen", [False, True])
def test_layers_without_a_backward_pass_still_give_gradients(name, frozen):
    ours, theirs, x = made(name, frozen=frozen)
    x.requires_grad_()
    assert_same(gradients(ours, x), gradients(theirs, x))
    assert ran_on_engine(ours) == (frozen and name not in ("tanh", "sigmoid"))


@every_layer
def test_a_wrong_call_gets_pytorchs_answer(name):
    ours, theirs, x = made(name)
    wrong = [x.flatten(), x[None, None, None], x[..., :-1], x[:, :-1], x.double(), x.long(), x.numpy(), None]
    for each in [*wrong, x.bfloat16(), x.to_sparse()]:
        outcomes = []
        for module in (ours, theirs):
            try:
                with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
                    patch.setattr("warnings.warn", lambda *_, **__: None)
                    outcomes.append(module(each).to_dense())
            except Exception as error:
                outcomes.append(repr(error))
        if isinstance(outcomes[1], str):
            assert outcomes[0] == outcomes[1]
        else:
            assert_same(*outcomes)
    assert_same(list(ours.buffers()), list(theirs.buffers()))


@every_layer
@torch.no_grad()
def test_pytorchs_tools_see_a_plain_module(name):
    ours, theirs, x = made(name, frozen=True)
    ours.eval(), theirs.eval()
    assert type(ours) is type(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    seen = []
    ours.register_forward_hook(lambda _, inputs, y: seen.append((inputs[0], y)))
    y = ours(x)
    assert seen[0][0] is x
    assert seen[0][1] is y
    ours._forward_hooks.clear()

    right = theirs(x)
    assert torch.equal(torchscript.trace(ours, x, check_trace=False)(x), right)
    assert torch.equal(torchscript.script(ours)(x), right)
    assert torch.equal(torch.compile(ours, backend="eager", fullgraph=True)(x), right)
    torch.compiler.reset()
    with torch.autocast("cpu"):
        assert torch.equal(ours(x), theirs(x))
    with FlopCounterMode(display=False):
        assert torch.equal(ours(x), right)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(other(x), y)
        assert ran_on_engine(other)


@pytest.mark.parametrize("name", ["linear", "batch norm 2d", "elu", "max pool 2d", "instance norm 1d"])
def test_an_export_holds_only_pytorchs_operators(name):
    ours, theirs, x = made(name, frozen=True)
    program = torch.export.export(ours.eval(), (x,))
    assert "mklpack" not in str(program.graph)
    assert torch.equal(program.module()(x), theirs.eval()(x))
    torch.export.save(program, io.BytesIO())


@pytest.mark.parametrize("name", ["linear", "batch norm 1d", "instance norm 1d"])
@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_no_weight_goes_stale(name, frozen):
    ours, theirs, x = made(name, frozen=frozen)
    ours.eval()(x)
    for module in (ours, theirs.eval()):
        for tensor in module.state_dict().values():
            tensor.data.mul_(2)
    assert_same(ours(x), theirs(x))


@pytest.mark.parametrize("name", ["linear", "batch norm 1d", "instance norm 1d"])
@torch.no_grad()
def test_a_weight_whose_storage_has_gone_does_not_crash(name):
    ours, _, x = made(name)
    storage = torch.ones(ours.weight.numel() + 16)
    ours.weight.data = storage[16:].view_as(ours.weight)
    storage.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        ours.eval()(x)


# ---- Linear


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 8, 9, 17, 140])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_on_any_number_of_rows(rows, frozen, native, threads):
    ours, theirs = twins(nn.Linear(1031, 533), frozen=frozen)
    x = torch.randn(rows, 1031, requires_grad=True)
    assert_same(gradients(ours, x), gradients(theirs.double(), x.double()))
    with torch.no_grad():
        assert_same(ours(x), theirs(x.double()))
    assert ran_on_engine(ours)


@pytest.mark.parametrize(("precision", "error"), [("int16", 3e-4), ("bfloat16", 1e-2), ("int8", 3e-2)])
def test_a_narrowed_linear_keeps_its_precision_with_gradients(precision, error, best_engine):
    ours, theirs = twins(nn.Linear(300, 200), precision=precision)
    installed_swap(ours).raw_input = False
    x = torch.randn(5, 300, requires_grad=True)
    (y, *found), (right, *expected) = gradients(ours, x), gradients(theirs, x)
    assert 1e-6 < (y - right).norm() / right.norm() < error
    assert_same(found, expected)
    with torch.no_grad():
        assert torch.equal(ours(x), y)


@pytest.mark.parametrize("precision", [None, "int16"])
@torch.no_grad()
def test_a_narrow_linear_is_left_to_pytorch(precision):
    ours, theirs = twins(nn.Linear(128, 2), frozen=True, precision=precision)
    x = torch.randn(1000, 128)
    assert torch.equal(ours(x), theirs(x))


def test_a_linear_keeps_only_what_pytorchs_keeps():
    ours, _, x = made("linear")
    ours.requires_grad_(False)
    h = x.requires_grad_() * 2
    y = ours(h)
    h.zero_()
    y.sum().backward()
    assert_same(x.grad, 2 * ours.weight.sum(0).expand_as(x), tolerance=1e-4)

    y = ours.requires_grad_()(h := x * 2)
    h.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "change", [parametrizations.spectral_norm, partial(prune.l1_unstructured, amount=0.3)]
)
def test_a_computed_weight_is_computed_once_a_call(change, frozen, rows):
    theirs = nn.Linear(259, 203)
    ours = copy.deepcopy(theirs)
    for module in (ours, theirs):
        torch.manual_seed(0)
        change(module, name="weight")
    accelerate(ours, frozen=frozen)
    x = torch.randn(rows, 259)
    for _ in range(2):
        assert_same(gradients(ours, x), gradients(theirs, x))
    assert_same(list(ours.buffers()), list(theirs.buffers()))


# ---- Batch norm


def test_batch_norm_keeps_pytorchs_refusals():
    ours, _ = twins(nn.BatchNorm1d(140000))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ours(torch.randn(1, 140000))
    with torch.inference_mode():
        ours, _ = twins(nn.BatchNorm1d(300))
    with torch.no_grad(), pytest.raises(RuntimeError, match=re.escape("Inplace update to inference tensor")):
        ours(torch.randn(300, 300))


@pytest.mark.parametrize("make", [nn.BatchNorm1d, nn.InstanceNorm1d])
@torch.no_grad()
def test_norms_of_values_far_from_zero(make, native):
    ours, theirs = twins(make(6))
    x = torch.randn(3, 6, 5001) + 1e4
    assert_same(ours(x), theirs.double()(x.double()))
    assert ran_on_engine(ours)


# ---- Activations and pooling


@pytest.mark.parametrize("make", [partial(nn.ELU, inplace=True), partial(nn.SiLU, inplace=True)])
def test_an_activation_in_place_changes_its_input_and_autograd_hears_of_it(make):
    ours, theirs = twins(make())
    for part in (lambda x: x, lambda x: x.mT, lambda x: x[..., 3:-3], lambda x: x[..., ::2]):
        x = torch.randn(SIGNAL)
        other, kept = x.clone(), torch.ones_like(x, requires_grad=True) * x
        view = part(x)
        assert ours(view) is view
        theirs(part(other))
        assert_same(x, other)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            kept.sum().backward()
    with torch.inference_mode():
        x = torch.randn(SIGNAL)
    for wrong in (x, torch.randn(811).expand(SIGNAL), torch.randn(SIGNAL, requires_grad=True)):
        with pytest.raises(RuntimeError, match=r"(?i)in-?place|single memory location"):
            ours(wrong)


@torch.no_grad()
def test_pooling_with_any_window(native):
    draw, taken = torch.Generator().manual_seed(0), 0

    def below(limit, count):
        return tuple(torch.randint(limit, (count,), generator=draw).tolist())

    for case in range(80):
        axes, is_max = 1 + case % 2, case // 2 % 2
        taps = tuple(1 + each for each in below(5, axes))
        options = {
            "stride": tuple(1 + each for each in below(4, axes)),
            "padding": tuple(each % (size // 2 + 1) for each, size in zip(below(3, axes), taps, strict=True)),
            "ceil_mode": bool(*below(2, 1)),
        }
        if is_max:
            options["dilation"] = tuple(1 + each for each in below(3, axes))
        else:
            options["count_include_pad"] = bool(*below(2, 1))
        ours, theirs = twins(getattr(nn, f"{'Max' if is_max else 'Avg'}Pool{axes}d")(taps, **options))
        shape = (
            (2, 3 + 57 * is_max, 4500 + case)
            if axes == 1
            else (2 + 30 * (case % 3 == 0), 32 + case % 23, 13 + case % 3, 40 + case)
        )
        x = torch.randn(shape) - 3
        x.view(-1)[::997], x.view(-1)[5::991], x.view(-1)[9::983] = torch.nan, -torch.inf, torch.inf
        if axes == 2 and case % 3 == 0:
            x = x.contiguous(memory_format=torch.channels_last)
        assert_same(ours(x), theirs(x))
        taken += ran_on_engine(ours)
    assert taken > 40


@pytest.mark.parametrize(
    "module",
    [
        nn.MaxPool2d(2, return_indices=True),
        nn.AvgPool2d(2, divisor_override=3),
        nn.Softplus(2.0),
        nn.Softplus(threshold=1.0),
        nn.InstanceNorm2d(13, track_running_stats=True),
    ],
    ids=str,
)
@torch.no_grad()
def test_options_that_the_engine_lacks_are_pytorchs(module):
    ours, theirs = twins(module)
    x = torch.randn(IMAGES)
    assert_same(ours(x), theirs(x), tolerance=0)


@pytest.mark.parametrize(
    "module", [nn.ReflectionPad1d(811), nn.MaxPool1d(3, padding=2), nn.MaxPool1d(900), nn.GLU(1)], ids=str
)
@torch.no_grad()
def test_wrong_options_get_pytorchs_error(module):
    ours, theirs = twins(module)
    with pytest.raises(RuntimeError) as expected:
        theirs(torch.randn(SIGNAL))
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
        ours(torch.randn(SIGNAL))


# ---- Cross entropy


def scores_and_targets(dtype=torch.float32):
    scores, targets = 5 * torch.randn(141, 1003, dtype=dtype), torch.randint(1003, (141,))
    scores[3] += 1e4
    scores[4, :500], targets[4], targets[::7] = -torch.inf, 700, -100
    return scores.requires_grad_(), targets


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cross_entropy_agrees_with_float64(reduction, dtype, native, threads):
    ours, theirs = twins(nn.CrossEntropyLoss(reduction=reduction))
    scores, targets = scores_and_targets(dtype)
    found = []
    for module, x in ((ours, scores * 1), (theirs, scores.double() * 1)):
        loss = module(x, targets)
        x.detach().zero_()  # PyTorch does not keep the scores
        found.append([loss, *torch.autograd.grad(loss.square().sum(), scores)])
    assert ran_on_engine(ours)
    assert_same(*found)
    with torch.no_grad():
        assert torch.equal(ours(scores, targets), found[0][0])


def test_cross_entropy_has_second_derivatives():
    scores, targets = scores_and_targets(torch.float64)
    found = []
    for module in twins(nn.CrossEntropyLoss()):
        (first,) = torch.autograd.grad(module(scores, targets).square(), scores, create_graph=True)
        found.append([first, *torch.autograd.grad(first.sin().square().sum(), scores)])
    assert_same(*found)


def test_cross_entropy_at_its_edges():
    ours, theirs = twins(nn.CrossEntropyLoss())
    scores, targets = scores_and_targets()
    for wrong in (1003, -1):
        with pytest.raises(IndexError, match="out of bounds"):
            ours(scores, torch.full_like(targets, wrong))
    assert ours(scores, torch.full_like(targets, -100)).isnan()
    shares = torch.rand_like(scores).softmax(1)
    assert torch.equal(ours(scores, shares), theirs(scores, shares))
    for options in ({"label_smoothing": 0.1}, {"weight": torch.rand(1003)}):
        ours, theirs = twins(nn.CrossEntropyLoss(**options))
        assert torch.equal(ours(scores, targets), theirs(scores, targets))
    ours, theirs = twins(nn.CrossEntropyLoss(reduction="none"))
    with torch.no_grad():
        scores[1, 5], scores[2, 5], scores[5] = torch.nan, torch.inf, -torch.inf
    assert_same(ours(scores, targets), theirs(scores, targets))
