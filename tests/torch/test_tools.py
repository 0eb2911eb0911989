"""An accelerated model under PyTorch's compilers, exporters and transforms; and what stays PyTorch's."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchscript
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_twins import Decoder, Tagger, agree, gradients, twins
from versions import RECENT_TORCH

import mklpack.torch
from mklpack.torch import accelerate

LEFT_TO_THE_TOOL = pytest.mark.filterwarnings("ignore:mklpack leaves .* Only calls outside that:UserWarning")
X = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))


def messages(caught):
    return [str(warning.message) for warning in caught if str(warning.message).startswith("mklpack")]


class OwnModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = mklpack.torch.GRU(3, 5)

    def forward(self, x):
        return self.rnn(x, lengths=[4, 2])[0]


class Doubled(nn.GRU):
    def forward(self, x):
        return 2 * super().forward(x)[0]


class Wrapped(nn.GRU):
    @functools.wraps(nn.GRU.forward)
    def forward(self, x):
        return 2 * super().forward(x)[0]


class Damped(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return super().permute_hidden(hx, permutation) / 2


UNSERVED = {
    "own permute_hidden": (lambda: Damped(3, 5), "own permute_hidden"),
    "own forward": (lambda: Doubled(3, 5), "own forward"),
    "forward that passes for PyTorch's": (lambda: Wrapped(3, 5), "own forward"),
    "bfloat16": (lambda: nn.GRU(3, 5).bfloat16(), "bfloat16"),
    "scripted": (
        lambda: torchscript.script(nn.Sequential(Tagger(nn.GRU), nn.Linear(2, 3), Tagger())),
        "TorchScript",
    ),
    "traced and inlined": (lambda: torchscript.freeze(torchscript.trace(Tagger().eval(), X)), "TorchScript"),
    "quantised": (lambda: torch.ao.quantization.quantize_dynamic(Tagger(), {nn.LSTM}), "quantised"),
    "nothing to swap": (nn.Identity, "no layer"),
}


@pytest.mark.parametrize("name", UNSERVED)
def test_what_cannot_be_served_stays_with_pytorch_after_one_warning(name):
    make, cause = UNSERVED[name]
    model, x = make(), X.bfloat16() if name == "bfloat16" else X
    want = model(x)
    with pytest.warns(UserWarning, match=f"mklpack leaves .*{cause}") as caught:
        accelerate(model)
        for _ in range(2):
            agree(model(x), want)
    assert len(messages(caught)) == 1


def test_a_function_mode_sees_the_call_and_a_default_device_does_not_hold_it_back():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return (2 * result[0], result[1]) if function is torch.gru else result

    ours, theirs = twins(nn.GRU(3, 5))
    with torch.device("cpu"):
        want = 2 * ours(X)[0]
    with Doubling(), pytest.warns(UserWarning, match="TorchFunctionMode"):
        agree([ours(X)[0], theirs(X)[0]], [want, want])


def test_a_class_that_gains_its_own_forward():
    ours, theirs = twins(nn.GRU(3, 5))
    ours.__class__ = Doubled
    with pytest.warns(UserWarning, match="it has its own forward"):
        agree(ours(X), 2 * theirs(X)[0])


@pytest.mark.parametrize("first", ["patch", "accelerate"])
@pytest.mark.parametrize(
    ("cls", "name"), [(nn.GRU, "forward"), (nn.RNNBase, "permute_hidden"), (nn.Linear, "forward")]
)
def test_a_method_that_is_patched_on_the_class_is_called(monkeypatch, first, cls, name):
    original, calls = getattr(cls, name), []

    @functools.wraps(original)
    def patched(*arguments):
        calls.append(name)
        return original(*arguments)

    module = nn.Linear(3, 64) if cls is nn.Linear else nn.GRU(3, 5)
    arguments = (X,) if cls is nn.Linear else (X, torch.ones(1, 2, 5))
    if first == "accelerate":
        accelerate(module, precision="int16")(*arguments)
    calls.clear()
    monkeypatch.setattr(cls, name, patched)
    with pytest.warns(UserWarning, match=f"its own {name}"):
        accelerate(module, precision="int16")(*arguments) if first == "patch" else module(*arguments)
    assert name in calls


MODES = {
    "FLOP counter": lambda: FlopCounterMode(display=False),
    "dual level": torch.autograd.forward_ad.dual_level,
    "autocast": lambda: torch.autocast("cpu"),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_mode_on_another_thread_changes_nothing(mode):
    model = accelerate(Tagger(), precision="int8")
    want = model(X)
    with ThreadPoolExecutor(1) as pool, mode():
        agree(pool.submit(model, X).result(), want, 0)


def test_modes_that_overlapped_on_two_threads_leave_nothing_behind(monkeypatch):
    # PyTorch's own flag for all threads stays set after this.
    for flag in ("_is_in_torch_dispatch_mode", "_is_in_non_infra_torch_dispatch_mode"):
        monkeypatch.setattr(torch.utils._python_dispatch, flag, False)
    monkeypatch.setattr(
        torch.utils._python_dispatch, "_is_in_any_mode_without_ignore_compile_internals", False, raising=False
    )
    model = accelerate(Tagger(), precision="int8")
    want, first, second = model(X), TorchDispatchMode(), TorchDispatchMode()
    with ThreadPoolExecutor(1) as pool:
        with first:
            pool.submit(second.__enter__).result()
        pool.submit(second.__exit__, None, None, None).result()
    agree(model(X), want, 0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("make", [Tagger, Decoder, OwnModule])
def test_enable_grad_inside_inference_mode(make, frozen):
    ours, theirs = twins(make(), frozen=frozen)
    with torch.no_grad():
        want = theirs(X)
    with torch.inference_mode(), torch.enable_grad():
        agree(ours(X * 1), want)


@pytest.mark.parametrize("counted", ["forward", "backward", "both"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("make", [Tagger, Decoder, OwnModule])
@LEFT_TO_THE_TOOL
def test_a_checkpoint_with_a_flop_counter_on_one_pass(make, frozen, counted):
    def counter(name):
        return FlopCounterMode(display=False) if counted in (name, "both") else contextlib.nullcontext()

    ours, theirs = twins(make(), frozen=frozen)
    with counter("forward"):
        y = checkpoint(ours, X, use_reentrant=False)
    uncounted = checkpoint(ours, X, use_reentrant=False)
    with counter("backward"):
        (y + uncounted).sum().backward()
    (2 * theirs(X)).sum().backward()
    agree(*([parameter.grad for parameter in model.parameters()] for model in (ours, theirs)))


def test_a_module_may_leave_the_cpu_and_return(packs):
    module = accelerate(nn.LSTM(3, 5), frozen=True).to("meta")
    with pytest.warns(UserWarning, match="on meta") as caught:
        for _ in range(2):
            assert module(X.to("meta"))[0].is_meta
    assert len(messages(caught)) == 1
    module.to_empty(device="cpu").reset_parameters()
    module(X)
    assert len(packs) == 1


def test_an_empty_batch():
    for ours, theirs in (twins(Tagger()), twins(Decoder())):
        agree(ours(X[:, :0]), theirs(X[:, :0]))


def with_tangent(model, x):
    with torch.autograd.forward_ad.dual_level():
        y = model(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
        return torch.autograd.forward_ad.unpack_dual(y).tangent


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return torch.tensor(counter.get_total_flops())


def compiled_whole(model, x):
    with torch._dynamo.config.patch(allow_rnn=True):
        return gradients(torch.compile(model, backend="eager", fullgraph=True), x)


def exported(model, x, strict):
    return torch.export.export(model, (torch.zeros_like(x),), strict=strict).module()(x)


TOOLS = {
    "trace": lambda model, x: torchscript.trace(model, torch.zeros_like(x), check_trace=False)(x),
    "export": functools.partial(exported, strict=False),
    "strict export": functools.partial(exported, strict=True),
    "fullgraph": compiled_whole,
    "func": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
    "make_fx": lambda model, x: make_fx(model)(torch.zeros_like(x))(x),
    "tangent": with_tangent,
    "flops": flops,
    "autocast": lambda model, x: torch.autocast("cpu")(model)(x),
    "quantize_dynamic": lambda model, x: torch.ao.quantization.quantize_dynamic(model)(x),
}


@pytest.mark.parametrize("name", TOOLS)
@pytest.mark.parametrize(
    ("make", "options"),
    [(lambda: Tagger(nn.GRU), {}), (Decoder, {"precision": "int8"})],
    ids=["gru", "int8 cell"],
)
@LEFT_TO_THE_TOOL
@pytest.mark.filterwarnings("ignore:Iterating over a tensor:torch.jit.TracerWarning")
def test_tools_get_pytorchs_own_operators(name, make, options):
    ours, theirs = twins(make(), **options)
    tolerance = 1e-2 if options and name == "fullgraph" else 1e-5  # a compiled graph keeps a precision
    agree(TOOLS[name](ours, X[:2]), TOOLS[name](theirs, X[:2]), tolerance)


@pytest.mark.parametrize("name", ["export", "strict export", "fullgraph", "trace"])
@pytest.mark.parametrize(
    "make", [lambda: nn.GRUCell(3, 5), lambda: nn.Sequential(nn.Linear(3, 5), nn.ReLU())]
)
@LEFT_TO_THE_TOOL
def test_tools_take_a_module_that_is_itself_swapped(name, make):
    if name == "strict export" and not RECENT_TORCH:
        pytest.skip("an older PyTorch takes the outermost `forward` for a method of its module")
    ours, theirs = twins(make(), frozen=True)
    agree(TOOLS[name](ours, X[0]), TOOLS[name](theirs, X[0]))


def test_torchscript_gets_plain_modules():
    ours, theirs = twins(Tagger(), precision="int8")
    with pytest.warns(UserWarning, match="TorchScript cannot call mklpack"):
        agree(torchscript.script(ours)(X), theirs(X))


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), torch.fx.symbolic_trace])
def test_compile_and_fx_still_call_mklpack(engine_only, wrap):
    ours, theirs = twins(Tagger())
    agree(gradients(wrap(ours), X), gradients(theirs, X))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_compile_keeps_a_precision_and_gives_the_same_gradients(cell):
    model = accelerate(Decoder(cell), precision="int8")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        agree(compiled(X[:2]), model(X[:2]), 0)
    agree(compiled(X[:2]), model(X[:2]), 0)
    agree(gradients(compiled, X[:2]), gradients(model, X[:2]))


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}], ids=str)
@torch.no_grad()
def test_like_blocks_are_compiled_once(options):
    torch.compiler.reset()
    blocks = accelerate(nn.ModuleList(Decoder() for _ in range(12)), **options)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in blocks:
        agree(torch.compile(block, backend=backend, fullgraph=True)(X[:1]), block(X[:1]))
    assert len(graphs) == 1
