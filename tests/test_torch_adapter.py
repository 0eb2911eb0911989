"""An accelerated model against an untouched copy of itself."""

import copy
import functools
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence
from torch.utils.checkpoint import checkpoint

import mklpack as mp
from mklpack.torch import accelerate

pytestmark = pytest.mark.filterwarnings("error:mklpack leaves", "ignore:LSTM with projections")

MODULES = {
    "tanh": lambda **k: nn.RNN(3, 5, **k),
    "relu": lambda **k: nn.RNN(3, 5, 2, nonlinearity="relu", bias=False, **k),
    "gru": lambda **k: nn.GRU(3, 5, 2, bidirectional=True, **k),
    "lstm": lambda **k: nn.LSTM(3, 5, **k),
    "projected": lambda **k: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2, **k),
}


class Tagger(nn.Module):
    def __init__(self, cls=nn.LSTM, **options):
        super().__init__()
        self.embed = nn.Linear(3, 4)
        self.rnn = cls(4, 5, 2, **options)
        self.head = nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])


class Initialised(nn.GRU):
    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def packs(monkeypatch):
    """The LSTMs that mklpack packs during a test."""
    made, restore = [], mp.LSTM._adopt

    def record(layer, *args):
        restore(layer, *args)
        made.append(layer)

    monkeypatch.setattr(mp.LSTM, "_adopt", record)
    return made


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


def gradients(module, *inputs, pick=lambda outputs: outputs):
    sources = [t for t in (*leaves(inputs), *module.parameters()) if t.requires_grad]
    return torch.autograd.grad(loss(pick(module(*inputs))), sources)


def random_state(module, x):
    parts = [torch.randn_like(part).requires_grad_() for part in leaves(module(x)[1])]
    return tuple(parts) if len(parts) == 2 else parts[0]


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("layout", ["time_first", "batch_first", "unbatched", "sorted", "unsorted"])
def test_outputs_and_gradients(engine, kind, layout):
    ours, theirs = twins(MODULES[kind](batch_first=layout in ("batch_first", "unsorted")))
    x = torch.randn(4, 3) if layout == "unbatched" else torch.randn(4, 4, 3).transpose(0, 1)
    if layout.endswith("sorted"):
        lengths = [4, 3, 3, 1] if layout == "sorted" else [2, 4, 1, 3]
        x = pack_padded_sequence(x, lengths, enforce_sorted=layout == "sorted")
    leaves(x)[0].requires_grad_()
    for inputs in [(x,), (x, random_state(theirs, x))]:
        agree(ours(*inputs), theirs(*inputs))
        agree(gradients(ours, *inputs), gradients(theirs, *inputs))
        with torch.inference_mode():
            agree(ours(*inputs), theirs(*inputs))


def test_packed_output_keeps_its_indices():
    ours, theirs = twins(nn.GRU(3, 5))
    x = pack_sequence([torch.randn(n, 3) for n in (2, 5, 3)], enforce_sorted=False)
    for got, want in zip(ours(x)[0][1:], theirs(x)[0][1:], strict=True):
        assert torch.equal(got, want)


def test_float64_against_finite_differences(engine):
    module = accelerate(nn.LSTM(2, 3, bidirectional=True, dtype=torch.float64))
    names = [name for name, _ in module.named_parameters()]

    def run(x, h, c, *weights):
        weights = dict(zip(names, weights, strict=True))
        return tuple(leaves(torch.func.functional_call(module, weights, (x, (h, c)))))

    x, h, c = (torch.randn(2, 2, n, dtype=torch.float64, requires_grad=True) for n in (2, 3, 3))
    assert torch.autograd.gradcheck(run, (x, h, c, *module.parameters()), fast_mode=True)


@pytest.mark.parametrize(
    "pick", [lambda o: o[0].sum(), lambda o: o[1][0], lambda o: o[1][1]], ids=list("yhc")
)
@pytest.mark.parametrize("fixed", [(), ("weight_ih_l0",), ("weight_ih_l0", "weight_hh_l0")])
def test_gradients_of_some_outputs_and_some_weights(engine, pick, fixed):
    module = nn.LSTM(3, 5, bias=False)
    for name in fixed:
        getattr(module, name).requires_grad_(False)
    ours, theirs = twins(module)
    x = torch.randn(4, 2, 3, requires_grad=bool(fixed))
    agree(gradients(ours, x, pick=pick), gradients(theirs, x, pick=pick))


def test_the_model_keeps_its_parts(packs):
    model = Tagger()
    rnn, parameters, keys, seen = model.rnn, list(model.parameters()), list(model.state_dict()), []
    rnn.register_forward_pre_hook(lambda *_: seen.append("before"))
    rnn.register_forward_hook(lambda *_: seen.append("after"))
    rnn.weight_hh_l0.register_hook(lambda _: seen.append("gradient"))
    assert accelerate(accelerate(model)) is model
    model(torch.randn(4, 2, 3)).sum().backward()
    assert len(packs) == 1
    assert seen == ["before", "after", "gradient"]
    rnn.flatten_parameters()
    assert model.rnn is rnn
    assert isinstance(rnn, nn.LSTM)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize(
    "optimiser",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, foreach=True),
        lambda p: torch.optim.SGD(p, 0.1, fused=True),
        lambda p: torch.optim.AdamW(p, 0.05, fused=True),
    ],
)
def test_training_follows_pytorch(engine, optimiser):
    models = twins(Tagger().double())
    batches = torch.randn(3, 2, 4, 2, 3, dtype=torch.float64)
    for model in models:
        step = optimiser(model.parameters())
        for batch in batches:
            step.zero_grad()
            for x in batch:
                loss(model(x)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            step.step()
    agree(*(list(model.parameters()) for model in models), 1e-8)


CHANGES = {
    "data": lambda m: m.weight_hh_l0.data[-1, -1].add_(1),
    "numpy": lambda m: m.bias_hh_l0.detach().numpy().fill(1),
    "storage": lambda m: setattr(m.weight_ih_l0, "data", torch.ones(3, 20).T),
    "parameter": lambda m: setattr(m, "weight_ih_l0", nn.Parameter(torch.ones(20, 3))),
    "tied": lambda m: setattr(m, "bias_ih_l0", m.bias_hh_l0),
    "load": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "prune": lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5),
    "parametrize": lambda m: parametrize.register_parametrization(m, "weight_hh_l0", nn.Softsign()),
    "batch_first": lambda m: setattr(m, "batch_first", True),
    "double": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_never_stale(engine, change):
    ours, theirs = twins(nn.LSTM(3, 5))
    x = torch.randn(4, 2, 3)
    for module in (ours, theirs):
        module(x)
        CHANGES[change](module)
    x = x.to(theirs.bias_hh_l0.dtype)
    agree(ours(x), theirs(x))
    agree(gradients(ours, x), gradients(theirs, x))


def test_unchanged_weights_are_packed_once_even_with_nan(packs):
    module = accelerate(nn.LSTM(3, 5))
    module.bias_hh_l0.data[0] = torch.nan
    for training in (True, False, True):
        module.train(training)(torch.randn(4, 2, 3))
    assert len(packs) == 1


def test_a_module_that_was_parametrized_first(engine, packs):
    ours, theirs = twins(parametrizations.weight_norm(nn.LSTM(3, 5), "weight_hh_l0"))
    x = torch.randn(4, 2, 3)
    agree(gradients(ours, x), gradients(theirs, x))
    parametrize.remove_parametrizations(ours, "weight_hh_l0")
    agree(copy.deepcopy(ours)(x), theirs(x))
    assert len(packs) == 2


def save_and_load(module):
    buffer = io.BytesIO()
    torch.save(module, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), save_and_load])
@pytest.mark.parametrize("cls", [nn.GRU, Initialised])
@pytest.mark.parametrize("frozen", [False, True])
def test_copies_are_accelerated_and_independent(engine, clone, cls, frozen):
    ours, theirs = twins(cls(3, 5), frozen=frozen)
    x = torch.randn(4, 2, 3)
    ours(x)
    other = clone(ours)
    assert type(other) is type(ours) is not cls
    assert isinstance(other, cls)
    ours.weight_hh_l0.data.zero_()
    agree(other(x), theirs(x))


def test_dropout_follows_the_mode_and_the_seed(engine):
    ours, theirs = twins(nn.GRU(3, 16, 2, dropout=0.5))
    x = torch.randn(4, 2, 3)
    torch.manual_seed(1)
    first, second = ours(x)[0], ours(x)[0]
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    with torch.no_grad():
        assert torch.equal(ours(x)[0], first)
    agree(gradients(ours.eval(), x), gradients(theirs.eval(), x))
    ours.dropout = theirs.dropout = 1.0
    agree(ours.train()(x), theirs.train()(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_dropout(engine, reentrant):
    model = accelerate(Tagger(dropout=0.5))
    x = torch.randn(4, 2, 3, requires_grad=True)
    results = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        loss(run(x)).backward()
        results.append([p.grad for p in model.parameters()])
    agree(*results)


def test_the_tape_is_freed_with_the_graph():
    y = accelerate(nn.GRU(3, 5))(torch.randn(4, 2, 3))[0]
    call = weakref.ref(y.grad_fn.call)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    gc.collect()
    assert call() is None
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


def test_outputs_may_be_changed_in_place(engine):
    ours, theirs = twins(nn.GRU(3, 5))
    x = torch.randn(4, 2, 3)
    agree(gradients(ours, x, pick=lambda o: o[0].relu_()), gradients(theirs, x, pick=lambda o: o[0].relu()))


def test_double_backward_raises(engine):
    ours, theirs = twins(nn.GRU(3, 5))
    x = torch.randn(4, 2, 3, requires_grad=True)
    y = ours(x)[0].sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    agree(slope, torch.autograd.grad(theirs(x)[0].sum(), x))
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(y + slope.square().sum(), ours.weight_hh_l0)


def test_frozen(engine, packs):
    ours, theirs = twins(nn.LSTM(3, 5), frozen=True)
    x = torch.randn(4, 2, 3)
    agree(ours(x), theirs(x))
    with pytest.raises(RuntimeError, match="frozen=True"):
        ours(x)[0].sum().backward()
    assert len(packs) == 1

    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    agree(ours(x), theirs(x))
    x = x.double()
    agree(ours.double()(x), theirs.double()(x))
    agree(gradients(accelerate(ours), x), gradients(theirs, x))


def test_threads_share_a_module(engine):
    ours, theirs = twins(nn.LSTM(3, 5))
    inputs = torch.randn(8, 4, 2, 3)
    with ThreadPoolExecutor(4) as pool:
        for x, got in zip(inputs, pool.map(lambda x: gradients(ours, x), inputs), strict=True):
            agree(got, gradients(theirs, x))


@pytest.mark.parametrize(
    "inputs",
    [
        (torch.zeros(4, 2, 7),),
        (torch.zeros(3),),
        (torch.zeros(4, 2, 3), torch.zeros(1, 3, 5)),
        (torch.zeros(4, 3), torch.zeros(1, 1, 5)),
        (torch.zeros(4, 2, 3, dtype=torch.float64),),
        (torch.zeros(4, 2, 3, dtype=torch.int64),),
    ],
)
def test_bad_input_gets_pytorchs_error(inputs):
    errors = []
    for module in twins(nn.GRU(3, 5)):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            module(*inputs)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_only_modules_are_accepted():
    with pytest.raises(TypeError, match="model must be"):
        accelerate(nn.GRU(3, 5).state_dict())
    with pytest.raises(TypeError, match="frozen must be"):
        accelerate(nn.GRU(3, 5), frozen="no")


def test_another_module_of_the_same_type(packs):
    ours, theirs = twins(nn.LSTM(3, 5))
    other, x = type(ours)(3, 5), torch.randn(4, 2, 3)
    other.load_state_dict(theirs.state_dict())
    agree(other(x), theirs(x))
    assert len(packs) == 1


def test_batched_gradients_raise():
    module = accelerate(nn.GRU(3, 5))
    with pytest.raises(RuntimeError, match="batched gradients"):
        torch.autograd.functional.jacobian(lambda x: module(x)[0], torch.randn(4, 2, 3), vectorize=True)


class Doubled(nn.GRU):
    def forward(self, x):
        return 2 * super().forward(x)[0]


class Wrapped(nn.GRU):
    @functools.wraps(nn.GRU.forward)
    def forward(self, x):
        return 2 * super().forward(x)[0]


UNSERVED = {
    "own forward": lambda: Doubled(3, 5),
    "forward that passes for PyTorch's": lambda: Wrapped(3, 5),
    "bfloat16": lambda: nn.GRU(3, 5).bfloat16(),
    "scripted": lambda: torch.jit.script(Tagger(nn.GRU)),
    "quantised": lambda: torch.ao.quantization.quantize_dynamic(Tagger(), {nn.LSTM}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", UNSERVED.values(), ids=UNSERVED)
def test_what_cannot_be_served_stays_with_pytorch(make):
    with pytest.warns(UserWarning, match="mklpack leaves") as caught:
        ours, theirs = twins(make())
        x = torch.randn(4, 2, 3).to(next(theirs.parameters()).dtype)
        for _ in range(2):
            agree(ours(x), theirs(x), 0)
    assert sum("mklpack leaves" in str(warning.message) for warning in caught) == 1


def test_a_module_may_leave_the_cpu_and_return(packs):
    module = accelerate(nn.LSTM(3, 5)).to("meta")
    with pytest.warns(UserWarning, match="on meta") as caught:
        for _ in range(2):
            assert module(torch.zeros(4, 2, 3, device="meta"))[0].is_meta
    assert len(caught) == 1
    module.to_empty(device="cpu").reset_parameters()
    module(torch.zeros(4, 2, 3))
    assert len(packs) == 1


def with_tangent(model, x):
    with torch.autograd.forward_ad.dual_level():
        y = model(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))[0]
        return torch.autograd.forward_ad.unpack_dual(y).tangent


TRANSFORMS = {
    "trace": lambda model, x: torch.jit.trace(model, torch.zeros_like(x), check_trace=False)(x),
    "script": lambda model, x: torch.jit.script(model)(x),
    "export": lambda model, x: torch.export.export(model, (torch.zeros_like(x),)).module()(x),
    "func": lambda model, x: torch.func.grad(lambda x: model(x)[0].sum())(x),
    "make_fx": lambda model, x: make_fx(model)(torch.zeros_like(x))(x),
    "tangent": with_tangent,
    "autocast": lambda model, x: torch.autocast("cpu")(model)(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_see_pytorchs_own_operators(name):
    ours, theirs = twins(Tagger(nn.GRU))
    x = torch.randn(4, 2, 3)
    with pytest.warns(UserWarning, match="mklpack leaves"):
        got = TRANSFORMS[name](ours, x)
    agree(got, TRANSFORMS[name](theirs, x))


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), torch.fx.symbolic_trace])
def test_compile_and_fx_still_call_mklpack(packs, wrap):
    ours, theirs = twins(Tagger())
    x = torch.randn(4, 2, 3)
    agree(gradients(wrap(ours), x), gradients(theirs, x))
    assert len(packs) == 1
