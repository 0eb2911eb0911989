"""What must hold of any accelerated module, asked of one of each kind."""

import contextlib
import copy
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_twins import agree, gradients, leaves, loss, twins

from mklpack.torch import accelerate, restore
from mklpack.torch._swaps.base import installed_swap

pytestmark = pytest.mark.usefixtures("untuned_host")

# Each has an input that is large enough for the engine to take.
KINDS = {
    "GRU": (lambda: nn.GRU(64, 64), (9, 2, 64)),
    "cell": (lambda: nn.LSTMCell(64, 64), (9, 64)),
    "Linear": (lambda: nn.Linear(256, 256), (64, 256)),
    "Conv1d": (lambda: nn.Conv1d(32, 64, 5), (1, 32, 300)),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(64, 32, 4, 2), (1, 64, 200)),
    "weight norm": (lambda: weight_norm(nn.Conv1d(32, 64, 5)), (1, 32, 300)),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(64), (4, 64, 300)),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(64, affine=True), (4, 64, 300)),
    "Linear and norm": (lambda: nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ELU()), (64, 256)),
    "Conv1d and norm": (
        lambda: nn.Sequential(nn.Conv1d(32, 64, 5), nn.BatchNorm1d(64), nn.ELU()),
        (1, 32, 300),
    ),
    "Conv2d and norm": (
        lambda: nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ELU()),
        (1, 8, 64, 64),
    ),
}


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def case(request):
    """A module in evaluation mode, and its input."""
    make, shape = request.param
    torch.manual_seed(0)
    return make().eval(), torch.randn(shape)


def tensors_of(module):
    return [each for each in (*module.parameters(), *module.buffers()) if each.is_floating_point()]


def engine_ran(module):
    return any(swap.ran_in for part in module.modules() if (swap := installed_swap(part)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_data_to_any_tensor_is_seen(case, mode):
    module, x = case
    with mode():
        ours, theirs = twins(copy.deepcopy(module), frozen=True)
        for pair in zip(tensors_of(ours), tensors_of(theirs), strict=True):
            for _ in range(5):  # the first calls of a pack compare every value
                ours(x)
            for tensor in pair:
                tensor.data.mul_(1.5).add_(0.01)
            agree(ours(x), theirs(x), 1e-4)
    assert engine_ran(ours)


def test_forgetting_no_grad_keeps_the_precision_and_gives_gradients(case):
    module, x = case
    ours, theirs = twins(module, precision="bfloat16")
    swaps = [swap for part in ours.modules() if (swap := installed_swap(part)) and swap.precision]
    with torch.no_grad():
        ours(x)
    precisions = [swap.ran_in for swap in swaps]
    agree(gradients(ours, x), gradients(theirs, x), 5e-2)
    assert [swap.ran_in for swap in swaps] == precisions


@pytest.mark.parametrize("frozen", [False, True])
def test_enable_grad_inside_inference_mode(case, frozen):
    module, x = case
    ours, theirs = twins(module, frozen=frozen)
    with torch.inference_mode(), torch.enable_grad():
        y = ours(x * 1)
    agree(y, theirs(x))


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_with_a_flop_counter_on_one_pass(case, counted):
    def counter(name):
        return FlopCounterMode(display=False) if name == counted else contextlib.nullcontext()

    module, x = case
    ours, theirs = twins(module, frozen=True)
    with counter("forward"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mklpack leaves .* dispatch mode")
        total = loss(checkpoint(ours, x, use_reentrant=False))
    with counter("backward"):
        total.backward()
    agree([parameter.grad for parameter in ours.parameters()], gradients(theirs, x), 1e-3)


def by_dict(module):
    clone = object.__new__(type(module))
    clone.__dict__ = copy.deepcopy(module.__dict__)
    return clone


@pytest.mark.parametrize("clone", [copy.deepcopy, by_dict, lambda module: pickle.loads(pickle.dumps(module))])
@torch.no_grad()
def test_a_copy_has_its_own_weights(case, clone):
    module, x = case
    if hasattr(module, "parametrizations") and clone not in (copy.deepcopy, by_dict):
        pytest.skip("PyTorch does not pickle a parametrized module")
    ours, theirs = twins(module, frozen=True)
    ours(x)
    other = clone(ours)
    for tensor in tensors_of(ours):
        tensor.fill_(1)
    agree(other(x), theirs(x))
    assert engine_ran(other) or clone is by_dict


@torch.no_grad()
def test_a_patch_on_the_class_is_called(case, monkeypatch):
    module, x = case
    module = accelerate(module, frozen=True)
    module(x)
    for cls in {type(part) for part in module.modules() if not list(part.children())}:
        calls, forward = [], cls.forward
        with monkeypatch.context() as patch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "mklpack leaves .* to PyTorch", UserWarning)
            patch.setattr(cls, "forward", lambda *arguments, f=forward, c=calls: c.append(1) or f(*arguments))
            module(x)
        assert calls or cls.__name__ == "_WeightNorm"


@torch.no_grad()
def test_a_weight_whose_storage_was_freed_raises(case):
    module, x = case
    module = accelerate(module, frozen=True)
    weight = next(module.parameters())
    weight.data = torch.rand(16 + weight.numel())[16:].view_as(weight)
    module(x)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"storage|not allocated"):
        module(x)


@pytest.mark.parametrize("precision", [None, "int16"])
@torch.no_grad()
def test_like_modules_are_compiled_once(case, precision):
    module, x = case
    if isinstance(module, nn.RNNBase) or hasattr(module, "parametrizations"):
        pytest.skip("PyTorch breaks the graph, or gives each module a class of its own")
    torch.compiler.reset()
    graphs = []
    call = torch.compile(
        lambda block: block(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for block in accelerate(nn.ModuleList(copy.deepcopy(module) for _ in range(3)), precision=precision):
        agree(call(block), module(x), 1e-3)
    assert len(graphs) == 1


@torch.no_grad()
def test_restore_gives_pytorchs_bits_and_frees_the_swaps(case):
    module, x = case
    ours, theirs = twins(module, precision="int8")
    ours(x)
    swaps = list(map(weakref.ref, filter(None, map(installed_swap, ours.modules()))))
    restore(ours)
    assert all(map(torch.equal, leaves(ours(x)), leaves(theirs(x))))
    assert [vars(part).keys() for part in ours.modules()] == [vars(part).keys() for part in theirs.modules()]
    assert not any(swap() for swap in swaps)


@pytest.mark.parametrize("kind", ["cell", "Linear", "Conv1d", "ConvTranspose1d"])
@torch.no_grad()
def test_one_graph_calls_the_engine_at_any_length(kind):
    make, shape = KINDS[kind]
    ours, theirs = twins(make(), precision="int16", raw_features=False)
    torch.compiler.reset()
    graphs = []
    call = torch.compile(
        lambda x: ours(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    axis = 2 if len(shape) == 3 else 0
    for length in 300, 9, 2000:
        x = torch.randn(*shape[:axis], length, *shape[axis + 1 :])
        torch._dynamo.mark_dynamic(x, axis)
        agree(call(x), theirs(x), 1e-3)
    assert len(graphs) == 1 and engine_ran(ours)
