"""How PyTorch's dataflow is learned: from any entry, in any thread, by copies, and once."""

import copy
import io
import sys
import threading

import pytest
import torch
from raw_features import Net, dense, error, on_spectra, raw_in_pytorch, spectra
from torch import nn

from mklpack.torch import Mamba, Mamba2, accelerate, restore
from mklpack.torch._dataflow import first_call


@pytest.fixture(autouse=True)
def nothing_is_left_on():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    assert not first_call.watches and not torch._C._len_torch_function_stack() and sys.getprofile() is None


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(on_spectra(), nn.ReLU(), dense())
        self.norm, self.head = nn.LayerNorm(256), dense()
        self.other, self.after_other = on_spectra(), dense()

    def forward(self, x, other=False):
        y = self.after_other(self.other(x).relu()) if other else self.front(x)
        return self.head(y.tanh())

    def infer(self, x):
        return self.head(self.front(x).tanh())


def narrowed():
    plain = Recogniser()
    return accelerate(copy.deepcopy(plain), precision="int16"), plain


def check(call, model, plain, x):
    first = call(model, x)
    assert 1e-6 < error(first, call(plain, x)) < 7e-4
    assert torch.equal(first, call(model, x))


ENTRIES = {
    "a call": lambda model, x: model(x),
    "keywords": lambda model, x: model(x=x),
    "forward": lambda model, x: model.forward(x),
    "a method": lambda model, x: model.infer(x),
    "inference mode": lambda model, x: torch.inference_mode()(model)(x),
    "a default device": lambda model, x: _on_the_cpu(model.infer, x),
}


def _on_the_cpu(call, x):
    with torch.device("cpu"):
        return call(x)


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_entry(entry):
    model, plain = narrowed()
    check(ENTRIES[entry], model, plain, spectra(12))
    assert raw_in_pytorch(model, known=False) == {"front.0", "other", "after_other"}


def test_a_part_that_is_called_directly():
    model, plain = narrowed()
    check(lambda model, x: model.front(x), model, plain, spectra(12))
    assert raw_in_pytorch(model.front) == {"0"}


def test_a_branch_that_is_first_taken_later():
    model, plain = narrowed()
    model(spectra(12))
    check(lambda model, x: model(x, other=True), model, plain, spectra(12))
    assert raw_in_pytorch(model) == {"front.0", "other"}


def test_later_calls_are_not_watched(monkeypatch):
    model, _ = narrowed()
    model(spectra(12))
    monkeypatch.setattr(first_call, "Watch", None)
    model(spectra(3))
    wired = {name for name, module in model.named_modules() if module._compiled_call_impl}
    assert wired == {"norm", "other", "after_other"}


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("after_a_call", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_gives_the_same_bits(duplicate, after_a_call):
    model = accelerate(nn.Sequential(nn.Embedding(9, 256), dense(), nn.Tanh(), dense()), precision="int16")
    words = torch.arange(9)
    if after_a_call:
        model(words)
    other = duplicate(model)
    assert torch.equal(other(words), model(words))
    assert raw_in_pytorch(other) == set()


def test_a_clone_of_the_attributes_has_its_own_layers():
    model, _ = narrowed()
    clone = object.__new__(Recogniser)
    clone.__dict__ = model.__dict__.copy()
    clone._modules = model._modules | {"head": nn.Identity()}
    x = spectra(3)
    assert torch.equal(clone(x), model.front(x).tanh())


def test_threads_that_start_together_agree():
    model, _ = narrowed()
    x, results, start = spectra(12), [], threading.Barrier(6)

    def work():
        start.wait()
        with torch.no_grad():
            results.extend(model(x) for _ in range(3))

    threads = [threading.Thread(target=work) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 18 and all(torch.equal(each, results[0]) for each in results)
    assert raw_in_pytorch(model, known=False) == {"front.0", "other", "after_other"}


@pytest.mark.parametrize("entry", ["a call", "a method"])
def test_a_first_call_that_raises(entry):
    model, plain = narrowed()
    with pytest.raises(RuntimeError, match="shapes"):
        ENTRIES[entry](model, torch.zeros(3, 5))
    check(ENTRIES[entry], model, plain, spectra(12))
    assert raw_in_pytorch(model, known=False) == {"front.0", "other", "after_other"}


def test_a_profiler_that_starts_amid_a_method_leaves_no_watch_on():
    def forward(m, x):
        y = m.first(x)
        sys.setprofile(None)
        return m.second(y)

    accelerate(Net(forward, first=on_spectra(), second=dense()), precision="int16").forward(spectra(3))
    assert not first_call.watches


def test_a_loop_that_starts_from_zeros():
    def forward(m, x):
        last, state = torch.zeros_like(x[0]), x.new_zeros(3, 256)
        for frame in x:
            state, last = (
                (m.delayed(last) + m.hidden(state) + m.both(torch.cat([state.tanh(), last], 1))).tanh(),
                frame,
            )
        return state

    plain = Net(forward, delayed=on_spectra(), hidden=dense(), both=dense(513))
    model = accelerate(copy.deepcopy(plain), precision="int16")
    check(ENTRIES["a call"], model, plain, spectra(4, 3))
    assert raw_in_pytorch(model) == {"delayed", "both"}


def test_writes_in_place_and_through_views():
    def forward(m, x):
        both, states = torch.zeros(3, 257), torch.empty(2, 3, 256)
        both[:, 1:].copy_(x[:, 1:])
        both[:, 0] = 1
        states[0] = states[1] = m.first(both).relu_()
        return m.second(states) + m.third(torch.from_numpy(x.numpy()))

    model = accelerate(
        Net(forward, first=on_spectra(), second=dense(), third=on_spectra()), precision="int16"
    )
    model(spectra(3))
    assert raw_in_pytorch(model) == {"first", "third"}


def test_attention_keeps_its_own_path():
    layer = nn.TransformerEncoderLayer(256, 4, 256, batch_first=True)
    plain = nn.Sequential(on_spectra(), layer, dense()).eval()
    model = accelerate(copy.deepcopy(plain), precision="int16")
    check(ENTRIES["a call"], model, plain, spectra(2, 6))
    assert raw_in_pytorch(model) == {"0"}


@pytest.mark.parametrize("mixer", [Mamba, Mamba2])
@pytest.mark.parametrize("steps", [False, True])
def test_only_the_first_projection_of_a_mamba_is_raw(mixer, steps):
    model = accelerate(nn.Sequential(mixer(128), mixer(128)), precision="int16")
    if steps:
        model[0].step(torch.randn(2, 1, 128), *model[0].allocate_inference_cache(2, 1))
        assert raw_in_pytorch(model[0], known=False) - {"conv1d"} == {"in_proj"}
    else:
        model(torch.randn(2, 5, 128))
        assert raw_in_pytorch(model, known=False) - {"0.conv1d", "1.conv1d"} == {"0.in_proj"}


def test_a_trace_is_no_first_call():
    model, plain = narrowed()
    torch.fx.symbolic_trace(model.front)
    check(ENTRIES["a call"], model, plain, spectra(12))
    assert raw_in_pytorch(model.front) == {"0"}


@pytest.mark.parametrize("undo", [restore, accelerate])
def test_a_model_that_is_not_narrowed_has_no_wires(undo):
    model = undo(narrowed()[0])
    assert not any(
        module._compiled_call_impl or first_call.WIRE in vars(module) for module in model.modules()
    )
