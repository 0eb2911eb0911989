"""What people do to a module, done to an accelerated one and to its plain twin."""

import copy
import functools
import gc
import inspect
import io
import pickle
import random
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch_twins import Tagger, agree, gradients, leaves, loss, twins

from mklpack.torch import accelerate
from mklpack.torch._swaps.base import installed_swap

pytestmark = pytest.mark.usefixtures("engine_only")

X = torch.randn(4, 2, 5, generator=torch.Generator().manual_seed(0))


class Initialised(nn.GRU):
    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)


def test_the_model_keeps_its_parts():
    model = Tagger()
    rnn, parameters, keys, seen = model.rnn, list(model.parameters()), list(model.state_dict()), []
    rnn.register_forward_pre_hook(lambda *_: seen.append("before"))
    rnn.register_forward_hook(lambda *_: seen.append("after"))
    rnn.weight_hh_l0.register_hook(lambda _: seen.append("gradient"))
    assert accelerate(accelerate(model)) is model
    model(X[..., :3]).sum().backward()
    assert seen == ["before", "after", "gradient"]
    assert model.rnn is rnn
    assert type(rnn) is nn.LSTM
    assert list(inspect.signature(rnn.forward).parameters) == ["input", "hx"]
    agree(rnn(input=X[..., :4], hx=None), rnn.forward(X[..., :4]))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys


def saved_and_loaded(module):
    buffer = io.BytesIO()
    torch.save(module, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def pickled(module):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled, saved_and_loaded])
@pytest.mark.parametrize("cls", [nn.GRU, Initialised, nn.LSTMCell])
@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"precision": "int8"}], ids=str)
@torch.no_grad()
def test_copies_are_accelerated_and_independent(packs, clone, cls, options):
    module = accelerate(cls(5, 5), **options)
    want = module(X[0])
    other = clone(module)
    assert type(other) is cls
    assert vars(other).keys() == vars(module).keys()
    for parameter in module.parameters():
        parameter.zero_()
    agree(other(X[0]), want, 0)
    assert packs == [options.get("precision")] * 2 * bool(options)


def replica_of(module):
    """As DataParallel makes one."""
    replica = module._replicate_for_data_parallel()
    for name, parameter in module.named_parameters():
        setattr(replica, name, parameter * 2)
    return replica


@pytest.mark.parametrize("clone", [copy.copy, replica_of])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_shallow_copy_follows_its_own_attributes(clone, frozen):
    ours, theirs = twins(nn.GRU(5, 5), frozen=frozen)
    copies = clone(ours), clone(theirs)
    for each in copies:
        each.batch_first = True
    assert "forward" in vars(copies[0])
    agree(*(each(X) for each in copies))
    agree(ours(X), theirs(X))


def update(attributes):
    """As `clone.__dict__.update(module.__dict__)` does."""
    blank = {}
    blank.update(attributes)
    return blank


DICT_COPIES = {
    "method": lambda attributes: attributes.copy(),
    "dict": dict,
    "stars": lambda attributes: {**attributes},
    "update": update,
    "items": lambda attributes: {name: value for name, value in attributes.items()},
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("copy_dict", DICT_COPIES.values(), ids=DICT_COPIES)
@pytest.mark.parametrize(
    "make", [lambda: nn.GRU(5, 5, 2, dropout=0.5), lambda: nn.GRUCell(5, 5), lambda: nn.Linear(5, 5)]
)
def test_a_clone_by_way_of_the_dict_has_its_own_weights_and_mode(copy_dict, make):
    """As meta-learning makes them."""
    clones = []
    for module in (modules := twins(make(), frozen=True)):
        clone = type(module).__new__(type(module))
        clone.__dict__ = copy_dict(module.__dict__)
        clone._parameters = {name: nn.Parameter(-value) for name, value in module._parameters.items()}
        if isinstance(module, nn.GRU):
            clone._init_flat_weights()
        clones.append(clone.eval())
    agree(clones[0](X[0]), clones[1](X[0]))
    agree(clones[0].forward(X[0]), clones[1](X[0]))
    agree(*(module.eval()(X[0]) for module in modules))


def test_a_forward_that_was_assigned_to_itself_is_swapped():
    """As removing an offloading hook leaves it."""
    ours, theirs = nn.GRU(5, 5), nn.GRU(5, 5)
    theirs.load_state_dict(ours.state_dict())
    for _ in range(2):
        ours.forward = ours.forward
        agree(accelerate(ours)(X), theirs(X))
        assert installed_swap(ours).ran_in == "float32"


def test_a_forward_may_be_bound_anew_to_its_module():
    """As trainers do, to wrap it in autocast."""
    ours, theirs = twins(nn.GRU(5, 5))
    ours.forward = types.MethodType(ours.forward.__func__, ours)
    agree(ours(X), theirs(X))
    assert installed_swap(ours).ran_in == "float32"


@pytest.mark.parametrize("frozen", [False, True])
def test_a_module_that_is_let_go_is_freed_at_once(frozen):
    gc.disable()
    try:
        module = accelerate(nn.LSTM(5, 5), frozen=frozen)
        module(X)
        references = weakref.ref(module), weakref.ref(module.weight_hh_l0)
        del module
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_forward_outlives_its_module():
    ours, theirs = twins(nn.GRU(5, 5, 2, dropout=0.5))
    forward = ours.eval().forward
    del ours
    agree(forward(X), theirs.eval()(X))
    agree(pickled(forward)(X), theirs(X))


def doubled(forward, x):
    return 2 * forward(x)[0]


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled, accelerate])
def test_a_forward_that_is_wrapped_afterwards(clone):
    ours, theirs = twins(nn.GRU(5, 5))
    ours.forward = functools.partial(doubled, ours.forward)
    other = clone(ours)
    other.batch_first = theirs.batch_first = True
    agree(other(X), 2 * theirs(X)[0])


def doubled_from_attribute(module, x):
    return doubled(module.old_forward, x)


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled, accelerate])
@pytest.mark.parametrize("cls", [nn.GRU, nn.Linear])
@torch.no_grad()
def test_a_wrapper_that_keeps_the_old_forward_on_the_module(cls, clone):
    ours, theirs = twins(cls(5, 5), frozen=True, linear=True)
    model = nn.Sequential(ours, nn.GRUCell(5, 5))
    ours.old_forward, ours.forward = ours.forward, functools.partial(doubled_from_attribute, ours)
    other = clone(model)[0]
    for module in other, theirs:
        module.load_state_dict({name: -value for name, value in module.state_dict().items()})
    agree(other(X), 2 * theirs(X)[0])


def test_a_module_that_was_parametrized_first():
    ours, theirs = twins(parametrizations.weight_norm(nn.LSTM(5, 5), "weight_hh_l0"))
    agree(gradients(ours, X), gradients(theirs, X))
    parametrize.remove_parametrizations(ours, "weight_hh_l0")
    assert type(ours) is nn.LSTM
    agree(copy.deepcopy(ours)(X), theirs(X))


class Forwarding(nn.Module):
    """As the wrappers of torch.compile and PEFT are."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(vars(self).get("_modules", {}).get("inner"), name)


def test_a_wrapper_that_passes_attributes_on_is_copied_whole():
    other = copy.deepcopy(Forwarding(accelerate(nn.GRU(5, 5))))
    assert type(other) is Forwarding
    assert installed_swap(other.inner).module() is other.inner


@pytest.mark.parametrize("first", ["parametrize", "accelerate"])
def test_a_parametrized_module_is_copied_with_its_settings(first):
    norm = functools.partial(parametrizations.weight_norm, name="weight_hh_l0")
    if first == "parametrize":
        ours, theirs = twins(norm(nn.LSTM(5, 5)), precision="int16")
    else:
        ours, theirs = map(norm, twins(nn.LSTM(5, 5), precision="int16"))
        with torch.no_grad():
            ours(X)  # so that PyTorch keeps no weight that is part of a graph
    other = copy.deepcopy(ours)
    agree(other(X), theirs(X), 3e-4)
    assert (installed_swap(other).module(), installed_swap(other).ran_in) == (other, "int16")


def test_weights_put_straight_into_pytorchs_list():
    """As hand-written weight drop and meta-learning do."""
    modules = twins(nn.LSTM(5, 5))
    for module in modules:
        module._flat_weights[1] = 2 * module.weight_hh_l0
    agree(*(gradients(module, X) for module in modules))


def test_a_nonlinearity_that_pytorch_lacks_gets_its_error():
    with pytest.raises(RuntimeError, match="Unknown nonlinearity"):
        accelerate(nn.RNNCell(5, 5, nonlinearity="sigmoid"))(X[0])


def test_a_lazy_linear():
    model = accelerate(nn.Sequential(nn.LazyLinear(5), nn.GRUCell(5, 5)), frozen=True, linear=True)
    with torch.no_grad():
        for _ in range(2):
            agree(model[0](X), X @ model[0].weight.T + model[0].bias)


# ---- Generated sequences. An action takes a module and the name of a matrix, and may return another module.


def run(module):
    x = X.to(next(module.parameters()).dtype)
    return module(x[0] if isinstance(module, nn.RNNCellBase) else x)


def step(optimiser, module, _):
    module.zero_grad()
    loss(run(module)).backward()
    optimiser(module.parameters(), lr=0.1).step()


def other_matrix(name):
    return name.replace("_hh", "_ih") if "_hh" in name else name.replace("_ih", "_hh")


def lend(module, _):
    lent = {name: parameter.detach() * 2 for name, parameter in module.named_parameters()}
    torch.func.functional_call(module, lent, (X[0].to(next(module.parameters()).dtype),))


def scale_input(_, inputs):
    return (inputs[0] * 0.5,)


ACTIONS = {
    "deepcopy": lambda module, _: copy.deepcopy(module),
    "copy": lambda module, _: copy.copy(module),
    "pickle": lambda module, _: pickled(module),
    "save": lambda module, _: saved_and_loaded(module),
    "double": lambda module, _: module.double(),
    "float": lambda module, _: module.float(),
    "half and back": lambda module, _: module.half().float(),
    "share": lambda module, _: module.share_memory(),
    "train": lambda module, _: module.train(),
    "eval": lambda module, _: module.eval(),
    "reset": lambda module, _: module.reset_parameters(),
    "batch_first": lambda module, _: setattr(module, "batch_first", True),
    "data": lambda module, name: getattr(module, name).data[-1, -1].add_(1),
    "numpy": lambda module, name: getattr(module, name).detach().numpy()[0].fill(0.5),
    "transposed storage": lambda module, name: setattr(
        getattr(module, name), "data", -getattr(module, name).data.T.contiguous().T
    ),
    "replace": lambda module, name: setattr(
        module, name, nn.Parameter(getattr(module, name).detach().flip(0))
    ),
    "tie": lambda module, name: setattr(module, name, getattr(module, other_matrix(name))),
    "fix": lambda module, name: getattr(module, name).requires_grad_(False),
    "load": lambda module, _: module.load_state_dict({k: -v for k, v in module.state_dict().items()}),
    "assign": lambda module, _: module.load_state_dict(
        {k: -v for k, v in module.state_dict().items()}, assign=True
    ),
    "prune": lambda module, name: prune.random_unstructured(module, name, 0.5),
    "prune for good": lambda module, name: prune.remove(prune.random_unstructured(module, name, 0.5), name),
    "weight norm": lambda module, name: parametrizations.weight_norm(module, name),
    "spectral norm": lambda module, name: parametrizations.spectral_norm(module, name),
    "old spectral norm": lambda module, name: nn.utils.spectral_norm(module, name),
    "weight dropout": lambda module, name: parametrize.register_parametrization(
        module, name, nn.Dropout(0.2)
    ),
    "unparametrize": lambda module, name: parametrize.remove_parametrizations(module, name),
    "hook": lambda module, _: module.register_forward_pre_hook(scale_input),
    "lend": lend,
    "sgd": functools.partial(step, torch.optim.SGD),
    "fused sgd": functools.partial(step, functools.partial(torch.optim.SGD, fused=True)),
}
SUBJECTS = [
    lambda: nn.LSTM(5, 5),
    lambda: nn.GRU(5, 5, 2, dropout=0.3),
    lambda: nn.LSTMCell(5, 5),
    lambda: nn.RNNCell(5, 5),
]


def outcome(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def results_of(module):
    with torch.no_grad():
        with torch.random.fork_rng():
            run(module)  # how often PyTorch evaluates a parametrization depends on what its last call saw
        results = leaves(run(module))
    learning = [parameter for parameter in module.parameters() if parameter.requires_grad]
    results += torch.autograd.grad(loss(run(module)), learning, materialize_grads=True)
    return results


@pytest.mark.parametrize("seed", range(36))
def test_generated_sequences(seed):
    choices, frozen = random.Random(seed), seed % 3 == 2
    ours, theirs = twins(SUBJECTS[seed % 4](), frozen=frozen)
    names = [name for name, _ in theirs.named_parameters() if name.startswith("weight")][:2]
    for action in choices.choices(list(ACTIONS), k=8):
        name = choices.choice(names)
        print(action, name)
        try:
            changed = outcome(ACTIONS[action], theirs, name)
            theirs = changed if isinstance(changed, nn.Module) else theirs
            want = outcome(results_of, theirs)
        except (RuntimeError, ValueError, TypeError, KeyError, AttributeError):
            break  # PyTorch itself does not allow this sequence
        changed = outcome(ACTIONS[action], ours, name)
        ours = changed if isinstance(changed, nn.Module) else ours
        assert "forward" in vars(ours)
        agree(outcome(results_of, ours), want, 1e-3)
