"""`explain` through both doors, and the report."""

import time

import numpy as np
import pytest
import torch
import torchscript
from onnx import helper
from onnx_sessions import floats, model_of
from raw_features import Net, dense, exported, on_spectra, spectra
from torch import nn

import mklpack.onnx as mo
from mklpack._base.report import NO_SUCH_OPERATOR, Report, Timed
from mklpack.convert import from_torch
from mklpack.torch import accelerate, explain


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def by_name(report):
    shares = [row.share for row in report.rows]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    return {row.name: row for row in report.rows}


def recogniser():
    def forward(m, x):
        y = m.gru(m.first(x).relu())[0]
        return m.image(m.head(y)[None]).softmax(-1)

    return Net(forward, first=on_spectra(), gru=nn.GRU(256, 128), head=dense(128), image=nn.Conv2d(20, 2, 3))


def test_in_pytorch():
    rows = by_name(explain(accelerate(recogniser(), precision="int8"), spectra(20, 8)))
    assert {name: row[1:4] for name, row in rows.items()} == {
        "": ("Net", False, None),
        "first": ("Linear", True, "int16"),
        "gru": ("GRU", True, "int8"),
        "head": ("Linear", True, "int8"),
        "image": ("Conv2d", False, None),
    }
    assert "raw features. " in rows["first"].reason and not rows["gru"].reason
    assert rows["image"].reason == NO_SUCH_OPERATOR and "softmax" in rows[""].reason


def test_in_onnx():
    rows = by_name(
        mo.explain(*exported(recogniser(), (spectra(20, 8),)), precision={"": "int8", "/head": "int16"})
    )
    assert rows["/first/MatMul"][1:4] == ("MatMul", True, "int16")
    assert "raw features. " in rows["/first/MatMul"].reason
    assert rows["/gru/GRU"][1:4] == ("GRU", True, "int8") and not rows["/gru/GRU"].reason
    assert rows["/head/MatMul"].precision == "int16"
    assert not rows["/image/Conv"].accelerated and rows["/image/Conv"].share > 0
    assert rows["/Softmax"].reason == NO_SUCH_OPERATOR


def test_nodes_without_names_of_which_none_is_taken():
    feed, nodes = (
        {"X": floats(3, 8)},
        [helper.make_node("MatMul", ["X", "B"], ["P"]), helper.make_node("Erf", ["P"], ["Y"])],
    )
    rows = by_name(mo.explain(model_of(nodes, {"B": floats(8, 2)}, feed), feed))
    assert set(rows) == {"P", "Y"} and "too small" in rows["P"].reason and rows["Y"].share > 0


def test_a_converted_file(tmp_path):
    file, feed = exported(recogniser(), (spectra(20, 8),))
    mo.convert(file, tmp_path / "fast.onnx")
    assert by_name(mo.explain(tmp_path / "fast.onnx", feed))["/gru/GRU"].accelerated


def test_a_model_that_was_not_accelerated():
    report = explain(recogniser(), spectra(20, 8))
    assert report.share == 0 and "Call accelerate" in by_name(report)["gru"].reason


def test_a_scripted_part():
    model = nn.Sequential(torchscript.script(nn.Sequential(dense(), nn.Tanh())), nn.Tanh(), dense())
    rows = by_name(explain(accelerate(model, precision="int16"), torch.ones(16, 256)))
    assert "TorchScript" in rows["0.0"].reason and rows["2"].precision == "int16"


def test_a_swapped_module_that_is_never_called():
    model = accelerate(nn.TransformerEncoderLayer(256, 4, 256, batch_first=True).eval(), precision="int16")
    x = torch.randn(2, 30, 256)
    rows = by_name(explain(model, src=x))
    for name in "linear1", "linear2", "self_attn.out_proj":
        assert not rows[name].accelerated and rows[name].share == 0 and "never called" in rows[name].reason
    rows = by_name(explain(model.train(), x))
    assert rows["linear1"].precision == "int16" and not rows["self_attn.out_proj"].accelerated


def test_the_remedy_for_a_transformer_works():
    model = accelerate(nn.TransformerEncoderLayer(256, 4, 256, batch_first=True).eval(), precision="int16")
    x = torch.randn(2, 30, 256)
    assert "torch.backends.mha.set_fastpath_enabled(False)" in by_name(explain(model, x))["linear1"].reason
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert by_name(explain(model, x))["linear1"].precision == "int16"
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_the_remedy_for_raw_features_works():
    model, x = accelerate(nn.Sequential(dense(), dense()), precision="int8"), torch.randn(8, 256)
    assert "raw_features=False" in by_name(explain(model, x))["1"].reason
    accelerate(model[1], precision="int8", raw_features=False)
    rows = by_name(explain(model, x))
    assert (rows["0"].precision, rows["1"].precision, rows["1"].reason) == ("int16", "int8", "")
    assert np.array_equal(model[1](x), from_torch(model[1]).quantize("int8")(x.numpy()))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model(in_place):
    model = accelerate(recogniser(), precision={"head": "int8"})
    model = (model.compile(backend="eager") or model) if in_place else torch.compile(model, backend="eager")
    rows = {row.name.removeprefix("_orig_mod."): row for row in explain(model, spectra(20, 8))}
    assert (rows["first"].precision, rows["gru"].precision, rows["head"].precision) == (
        None,
        "float32",
        "int8",
    )
    assert "torch.compile" in rows["first"].reason


def test_layers_that_run_as_one():
    layers = nn.Tanh(), nn.Conv1d(64, 64, 3), nn.BatchNorm1d(64), nn.ELU(), nn.Conv1d(64, 64, 3)
    rows = by_name(
        explain(accelerate(nn.Sequential(*layers).eval(), precision="int16"), torch.randn(1, 64, 500))
    )
    assert rows["1"].precision == rows["4"].precision == "int16"
    assert rows["1"].share > 0 < rows["4"].share


def test_a_call_that_is_left_says_what_to_do():
    model = accelerate(nn.Conv1d(64, 64, 3))
    with torch.enable_grad():
        (row,) = explain(model, torch.randn(1, 64, 500))
    assert not row.accelerated and "torch.no_grad()" in row.reason


@pytest.mark.parametrize(("stride", "length", "cause"), [(2, 4, "rows are too short"), (9, 900, "stride")])
def test_pooling_that_would_not_gain_says_why(stride, length, cause):
    (row,) = explain(accelerate(nn.AvgPool1d(stride)), torch.ones(2**15 // length, length))
    assert not row.accelerated and cause in row.reason


def test_time_goes_to_the_innermost_module():
    model = Net(lambda m, x: m.gru(m.slow(x)), slow=Net(lambda _, x: time.sleep(0.02) or x), gru=nn.GRU(2, 2))
    assert explain(accelerate(model), torch.ones(1, 2)).rows[0].name == "slow"


def test_nothing_is_changed():
    model = accelerate(nn.Sequential(nn.BatchNorm1d(256), nn.Dropout(), dense()), precision="int16")
    x, generator = torch.randn(8, 256), torch.get_rng_state()
    explain(model, x)
    assert torch.equal(torch.get_rng_state(), generator) and not model[0].running_mean.any()


def test_lazy_layers_stay_lazy():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    explain(model, torch.randn(4, 5))
    assert model(torch.randn(4, 6)).shape == (4, 8)


def test_names_stay_text():
    name = "[bold]<script>:smile:\x1b[2J" + "x" * 200
    report = Report("PyTorch", [Timed(name, "Linear", None, 1, "[/why]")])
    assert name.replace("\x1b", "\\x1b") in str(report) and "(1) [/why]" in str(report)
    assert "&lt;script&gt;" in report._repr_html_() and "<script>" not in report._repr_html_()


def test_a_long_report_sums_up_its_trifles():
    trifles = [Timed(f"shape{index}", "Shape", None, 0.1, NO_SUCH_OPERATOR) for index in range(100)]
    report = Report("ONNX Runtime", [*trifles, Timed("gru", "GRU", "int8", 90, "")])
    assert len(report.rows) == 101
    assert [line.split() for line in str(report).splitlines()[2:]] == [
        ["gru", "GRU", "mklpack", "int8", "90.0%"],
        ["100", "more", "10.0%"],
    ]
