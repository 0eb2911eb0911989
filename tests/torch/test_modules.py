"""mklpack.torch.RNN, LSTM and GRU, against PyTorch's modules, mklpack's layers and finite differences."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_twins import agree, gradients, leaves, loss, random_state, second_gradients

import mklpack as mp
from mklpack._bindings.numpy import engine as core
from mklpack.convert import from_torch
from mklpack.torch import GRU, LSTM, RNN, accelerate

pytestmark = pytest.mark.usefixtures("engine_only")

OPTIONS = {
    "rnn": (RNN, {"nonlinearity": ("leaky_relu", {"alpha": 0.3}), "layer_norm": True, "bias": False}),
    "lstm": (LSTM, {"layer_norm": True, "batch_first": True}),
    "projected": (LSTM, {"proj_size": 2, "peepholes": True, "layer_norm": True, "clip": 1.5}),
    "bidirectional": (LSTM, {"bidirectional": True, "activations": ("hard_sigmoid", "elu", "softplus")}),
    "gru": (GRU, {"layer_norm": True}),
    "reset first": (GRU, {"reset_after": False, "reverse": True}),
    "already projected": (GRU, {"input_size": None, "layer_norm": True}),
}


def make(name, **more):
    """A float64 module with no two parameters alike, x, and the keywords of a ragged call."""
    cls, options = OPTIONS[name]
    module = cls(**{"input_size": 3, "hidden_size": 4, "num_layers": 2} | options | more, dtype=torch.float64)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    x = torch.randn(*((3, 5) if module.batch_first else (5, 3)), module.input_size or 12, dtype=torch.float64)
    keywords = {"lengths": [2, 5, 3]}
    if not (module.reverse or module.bidirectional):
        keywords["resets"] = torch.rand(x.shape[:2]) < 0.3
    return module, x.requires_grad_(), keywords


def seeded(function, *arguments, **keywords):
    torch.manual_seed(1)
    return function(*arguments, **keywords)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RNN", {"nonlinearity": "relu"}),
        ("GRU", {"bias": False}),
        ("LSTM", {"proj_size": 2, "batch_first": True}),
    ],
)
def test_without_the_new_options_it_is_pytorchs_module(engine, name, options):
    options |= {"bidirectional": True, "dropout": 0.3}
    ours, theirs = (seeded(getattr(package, name), 3, 5, 2, **options) for package in (mp.torch, nn))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    agree(list(ours.parameters()), list(theirs.parameters()), 0)
    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    padded = torch.randn(4, 3, 3)
    for x in (padded, padded[0], pack_padded_sequence(padded, [2, 4, 3], enforce_sorted=False)):
        state = random_state(theirs, x)
        agree(seeded(ours, x, state), seeded(theirs, x, state))
        agree(seeded(gradients, ours, x, state), seeded(gradients, theirs, x, state))


@pytest.mark.parametrize("name", OPTIONS)
def test_it_is_the_layer_that_from_torch_makes(engine, name):
    module, x, keywords = make(name, recurrent_dropout=0.2)
    layer = from_torch(module.eval())
    assert (type(layer).__name__, layer.recurrent_dropout) == (type(module).__name__, 0.2)
    y, state = layer(x.detach().numpy(), **keywords)
    want = [torch.from_numpy(each) for each in (y, *(state if isinstance(state, tuple) else (state,)))]
    agree(module(x, **keywords), want, 1e-12)


@pytest.mark.parametrize(
    "form", [torch.Tensor.float, torch.Tensor.long, lambda resets: resets.int().tolist()]
)
def test_resets_may_be_zeros_and_ones(form):
    module, x = GRU(3, 5), torch.randn(4, 2, 3)
    resets = torch.tensor([[0, 0], [0, 1], [1, 0], [0, 0]]).bool()
    agree(module(x, resets=form(resets)), module(x, resets=resets), 0)


def test_its_state_dict_converts():
    module, x, _ = make("projected")
    layer = from_torch(module.state_dict(), batch_first=module.batch_first, clip=1.5)
    agree(module(x)[0], torch.from_numpy(layer(x.detach().numpy())[0]), 1e-12)


@pytest.mark.parametrize("name", OPTIONS)
def test_first_and_second_derivatives_against_finite_differences(best_engine, name):
    module, x, keywords = make(name, dropout=0.3, recurrent_dropout=0.3)
    state, names = leaves(random_state(module, x)), [name for name, _ in module.named_parameters()]

    def run(x, *rest):
        given = rest[0] if len(state) == 1 else rest[:2]
        weights = dict(zip(names, rest[len(state) :], strict=True))
        with torch.random.fork_rng():
            return tuple(leaves(seeded(functional_call, module, weights, (x, given), keywords)))

    inputs = (x, *state, *module.parameters())
    direction = [torch.randn_like(each) for each in inputs]

    def along(distance):
        return loss(run(*(each + distance * way for each, way in zip(inputs, direction, strict=True))))

    start = torch.zeros((), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(along, start, check_undefined_grad=False)
    assert torch.autograd.gradgradcheck(along, start, check_undefined_grad=False, fast_mode=True)
    # With create_graph they come from PyTorch's operators, under the engine's masks.
    agree(
        *(torch.autograd.grad(loss(run(*inputs)), inputs, create_graph=again) for again in (False, True)),
        1e-10,
    )


@pytest.mark.parametrize("name", OPTIONS)
def test_a_packed_batch_is_the_padded_one(best_engine, name):
    module, x, keywords = make(name)
    state = random_state(module, x)

    def pack(tensor):
        return pack_padded_sequence(tensor, keywords["lengths"], module.batch_first, enforce_sorted=False)

    def packed(x, state):
        y, final = module(pack(x), state, resets=pack(keywords["resets"]) if "resets" in keywords else None)
        return pad_packed_sequence(y, module.batch_first)[0], final

    packed.parameters = module.parameters
    agree(packed(x, state), module(x, state, **keywords), 1e-12)
    agree(gradients(packed, x, state), gradients(module, x, state, **keywords), 1e-10)
    agree(second_gradients(packed, x, state), second_gradients(module, x, state, **keywords), 1e-9)


def test_resets_replace_a_loop_of_single_steps(engine):
    ours, theirs = LSTM(3, 5, 2), nn.LSTM(3, 5, 2)
    ours.load_state_dict(theirs.state_dict())
    x, resets = torch.randn(6, 4, 3, requires_grad=True), torch.rand(6, 4) < 0.3
    state = random_state(theirs, x)

    def loop(x, state):
        ys = []
        for frame, reset in zip(x, resets, strict=True):
            y, state = theirs(frame[None], tuple(part * ~reset[:, None] for part in state))
            ys.append(y)
        return torch.cat(ys), state

    loop.parameters = theirs.parameters
    agree(ours(x, state, resets=resets.tolist()), loop(x, state))
    agree(gradients(ours, x, state, resets=resets), gradients(loop, x, state))
    agree(ours(x[:, 0], resets=resets[:, 0])[0], ours(x, resets=resets)[0][:, 0])


def test_resets_and_lengths_may_be_any_view_of_an_array():
    module, x = GRU(3, 5), torch.randn(4, 2, 3)
    resets, lengths = np.eye(4, 2, dtype=bool)[::-1], np.array([3, 4])[::-1]
    want = module(x, resets=resets.tolist(), lengths=[4, 3])
    agree(module(x, resets=resets, lengths=lengths), want, 0)
    with FlopCounterMode(display=False):
        agree(module(x, resets=resets, lengths=lengths), want, 0)
    agree(module(x, resets=list(torch.tensor(resets.tolist())), lengths=lengths), want, 0)
    for bad in np.ma.array(resets, mask=resets), "all", [[True], [True, False]]:
        with pytest.raises((TypeError, ValueError), match="resets"):
            module(x, resets=bad)


def test_recurrent_dropout_follows_the_seed_and_the_mode():
    module, x, _ = make("gru", recurrent_dropout=0.5)
    first, second = seeded(module, x)[0], module(x)[0]
    assert not torch.equal(first, second)
    with torch.no_grad():
        agree(seeded(module, x)[0], first, 1e-12)
    want = seeded(gradients, module, x)
    recomputed = lambda x: checkpoint(module, x, use_reentrant=False)  # noqa: E731
    recomputed.parameters = module.parameters
    agree(seeded(gradients, recomputed, x), want, 0)
    evaluated = module.eval()(x)
    module.recurrent_dropout = 0
    agree(module.train()(x), evaluated, 0)


def test_it_learns():
    module = LSTM(1, 16, layer_norm=True, recurrent_dropout=0.1)
    optimiser = torch.optim.Adam(module.parameters(), 0.03, fused=True)
    x = torch.randn(8, 32, 1).sign() / 2
    errors = []
    for _ in range(60):
        optimiser.zero_grad()
        error = (module(x)[0][1:, :, :1] - x[:-1]).square().mean()
        error.backward()
        optimiser.step()
        errors.append(error.item())
    assert errors[-1] < errors[0] / 5


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_it_compiles_as_one_graph(name):
    module, x, keywords = make(name, dropout=0.3, recurrent_dropout=0.3)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    state = random_state(module, x)
    agree(
        seeded(gradients, compiled, x, state, **keywords),
        seeded(gradients, module, x, state, **keywords),
        1e-12,
    )
    with torch.no_grad():
        agree(compiled.eval()(x), module(x), 0)


def test_an_operators_backward_pass_stays_on_the_engine_of_its_forward_pass(native):
    module, x = LSTM(3, 21), torch.randn(5, 3, 3)
    want = gradients(module, x)
    total = loss(torch.export.export(module, (x,)).module()(x))
    core.set_instruction_set("generic")
    agree(torch.autograd.grad(total, list(module.parameters())), want, 0)


def test_a_packed_batch_breaks_the_graph():
    module, x, keywords = make("gru")
    packed = pack_padded_sequence(x, keywords["lengths"], enforce_sorted=False)
    agree(torch.compile(module, backend="eager")(packed), module(packed), 0)


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports_for_any_length(strict):
    module, x, _ = make("lstm")
    shapes = ({0: torch.export.Dim("n"), 1: torch.export.Dim("t")},)
    program = torch.export.export(module, (x.detach(),), dynamic_shapes=shapes, strict=strict).module()
    longer = torch.randn(2, 9, 3, dtype=torch.float64)
    agree(program(longer), module(longer), 0)
    agree(second_gradients(program, longer), second_gradients(module, longer), 1e-10)


@pytest.mark.parametrize("name", OPTIONS)
def test_what_the_engine_cannot_do_runs_as_a_loop(name):
    module, x, keywords = make(name)
    with pytest.warns(UserWarning, match="mklpack leaves .* torch.func") as caught:
        for _ in range(2):
            slope = torch.func.grad(lambda x: loss(module(x, **keywords)))(x)
    assert len(caught) == 1
    agree(slope, gradients(module, x, **keywords)[0], 1e-10)


def test_other_dtypes_and_autocast():
    module, x = GRU(3, 5, layer_norm=True), torch.randn(4, 2, 3).bfloat16()
    want = module(x.float())
    with torch.autocast("cpu"):
        agree(module(x), want, 0)
    with pytest.warns(UserWarning, match="bfloat16"):
        agree(module.bfloat16()(x)[0].float(), want[0], 0.05)


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3)], ids=str)
def test_no_steps_or_no_sequences(shape):
    state = torch.randn(1, shape[1], 5)
    y, final = GRU(3, 5)(torch.zeros(shape), state)
    assert y.shape == (*shape[:2], 5)
    assert torch.equal(final, state)


def test_copies_parametrizations_and_accelerate():
    module, x, _ = make("projected")
    want = module(x)
    assert repr(module) == "LSTM(3, 4, num_layers=2, clip=1.5, layer_norm=True, proj_size=2, peepholes=True)"
    for other in (
        pickle.loads(pickle.dumps(module)),
        parametrizations.weight_norm(copy.deepcopy(module), "weight_hh_l0"),
    ):
        agree(accelerate(other)(x), want, 1e-12)


Z = torch.zeros


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m(Z(4, 2, 7)), ValueError, r"x must have shape \(T, N, 3\)"),
        (lambda m: m(Z(3)), ValueError, "x must have shape"),
        (lambda m: m(Z(4, 2, 3).numpy()), TypeError, "x must be a tensor"),
        (lambda m: m(Z(4, 2, 3).double()), ValueError, "x must be torch.float32"),
        (lambda m: m(Z(4, 2, 3), Z(2, 2, 5)), ValueError, "must be a pair"),
        (
            lambda m: m(Z(4, 2, 3), (Z(1, 2, 5), Z(1, 3, 5))),
            ValueError,
            r"state c must have shape \(1, 2, 5\)",
        ),
        (lambda m: m(Z(4, 2, 3), lengths=[1, 5]), ValueError, "lengths must be from 0 to 4"),
        (lambda m: m(Z(4, 2, 3), lengths=[1, -1]), ValueError, "lengths must be from 0 to 4"),
        (lambda m: m(Z(4, 2, 3), lengths=[1]), ValueError, "lengths must have shape"),
        (lambda m: m(Z(4, 2, 3), lengths=[1, 1.5]), (TypeError, ValueError), "lengths"),
        (lambda m: m(pack_padded_sequence(Z(4, 2, 3), [4, 2]), lengths=[4, 2]), ValueError, "padded batch"),
        (lambda m: m(Z(4, 2, 3), resets=Z(4, 2) + 2), ValueError, "or only 0 and 1, got 2"),
        (lambda m: m(Z(4, 2, 3), resets=Z(2, 4).bool()), ValueError, r"resets must have shape \(4, 2\)"),
        (
            lambda m: m(
                pack_padded_sequence(Z(4, 2, 3), [4, 2]), resets=pack_padded_sequence(Z(4, 2).bool(), [3, 3])
            ),
            ValueError,
            "packed as x is",
        ),
        (
            lambda m: GRU(3, 5, reverse=True)(Z(4, 2, 3), resets=Z(4, 2).bool()),
            ValueError,
            "reverse or bidirectional",
        ),
        (
            lambda m: functional_call(m, {"bias_hh_l0": Z(19)}, Z(4, 2, 3)),
            ValueError,
            "bias_hh_l0 must have shape",
        ),
        (lambda m: GRU(3, 5, layer_norm=True, reset_after=False), ValueError, "layer_norm"),
        (lambda m: GRU(3, 5, peepholes=True), TypeError, "peepholes"),
        (lambda m: GRU(3, 0), ValueError, "hidden_size"),
        (lambda m: GRU(3, 5, dtype=torch.int64), ValueError, "dtype"),
        (lambda m: setattr(m, "recurrent_dropout", 1.5), ValueError, "recurrent_dropout"),
        (lambda m: setattr(m, "layer_norm", True), AttributeError, "layer_norm cannot change"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(LSTM(3, 5))


@pytest.mark.parametrize("wrong", [5, -1])
def test_lengths_are_checked_under_a_transform(wrong):
    module, lengths = GRU(3, 5), torch.tensor([1, wrong])
    with pytest.raises(ValueError, match="lengths must be from 0 to 4"):
        torch.func.grad(lambda x: module(x, lengths=lengths)[0].sum())(Z(4, 2, 3))
