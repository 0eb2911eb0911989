"""An accelerated model computes what an untouched copy of itself does, forward and backward."""

import copy
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.func import functional_call
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence
from torch.utils.checkpoint import checkpoint
from torch_twins import (
    Decoder,
    Tagger,
    agree,
    gradients,
    leaves,
    loss,
    random_state,
    second_gradients,
    twins,
)

from mklpack.torch import accelerate
from mklpack.torch._recurrent import autograd

pytestmark = pytest.mark.usefixtures("engine_only")

MODULES = {
    "tanh": lambda **k: nn.RNN(3, 5, **k),
    "relu": lambda **k: nn.RNN(3, 5, 2, nonlinearity="relu", bias=False, **k),
    "gru": lambda **k: nn.GRU(3, 5, 2, bidirectional=True, **k),
    "lstm": lambda **k: nn.LSTM(3, 5, **k),
    "projected": lambda **k: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2, **k),
}
CELLS = {
    "tanh": lambda: nn.RNNCell(3, 5),
    "relu": lambda: nn.RNNCell(3, 5, bias=False, nonlinearity="relu"),
    "gru": lambda: nn.GRUCell(3, 5),
    "lstm": lambda: nn.LSTMCell(3, 5),
}
LAYOUTS = ["time_first", "batch_first", "unbatched", "sorted", "unsorted"]


def laid_out(kind, layout, **options):
    ours, theirs = twins(MODULES[kind](batch_first=layout in ("batch_first", "unsorted"), **options))
    x = torch.randn(4, 3) if layout == "unbatched" else torch.randn(6, 4, 3).transpose(0, 1)
    if layout.endswith("sorted"):
        lengths = [4, 3, 3, 2, 1, 1] if layout == "sorted" else [2, 4, 1, 3, 1, 2]
        x = pack_padded_sequence(x, lengths, enforce_sorted=layout == "sorted")
    leaves(x)[0].requires_grad_()
    return ours, theirs, x


def check(ours, theirs, x):
    for inputs in [(x,), (x, random_state(theirs, x))]:
        agree(ours(*inputs), theirs(*inputs))
        agree(gradients(ours, *inputs), gradients(theirs, *inputs))
        with torch.inference_mode():
            agree(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_gradients(engine, kind, layout):
    check(*laid_out(kind, layout))


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("shape", [(3,), (1, 3), (17, 3)], ids=str)
def test_cells(engine, kind, shape):
    check(*twins(CELLS[kind]()), torch.randn(shape, requires_grad=True))


def negated(tensor):
    """Its values are those of `tensor`, and its memory holds their opposites."""
    return torch.complex(tensor, -tensor).conj().imag


VIEWS = {
    "every other feature": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "wide rows": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "features first": lambda t: t.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "one sequence repeated": lambda t: t[:, :1].expand_as(t),
    "one value repeated": lambda t: t[:1, :1, :1].expand_as(t),
    "negated": negated,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("inputs", [1, 3])
def test_any_strides(best_engine, view, inputs):
    ours, theirs = twins(nn.LSTM(inputs, 5, 2))
    x, h, c, dy = (view(torch.randn(shape)) for shape in [(4, 3, inputs), (2, 3, 5), (2, 3, 5), (4, 3, 5)])
    results = [module(x, (h, c)) for module in (ours, theirs)]
    agree(*results)
    agree(
        *(
            torch.autograd.grad(y, m.weight_ih_l0, dy)
            for (y, _), m in zip(results, (ours, theirs), strict=True)
        )
    )
    with torch.no_grad():
        agree(ours(x, (h, c)), results[1])


def test_packed_output_keeps_its_indices():
    ours, theirs = twins(nn.GRU(3, 5))
    x = pack_sequence([torch.randn(n, 3) for n in (2, 5, 3)], enforce_sorted=False)
    for got, want in zip(ours(x)[0][1:], theirs(x)[0][1:], strict=True):
        assert torch.equal(got, want)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_an_unsorted_packed_batch_takes_its_rows_of_a_larger_state(kind):
    ours, theirs = twins(MODULES[kind]())
    x = pack_sequence([torch.randn(n, 3) for n in (2, 5)], enforce_sorted=False)
    state = random_state(theirs, torch.randn(1, 4, 3))
    agree(ours(x, state), theirs(x, state))
    agree(gradients(ours, x, state), gradients(theirs, x, state))


def test_float64_against_finite_differences(engine):
    module = accelerate(nn.LSTM(2, 3, bidirectional=True, dtype=torch.float64))
    names = [name for name, _ in module.named_parameters()]

    def run(x, h, c, *weights):
        return tuple(leaves(functional_call(module, dict(zip(names, weights, strict=True)), (x, (h, c)))))

    x, h, c = (torch.randn(2, 2, n, dtype=torch.float64, requires_grad=True) for n in (2, 3, 3))
    assert torch.autograd.gradcheck(run, (x, h, c, *module.parameters()), fast_mode=True)
    assert torch.autograd.gradgradcheck(run, (x, h, c, *module.parameters()), fast_mode=True)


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


@pytest.mark.parametrize(
    "optimiser",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, foreach=True),
        lambda p: torch.optim.AdamW(p, 0.05, fused=True),
    ],
)
@pytest.mark.parametrize("make", [Tagger, Decoder])
def test_training_follows_pytorch(engine, make, optimiser):
    models = twins(make().double())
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


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@pytest.mark.parametrize("kind", ["relu", "gru", "projected"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout_draws_pytorchs_masks(kind, layout):
    ours, theirs, x = laid_out(kind, layout, dropout=0.4)
    state = random_state(theirs, x)
    agree(seeded(ours, x, state), seeded(theirs, x, state))
    for derivatives in (gradients, second_gradients):
        agree(seeded(derivatives, ours, x, state), seeded(derivatives, theirs, x, state), 1e-4)
    agree(ours.eval()(x), theirs.eval()(x))


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_penalty(kind, layout):
    ours, theirs, x = laid_out(kind, layout)
    for inputs in [(x,), (x, random_state(theirs, x))]:
        agree(second_gradients(ours, *inputs), second_gradients(theirs, *inputs), 1e-4)


@pytest.mark.parametrize(
    "make", [Tagger, *(lambda cls=cls: Decoder(cls) for cls in (nn.RNNCell, nn.LSTMCell, nn.GRUCell))]
)
def test_second_order_maml(make):
    support, query = torch.randn(2, 4, 2, 3)

    def meta_gradients(model):
        weights = dict(model.named_parameters())
        for _ in range(2):
            inner = loss(functional_call(model, weights, (support,)))
            steps = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            weights = {name: weights[name] - 0.1 * step for name, step in zip(weights, steps, strict=True)}
        return torch.autograd.grad(loss(functional_call(model, weights, (query,))), list(model.parameters()))

    agree(*map(meta_gradients, twins(make())), 1e-4)


def test_second_derivatives_of_tied_weights_and_a_state_that_is_the_input():
    module = nn.LSTMCell(5, 5)
    module.weight_hh = module.weight_ih
    x = torch.randn(2, 5, requires_grad=True)
    agree(*(second_gradients(each, x, (x, x)) for each in twins(module)), 1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("make", [Tagger, lambda: Tagger(nn.GRU), Decoder])
def test_batched_gradients(make):
    x = torch.randn(2, 2, 3, requires_grad=True)

    def batched(model):
        y = model(x)
        rows = torch.eye(y.numel()).view(-1, *y.shape)
        mapped = torch.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True))(rows)
        return mapped, torch.autograd.functional.jacobian(model, x, vectorize=True)

    agree(*map(batched, twins(make())))


def test_whatever_pytorch_lets_change_before_backward_may_change():
    def attempt(module, changed, strided):
        x, h, c = (seeded(torch.randn, shape).requires_grad_() for shape in [(4, 2, 5), *[(1, 4, 5)] * 2])
        given = [each.mT.contiguous().mT * 1 if strided else each * 1 for each in (x, h, c)]
        given[0] = given[0] if module.batch_first else given[0].transpose(0, 1).contiguous()
        results = module(given[0], tuple(given[1:]) if module.mode == "LSTM" else given[1])
        total = loss(results)
        with torch.no_grad():
            given[changed].zero_()
        return torch.autograd.grad(total, [x, h, *(p for p in module.parameters() if p.requires_grad)])

    allowed, both = 0, (False, True)
    for cls, batch_first, learns, changed, strided in itertools.product(
        (nn.LSTM, nn.GRU, nn.RNN), both, both, range(3), both
    ):
        ours, theirs = twins(cls(5, 5, batch_first=batch_first).requires_grad_(learns))
        try:
            want = attempt(theirs, changed, strided)
        except RuntimeError:
            continue
        agree(attempt(ours, changed, strided), want)
        allowed += 1
    assert allowed > 30


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_residual_in_place_and_a_view_of_the_output(kind):
    source = torch.randn(4, 2, 5, requires_grad=True)

    def run(module):
        x = source * 2
        x += module(x)[0]
        flat = module(x)[0].transpose(0, 1).view(-1, 5)
        return flat, torch.autograd.grad(loss(flat), [source, *module.parameters()])

    agree(*map(run, twins(kind(5, 5, batch_first=True))))


def test_outputs_may_be_changed_in_place():
    ours, theirs = twins(nn.GRU(3, 5, batch_first=True))
    x = torch.randn(4, 2, 3)
    agree(gradients(ours, x, pick=lambda o: o[0].relu_()), gradients(theirs, x, pick=lambda o: o[0].relu()))


def test_a_weight_changed_before_backward_raises_as_in_pytorch():
    for module in twins(nn.GRU(3, 5)):
        y = module(torch.randn(4, 2, 3))[0]
        nn.init.zeros_(module.weight_hh_l0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_every_storage_stays_resizable(frozen):
    module = accelerate(nn.LSTM(3, 5), frozen=frozen)
    x, h, c = (torch.randn(shape, requires_grad=True) for shape in [(4, 2, 3), (1, 2, 5), (1, 2, 5)])
    tensors = [x, h, c, *module.parameters()]
    results = leaves(module(x, (h, c)))
    if not frozen:
        upstream = [torch.ones_like(result) for result in results]
        tensors += [*torch.autograd.grad(results, tensors, upstream), *upstream]
    for tensor in tensors + results:
        assert tensor.untyped_storage().resize_(4096).nbytes() == 4096


@pytest.fixture
def tapes(monkeypatch):
    """Counts the tapes that are alive."""
    made, record = [], autograd.record

    def recording(*arguments):
        results = record(*arguments)
        made.append(weakref.ref(arguments[-1].untyped_storage().mklpack_tape))
        return results

    monkeypatch.setattr(autograd, "record", recording)
    gc.disable()
    yield lambda: sum(tape() is not None for tape in made)
    gc.enable()


def test_the_tape_is_freed_with_the_graph(tapes):
    module = accelerate(nn.GRU(3, 5))
    y = module(torch.randn(4, 2, 3))[0]
    y.sum().backward(retain_graph=True)
    assert tapes() == 1
    y.sum().backward()
    assert tapes() == 0
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()
    module(torch.randn(4, 2, 3))
    assert tapes() == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_no_tape(tapes, reentrant):
    models = twins(Tagger(dropout=0.5))
    x = torch.randn(4, 2, 3, requires_grad=True)
    for model in models:
        torch.manual_seed(1)
        total = loss(checkpoint(model, x, use_reentrant=reentrant))
        assert tapes() == 0
        total.backward()
    agree(*([p.grad for p in model.parameters()] for model in models))


def test_hooks_may_put_copies_in_place_of_saved_tensors(tapes):
    ours, theirs = twins(Tagger())
    x = torch.randn(4, 2, 3)
    with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        total = loss(ours(x))
    assert tapes() == 0
    agree(torch.autograd.grad(total, list(ours.parameters())), gradients(theirs, x))


def test_threads_share_a_module(engine):
    ours, theirs = twins(nn.LSTM(3, 5))
    frozen = accelerate(copy.deepcopy(theirs), frozen=True)
    inputs = torch.randn(8, 4, 2, 3)
    with ThreadPoolExecutor(4) as pool:
        for x, got in zip(inputs, pool.map(lambda x: (gradients(ours, x), frozen(x)), inputs), strict=True):
            agree(got, (gradients(theirs, x), theirs(x)))


Z = torch.zeros
BAD_CALLS = [
    *(
        (nn.GRU, inputs)
        for inputs in [
            (Z(4, 2, 7),),
            (Z(3),),
            (Z(()),),
            (Z(1, 4, 2, 3),),
            (Z(0, 2, 3),),
            (Z(4, 2, 3), Z(1, 3, 5)),
            (Z(4, 2, 3), (Z(1, 2, 5),)),
            (Z(4, 3), Z(1, 1, 5)),
            (Z(4, 2, 3).double(),),
            (Z(4, 2, 3).long(),),
            (Z(4, 2, 3), Z(1, 2, 5).double()),
            (Z(4, 2, 3).numpy(),),
            (None,),
        ]
    ),
    (lambda *sizes: nn.GRU(*sizes, 2, dropout=0.5), (Z(4, 2, 3), Z(4, 2, 5))),
    (nn.LSTM, (Z(4, 2, 3), Z(1, 2, 5))),
    (nn.LSTM, (Z(4, 2, 3), (Z(1, 2, 5), None))),
    (nn.LSTM, (Z(4, 2, 3), (Z(1, 2, 5), Z(1, 2, 4)))),
    (nn.GRUCell, (Z(4, 2, 3),)),
    (nn.GRUCell, (Z(2, 4),)),
    (nn.GRUCell, (Z(2, 3), Z(3, 5))),
    (nn.LSTMCell, (Z(2, 3), (Z(2, 5), Z(2, 6)))),
    (nn.Linear, (Z(2, 4),)),
    (nn.Linear, (Z(2, 3).double(),)),
]


@pytest.mark.parametrize(("make", "inputs"), BAD_CALLS)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("learning", [False, True])
def test_bad_input_gets_pytorchs_error(make, inputs, frozen, learning):
    errors = []
    for module in twins(nn.Sequential(make(3, 5), nn.GRU(1, 1)), frozen=frozen, linear=frozen):
        with torch.set_grad_enabled(learning), pytest.raises(Exception) as caught:
            module[0](*inputs)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layers", [(2, 1), (1, 2), (2, 4)])
def test_a_wrong_state_for_a_packed_batch_raises_where_pytorch_may_crash(dtype, layers):
    module = accelerate(nn.LSTM(3, 5, bidirectional=True)).to(dtype)
    with pytest.raises(RuntimeError, match=r"Expected hidden\[[01]\] size \(2, 2, 5\)"):
        module(pack_sequence([Z(4, 3), Z(2, 3)]).to(dtype), tuple(Z(n, 2, 5, dtype=dtype) for n in layers))


@pytest.mark.parametrize("cls", [nn.GRU, nn.LSTM])
def test_batch_sizes_may_end_in_zeros(cls):
    ours, theirs = twins(cls(3, 5, bidirectional=True))
    packed = PackedSequence(torch.randn(5, 3), torch.tensor([3, 2, 0, 0]))
    agree(ours(packed), theirs(packed))
    agree(gradients(ours, packed), gradients(theirs, packed))


@pytest.mark.parametrize("sizes", [[1, 2], [2, 2], [2], [4, -1], [2, 0, 1], [0], []], ids=str)
def test_batch_sizes_that_do_not_fit_the_data(sizes):
    with pytest.raises(ValueError, match="batch_sizes"):
        accelerate(nn.GRU(3, 5))(PackedSequence(Z(3, 3), torch.tensor(sizes, dtype=torch.int64)))
