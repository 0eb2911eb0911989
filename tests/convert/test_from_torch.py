"""from_torch against the modules it converts."""

import functools

import numpy as np
import pytest
import torch
import torchscript
from support import assert_close
from torch import nn
from torch.nn.utils import parametrizations, prune

import mklpack as mp
from mklpack.convert import from_torch


def trained(module):
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.2 if name.endswith("running_var") else -0.6, 0.6)
    return module.eval().requires_grad_(False)


def flat(value):
    return np.concatenate([flat(part) for part in value]) if isinstance(value, tuple) else np.ravel(value)


# A module, the shape of an input, and the options that its state dict does not record.
CASES = [
    (nn.RNN(3, 5, 2, nonlinearity="relu"), (4, 2, 3), {"nonlinearity": "relu", "batch_first": False}),
    (nn.GRU(3, 5, bias=False, batch_first=True), (4, 2, 3), {"batch_first": True}),
    (nn.LSTM(3, 5, 3, bidirectional=True, dropout=0.5), (4, 2, 3), {"batch_first": False}),
    (nn.LSTM(3, 8, 2, proj_size=2), (4, 2, 3), {"batch_first": False}),
    (nn.Linear(3, 5), (4, 2, 3), {}),
    (nn.Linear(3, 5, bias=False), (4, 3), {}),
    (nn.BatchNorm1d(3, eps=0.1, momentum=None), (4, 3), {"eps": 0.1}),
    (nn.BatchNorm2d(3, affine=False), (4, 3, 2, 2), {}),
]


@pytest.mark.parametrize(("module", "shape", "options"), CASES, ids=lambda v: str(v)[:20])
@pytest.mark.parametrize(("dtype", "tol"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_modules_and_state_dicts(engine, module, shape, options, dtype, tol):
    model = trained(nn.ModuleDict({"other": nn.Linear(2, 2), "part": module}).to(dtype))
    x = torch.randn(shape, dtype=dtype)
    for layer in (
        from_torch(module),
        from_torch(model, prefix="part."),
        from_torch(model.state_dict(), prefix="part.", **options),
        from_torch(model.state_dict(), prefix="part", **options),
        from_torch({name: tensor.numpy() for name, tensor in module.state_dict().items()}, **options),
    ):
        assert layer.dtype == x.numpy().dtype
        assert_close(flat(layer(x.numpy())), flat(module(x)), tol)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (nn.RNNCell(3, 5, nonlinearity="relu"), {"nonlinearity": "relu"}),
        (nn.GRUCell(3, 5, bias=False), {}),
        (nn.LSTMCell(3, 5), {}),
    ],
)
def test_a_cell_becomes_a_stream(engine, cell, options):
    trained(cell)
    for layer in (from_torch(cell), from_torch(cell.state_dict(), **options)):
        stream, state = layer.stream(2), None
        for x in torch.randn(3, 2, 3):
            state = cell(x, state)
            stream.step(x.numpy())
            assert_close(flat(stream.state), flat(state), 1e-5)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_goes_on_training_alike(engine, momentum):
    module = trained(nn.BatchNorm1d(3, momentum=momentum)).train()
    module(torch.randn(6, 3))
    layer, x = from_torch(module), torch.randn(6, 3)
    assert_close(layer.forward(x.numpy())[0], module(x).numpy(), 1e-5)
    for name, want in module.state_dict().items():
        assert_close(layer.state_dict()[name], want.numpy(), 1e-6)


def test_options_override_and_the_weights_are_copied(engine):
    module = trained(nn.Linear(3, 5))
    x = torch.randn(4, 3)
    want = module(x).relu().numpy()
    layer = from_torch(module, activation="relu", dtype=np.float64, backend="native")
    module.weight.zero_()
    assert (layer.dtype, layer.backend) == (np.float64, "native")
    assert_close(layer(x.numpy()), want, 1e-6)


def test_rng_seeds_dropout():
    module, x = nn.GRU(3, 9, 2, dropout=0.5), np.ones((4, 2, 3))
    a, b, c = (from_torch(module, rng=seed).forward(x)[0][0] for seed in (1, 1, 2))
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(dtype):
    module = trained(nn.Linear(3, 5).to(dtype))
    weight = from_torch(module).state_dict()["weight"]
    assert weight.dtype == np.float32
    assert np.array_equal(weight, module.weight.float().numpy())


class EveryOther(prune.BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t, default_mask):
        return default_mask * (torch.arange(t.shape[-1]) % 2)


REPARAMETRISED = {
    "pruned": lambda module, name: prune.l1_unstructured(module, name, 5),
    "pruned by a user's method": EveryOther.apply,
    "weight norm": parametrizations.weight_norm,
    "weight norm of columns": lambda module, name: parametrizations.weight_norm(module, name, 1),
    "older weight norm": nn.utils.weight_norm,
    "older weight norm of the whole": lambda module, name: nn.utils.weight_norm(module, name, None),
    "spectral norm": parametrizations.spectral_norm,
    "spectral norm of columns": lambda module, name: parametrizations.spectral_norm(module, name, dim=1),
    "older spectral norm": nn.utils.spectral_norm,
    "both": lambda module, name: (
        nn.utils.weight_norm(module, name) and prune.l1_unstructured(module, f"{name}_v", 2)
    ),
}


@pytest.mark.parametrize("how", REPARAMETRISED)
@pytest.mark.parametrize(("cls", "name"), [(nn.Linear, "weight"), (nn.LSTM, "weight_hh_l0")])
def test_computed_weights_of_a_reloaded_module(how, cls, name):
    torch.manual_seed(0)
    source, reloaded, x = cls(5, 5), cls(5, 5), torch.randn(4, 5)
    for module in source, reloaded:
        REPARAMETRISED[how](module, name)
    source(x)  # in training, so spectral norm moves its vectors
    with torch.no_grad():
        for parameter in source.parameters():
            parameter *= 1.5
        source.eval()(x)  # a hook on the result of a later one lags by a call
        want = flat(source(x))
    reloaded.load_state_dict(source.state_dict())
    options = {"batch_first": False} if cls is nn.LSTM else {}
    for layer in (
        from_torch(reloaded),
        from_torch(nn.Sequential(reloaded).state_dict(), prefix="0", **options),
    ):
        assert_close(flat(layer(x)), want, 1e-5)
    assert reloaded.training
    torch.testing.assert_close(reloaded.state_dict(), source.state_dict(), atol=0, rtol=0)


class WeightDrop(nn.Module):
    """Keeps the true weight as `_raw`, on itself or on the module, and sets a thinned one for each call."""

    def __init__(self, module, on_wrapper):
        super().__init__()
        self.module, self.on_wrapper = module, on_wrapper
        (self if on_wrapper else module).weight_hh_l0_raw = module._parameters.pop("weight_hh_l0")

    def forward(self, x):
        raw = (self if self.on_wrapper else self.module).weight_hh_l0_raw
        self.module.weight_hh_l0 = nn.functional.dropout(raw + 0, 0.5, self.training)
        return self.module(x)


@pytest.mark.parametrize("on_wrapper", [False, True])
def test_weight_drop(on_wrapper):
    model, x = trained(WeightDrop(nn.LSTM(3, 5), on_wrapper)), torch.randn(4, 3)
    want = flat(model(x))
    model.train()(x)
    with pytest.warns(UserWarning, match="weight drop"):
        layer = from_torch(model, prefix="module.")
    assert_close(flat(layer(x)), want, 1e-5)
    assert_close(flat(from_torch(model.state_dict(), prefix="module.", batch_first=False)(x)), want, 1e-5)
    if on_wrapper:
        with pytest.warns(UserWarning, match="weight_hh_l0 is not a parameter"):
            from_torch(model.module)


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_pre_hook,
        nn.Module.register_forward_hook,
        lambda _, hook: nn.modules.module.register_module_forward_pre_hook(hook),
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_other_hooks_are_named_and_not_run(register):
    def rescale(*arguments):
        raise AssertionError

    module = nn.GRU(3, 5)
    with register(module, rescale), pytest.raises(TypeError, match=r"hook.*rescale.*state_dict"):
        from_torch(module)


@pytest.mark.parametrize("cls", [nn.Linear, nn.LSTM, nn.GRU, nn.GRUCell])
def test_a_quantised_state_dict_is_refused_as_such(cls):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(cls(3, 5)))
    with pytest.raises(ValueError, match="is quantised"):
        from_torch(model.state_dict(), prefix="0.")


def test_an_accelerated_module_converts():
    from mklpack.torch import accelerate

    assert isinstance(from_torch(accelerate(nn.GRU(3, 5))), mp.GRU)


def test_modules_that_pytorch_has_converted():
    module = trained(nn.Sequential(nn.Linear(3, 5)))
    with pytest.raises(TypeError, match="Linear is quantised"):
        from_torch(torch.ao.quantization.quantize_dynamic(module), prefix="0.")
    scripted, x = torchscript.script(module), torch.randn(4, 3)
    with pytest.raises(TypeError, match=r"TorchScript.*state_dict"):
        from_torch(scripted, prefix="0.")
    assert_close(from_torch(scripted.state_dict(), prefix="0.")(x.numpy()), module(x).numpy(), 1e-5)


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x)


GRU_WEIGHTS = nn.GRU(3, 5).state_dict()


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (nn.RNN(3, 5).state_dict(), {}, ValueError, "nonlinearity"),
        (nn.Conv1d(3, 5, 1), {}, TypeError, "got Conv1d"),
        (nn.Conv1d(3, 5, 1).state_dict(), {}, ValueError, "2-axis 'weight'"),
        (Residual(3, 3), {}, TypeError, "own __call__, forward"),
        (nn.BatchNorm1d(3, track_running_stats=False), {}, ValueError, "running statistics"),
        (nn.Sequential(nn.GRU(3, 5)).state_dict(), {}, ValueError, r"prefix '' .* \['0\.'\]"),
        (nn.Sequential(nn.GRU(3, 5)), {"prefix": "1."}, ValueError, "prefix '1.'"),
        (GRU_WEIGHTS, {"prefix": None}, TypeError, "prefix"),
        (GRU_WEIGHTS, {"hidden_size": 6, "batch_first": True}, ValueError, "shape"),
        (GRU_WEIGHTS, {"colour": 6, "batch_first": True}, TypeError, "colour"),
        ({**GRU_WEIGHTS, "weight_hh_l0": torch.zeros(10, 5)}, {}, ValueError, "1, 3 or 4"),
        ({**GRU_WEIGHTS, "gain": torch.zeros(5)}, {"batch_first": True}, ValueError, "gain"),
        (GRU_WEIGHTS, {}, ValueError, "pass batch_first=True or False"),
        (nn.RNN(3, 5).state_dict(), {}, ValueError, "nonlinearity.*and batch_first"),
        ({"epoch": 3, "model": GRU_WEIGHTS}, {}, ValueError, r"checkpoint.*\['model'\]"),
        (nn.GRU(3, 5, device="meta"), {}, ValueError, "meta device"),
        (parametrizations.orthogonal(nn.Linear(3, 3)).state_dict(), {}, ValueError, "pass the module"),
        ({}, {}, ValueError, "prefix"),
        ("model.pt", {}, TypeError, "module_or_state_dict"),
    ],
)
def test_errors(source, options, error, message):
    with pytest.raises(error, match=message):
        from_torch(source, **options)


def test_an_rnn_goes_by_its_mode_as_pytorch_does():
    module, x = nn.RNN(3, 5), torch.randn(4, 2, 3)
    module.nonlinearity = "relu"
    assert_close(from_torch(module)(x)[0], module(x)[0].detach().numpy(), 1e-5)


def test_a_class_with_its_own_call_is_refused():
    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.raises(TypeError, match="own __call__"):
        from_torch(Doubled(3, 5))


def test_a_forward_patched_on_the_class_is_refused(monkeypatch):
    plain, module = nn.Linear.forward, nn.Linear(3, 5)
    module.forward = module.forward  # as removing an offloading hook leaves it
    assert isinstance(from_torch(module), mp.Linear)
    monkeypatch.setattr(nn.Linear, "forward", functools.wraps(plain)(lambda self, x: 2 * plain(self, x)))
    with pytest.raises(TypeError, match="own __call__, forward"):
        from_torch(nn.Linear(3, 5))


@pytest.mark.parametrize("then", ["nothing", "another weight is assigned"])
def test_edited_flat_weights(then):
    module, x = trained(nn.LSTM(3, 5)), torch.randn(4, 2, 3)
    module._flat_weights[1] = 3 * module.weight_hh_l0
    if then != "nothing":
        module.bias_ih_l0 = nn.Parameter(torch.ones(20), requires_grad=False)
    assert_close(flat(from_torch(module)(x)), flat(module(x)), 1e-5)
