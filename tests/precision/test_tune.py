"""`tune` through both doors. Nothing here depends on how long anything takes."""

import copy
import json
import random
import threading

import numpy as np
import pytest
import torch
from datafiles import data_file
from onnx_sessions import floats
from onnxruntime import OrtValue
from raw_features import Net, dense, error, exported, speech
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import mklpack.onnx as mo
from mklpack._base import tuning
from mklpack.torch import accelerate, explain, tune

TIMES = {"float32": 1, "int16": 0.6, "bfloat16": 1.1, "int8": 0.3}


@pytest.fixture(autouse=True)
def narrower_is_quicker(monkeypatch):
    """The layers are profiled, and then given the times of a table."""
    search = tuning.tune

    def with_fixed_times(subject, tolerance):
        profile = subject.profile
        subject.profile = lambda plan: {name: TIMES[plan[name]] for name in profile(plan) if name in plan}
        return search(subject, tolerance)

    monkeypatch.setattr(tuning, "tune", with_fixed_times)
    monkeypatch.setattr(tuning, "_MOST_ROUNDS", 2)
    monkeypatch.setattr(tuning._Search, "race", lambda _, choices: choices[0])
    torch.manual_seed(0)


def in_pytorch(model, examples, **options):
    """Return a plan by the names of modules, and the model in it."""
    plan = tune(model, examples, **options)
    return plan, torch.no_grad()(accelerate(copy.deepcopy(model), precision=json.loads(json.dumps(plan))))


def in_onnx(model, examples, **options):
    file, feed = exported(model, examples[0] if examples else (torch.ones(2, 1, 256),))
    plan = mo.tune(
        file, ({name: x.numpy() for name, x in zip(feed, each, strict=True)} for each in examples), **options
    )
    session = mo.accelerate(file, precision=json.loads(json.dumps(plan)))
    by_module = {name.split("/")[1].removesuffix("_1"): precision for name, precision in plan.items()}
    return by_module, lambda x: session.run(None, {"input0": x.numpy()})[0]


both_doors = pytest.mark.parametrize("door", [in_pytorch, in_onnx])


def touchy():
    """The output is a small difference between two results of one layer, and a result of another."""

    def forward(m, x):
        return 100 * (m.touchy((x * 1.01).tanh()) - m.touchy(x.tanh())) + m.calm(x.sin())

    return Net(forward, touchy=nn.Linear(256, 2048), calm=nn.Linear(256, 2048))


@both_doors
@pytest.mark.parametrize(
    ("tolerance", "plan"),
    [
        (10, {"touchy": "int8", "calm": "int8"}),
        (3e-2, {"touchy": "int16", "calm": "int8"}),
        (1e-3, {"touchy": "float32", "calm": "int16"}),
    ],
)
def test_a_plan_is_as_narrow_as_the_tolerance_allows(door, tolerance, plan):
    model, inputs = touchy(), torch.randn(5, 16, 256)
    found, fast = door(model, [(x,) for x in inputs[:2]], tolerance=tolerance)
    assert found == plan
    with torch.no_grad():
        errors = [error(fast(x), model(x)) for x in inputs]
    assert max(errors[:2]) <= tolerance and max(errors) <= 2 * tolerance


@both_doors
def test_every_kind_of_product_is_tuned(door):
    def forward(m, x):
        return m.head(m.gru(m.conv(m.first(x).relu().transpose(1, 2)).tanh().permute(2, 0, 1))[0])

    model = Net(forward, first=dense(), conv=nn.Conv1d(256, 64, 5), gru=nn.GRU(64, 128), head=dense(128))
    plan, _ = door(model, [(torch.randn(1, 60, 256),)], tolerance=0.5)
    assert plan == dict.fromkeys(["first", "conv", "gru", "head"], "int8")


@both_doors
def test_what_decides_a_length_is_not_narrowed(door):
    model, inputs = speech()
    model.durations.weight.data *= 1e-6  # so no example would show a change
    plan, _ = door(model, [inputs], tolerance=0.5)
    assert plan == {"durations": "float32", "decoder": "int8"}


@both_doors
@pytest.mark.parametrize(
    ("function", "examples", "tolerance", "message"),
    [
        (lambda m, x: m.layer(x), 0, 1e-2, "is empty"),
        (lambda m, x: m.layer(x + torch.randn_like(x)), 1, 1e-2, "changes from run to run"),
        (lambda m, x: m.layer(x).log(), 1, 1e-2, "NaN in its output.* on example 0"),
        (lambda m, x: m.layer(x), 1, 0, "tolerance must be positive"),
        (lambda m, x: m.layer(x), 1, float("nan"), "tolerance must be positive"),
        (lambda m, x: m.gru(x)[0], 1, 1e-12, "no plan meets a tolerance of 1e-12: even float32"),
    ],
)
def test_what_cannot_be_tuned_gets_a_clear_error(door, function, examples, tolerance, message):
    model = Net(function, layer=dense(), gru=nn.GRU(256, 64))
    with pytest.raises(ValueError, match=message):
        door(model, [(torch.randn(2, 1, 256),)] * examples, tolerance=tolerance)


def test_one_example_is_not_taken_for_several():
    x = torch.ones(2, 256)
    with pytest.raises(TypeError, match=r"give \[example\]"):
        tune(dense(), x)
    with pytest.raises(TypeError, match=r"give \[feed\]"):
        mo.tune(*exported(dense(), (x,)))


def test_every_form_of_call_and_result():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.unused = nn.GRU(8, 64), dense()

        def forward(self, x, state=None):
            y, h = self.gru(x, state)
            return {"y": y, "h": torch.distributions.Normal(h, 1), "count": len(h)}

    x = torch.randn(5, 2, 8)
    examples = [x, (x, torch.ones(1, 2, 64)), {"x": x}, [x], pack_sequence([x[:, 0], x[:3, 1]])]
    assert tune(Model(), iter(examples), tolerance=1e-3) == {"gru": "int16"}


@pytest.mark.parametrize("accelerated", [False, True])
def test_nothing_is_changed(accelerated):
    def forward(m, x):
        m.calls += 1
        torch.rand(1), np.random.rand(), random.random()
        return m.layer(m.norm(x.mul_(2)))

    with pytest.warns(FutureWarning, match="weight_norm"):
        layer = nn.utils.weight_norm(dense())
    model = Net(forward, norm=nn.BatchNorm1d(256), layer=layer, calls=0, lock=threading.Lock()).train()
    if accelerated:
        accelerate(model, precision="int16")
    x = torch.randn(8, 256)

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1:3], random.getstate()
        tensors = [each.tolist() for each in (x, *model.state_dict().values())]
        return repr(generators), tensors, repr(model), model.calls, model.training

    before = state()
    assert tune(model, [x], tolerance=0.1) == {"layer": "int8"}
    assert state() == before


def test_weights_that_a_call_writes_to_are_not_changed():
    def forward(m, x):
        m.layer.weight.data.clamp_(-0.01, 0.01)
        return m.layer(x)

    model, x = Net(forward, layer=dense()), torch.randn(8, 256)
    before = model.layer.weight.clone()
    tune(model, [x]), explain(model, x)
    assert torch.equal(model.layer.weight, before)


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("holder", ["an attribute", "a list", "a tuple", "a hook", "a wrapper"])
def test_layers_that_a_closure_calls_are_the_copys(holder, accelerated):
    model = nn.Sequential(nn.BatchNorm1d(256), nn.Tanh(), dense())
    outer = Net(lambda m, x: m.apply_it(x), model=model, apply_it=torch.clone)
    if holder == "an attribute":
        outer.apply_it = lambda x: model(x)
    elif holder in ("a list", "a tuple"):
        outer.steps = (list if holder == "a list" else tuple)([lambda x: model(x)])
        outer.function = lambda m, x: m.steps[0](x)
    elif holder == "a hook":
        outer.register_forward_hook(lambda _, inputs, y: model(y))
    else:
        outer.forward = torch.no_grad()(model.forward)
    if accelerated:
        accelerate(outer, precision="int8")
    assert tune(outer, [torch.randn(8, 256)], tolerance=1e-3) == {"model.2": "int16"}
    assert not model[0].running_mean.any()


def test_a_compiled_model():
    model = torch.compile(
        nn.Sequential(nn.Tanh(), dense()), backend=lambda *_: pytest.fail("it was compiled")
    )
    assert tune(model, [torch.randn(8, 256)], tolerance=1e-3) == {"_orig_mod.1": "int16"}


def test_a_branch_that_no_feed_takes_is_not_narrowed():
    path = data_file("silero-vad", "silero_vad/data/silero_vad.onnx")
    feed = {"input": floats(4, 576), "state": floats(2, 4, 128), "sr": np.array(16000)}
    plan = mo.tune(path, [feed], tolerance=1)
    assert plan and all(name.startswith("16k") for name in plan)


def test_a_cast_of_indices_rounds_nothing():
    def forward(m, x):
        y = m.layer(x.tanh())
        return y + (y + 100 * torch.arange(256)).topk(1)[1].int()

    file, feed = exported(Net(forward, layer=dense()), (torch.randn(8, 256),))
    values = {name: OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}
    assert set(mo.tune(file, [values]).values()) == {"int8"}


def test_a_converted_file_is_refused(tmp_path):
    recurrent = Net(lambda m, x: m.gru(x)[0], gru=nn.GRU(256, 64))
    file, feed = exported(recurrent, (torch.ones(8, 1, 256),))
    mo.convert(file, tmp_path / "fast.onnx")
    with pytest.raises(ValueError, match="tune the original"):
        mo.tune(tmp_path / "fast.onnx", [feed])


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_shown_on_a_terminal_alone(terminal, monkeypatch, capsys):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    tune(dense(), [torch.ones(2, 256)])
    out, err = capsys.readouterr()
    assert not out and ("trying int16" in err if terminal else not err)
