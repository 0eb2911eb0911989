"""Which products meet raw features. Each model goes through PyTorch and ONNX, which must agree."""

import onnxruntime
import pytest
import torch
import torchscript
from raw_features import MODELS, Net, error, exported, raw_in_pytorch, spectra
from torch import nn

import mklpack.onnx as mo
from mklpack.torch import accelerate


def raw_in_onnx(model, feed):
    rows = mo.explain(model, feed, precision="int16").rows
    products = [row for row in rows if row.kind in ("MatMul", "Gemm", "Conv", "LSTM", "GRU")]
    return {row.name.split("/")[1] for row in products if row.precision != "int16" or "raw" in row.reason}


@pytest.mark.parametrize("name", MODELS)
def test_in_pytorch(best_engine, name):
    model, inputs, raw = MODELS[name]()
    with torch.no_grad():
        right = model(*inputs)
        first, second = accelerate(model, precision="int16")(*inputs), model(*inputs)
    assert raw_in_pytorch(model) == raw
    assert 0 < error(first, right) < 7e-4
    assert torch.equal(first, second)


@pytest.mark.parametrize("name", MODELS)
def test_in_onnx(name):
    model, inputs, raw = MODELS[name]()
    file, feed = exported(model, inputs)
    (right,) = onnxruntime.InferenceSession(file.SerializeToString()).run(None, feed)
    (got,) = mo.accelerate(file, precision="int16").run(None, feed)
    assert 0 < error(got, right) < 7e-4
    assert raw_in_onnx(file, feed) == raw


@pytest.mark.parametrize("name", ["a spectrum", "samples as whole numbers", "a style", "a norm spelled out"])
def test_under_torch_compile(name):
    model, inputs, raw = MODELS[name]()
    with torch.no_grad():
        right = model(*inputs)
        torch.compiler.reset()
        compiled = torch.compile(accelerate(model, precision="int16"), backend="eager")
        first, second = compiled(*inputs), compiled(*inputs)
    assert raw_in_pytorch(model, known=False) == raw
    assert 0 < error(first, right) < 7e-4
    assert torch.equal(first, second)


def test_a_graph_that_is_broken_at_a_narrowed_layer():
    class Breaking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if "frozen" in str(function):
                torch._dynamo.graph_break()
            return function(*arguments, **(keywords or {}))

    model, inputs, _ = MODELS["a spectrum"]()
    with torch.no_grad():
        right = model(*inputs)
        torch.compiler.reset()
        compiled = torch.compile(accelerate(model, precision="int16"), backend="eager")
        with Breaking(), pytest.warns(UserWarning, match="TorchFunctionMode"):
            assert error(compiled(*inputs), right) < 7e-4


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(257, 257) for _ in range(3))

    def forward(self, x, steps: int):
        even, raw = x.tanh(), x
        for _ in range(steps):
            if bool(x.sum() > 0):
                even, raw = self.a(even).tanh(), raw * 2
                even = even + self.b(raw).tanh()
        return self.c(raw) + even


def test_loops_and_branches_of_onnx():
    scripted = torchscript.script(Branches())
    file, feed = exported(scripted, (spectra(4), torch.tensor(3)))
    assert "Loop" in {node.op_type for node in file.graph.node}
    assert raw_in_onnx(file, feed) == {"b", "c"}


def test_a_gru_cell_whose_state_is_an_input_gives_even_features():
    model = Net(lambda m, x, h: m.head(m.cell(x, h)), cell=nn.GRUCell(257, 128), head=nn.Linear(128, 128))
    assert raw_in_onnx(*exported(model, (spectra(4), torch.zeros(4, 128)))) == {"cell"}


def test_narrowing_raw_features_would_do_harm(monkeypatch):
    monkeypatch.setattr("mklpack._base.dataflow.Features.are_raw", False)
    model, inputs, _ = MODELS["a spectrum"]()
    with torch.no_grad():
        right = model(*inputs)
        assert error(accelerate(model, precision="int16")(*inputs), right) > 1e-2
