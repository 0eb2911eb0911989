"""`mklpack bench model.onnx`. Nothing here depends on how long anything takes."""

import json
import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from datafiles import data_file
from onnx import helper
from onnx_sessions import floats, model_of
from raw_features import exported, speech

from mklpack.__main__ import main
from mklpack.bench.entrants import PRECISIONS
from mklpack.bench.onnx_inputs import made_up

BRIEFLY = ["--time", "0.0001", "--rounds", "1"]


def saved(path, node, stored):
    model = model_of([node], stored, {})
    model.graph.input.append(helper.make_tensor_value_info("X", 1, ["steps", "batch", 8]))
    onnx.save(model, path)
    return str(path)


@pytest.fixture
def gru(tmp_path):
    stored = {"W": floats(1, 96, 8, scale=0.2), "R": floats(1, 96, 32, scale=0.2)}
    return saved(
        tmp_path / "gru.onnx", helper.make_node("GRU", ["X", *stored], ["Y"], hidden_size=32), stored
    )


def test_it_reports_the_share_and_each_precision(gru, capsys):
    assert main(["bench", gru, "--threads", "1", "2", "--json", *BRIEFLY]) == 0
    document, table = capsys.readouterr()
    assert "'X' (100, 1, 8)" in table
    assert re.search(r"\nY +GRU +mklpack +float32 +100.0%", table)
    rows = {(row["name"], row["threads"]): row for row in json.loads(document)["rows"]}
    assert list(rows) == [(name, n) for n in (1, 2) for name in ("onnxruntime", "float32", *PRECISIONS)]
    assert rows["float32", 1]["difference"] < 1e-5 < rows["int8", 1]["difference"] < 0.1
    assert rows["int8", 2]["speedup"] == rows["onnxruntime", 2]["seconds"] / rows["int8", 2]["seconds"]


def test_inputs_may_be_in_numpys_default_type(gru, tmp_path, capsys):
    np.savez(tmp_path / "feed.npz", X=np.ones((3, 1, 8), np.float64))
    assert main(["bench", gru, "--inputs", str(tmp_path / "feed.npz"), *BRIEFLY]) == 0
    assert "inputs: 'X' (3, 1, 8)" in capsys.readouterr().out


def test_it_says_why_a_node_is_left(tmp_path, capsys):
    path = saved(tmp_path / "small.model", helper.make_node("MatMul", ["X", "B"], ["Y"]), {"B": floats(8, 2)})
    assert main(["bench", path, *BRIEFLY]) == 0
    assert re.search(
        r"Y +MatMul +ONNX Runtime +100.0% +\(1\)\s+\(1\) it is too small", capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("name", "declared", "shape"),
    [
        ("image", [1, 1, 64, "width"], (1, 1, 64, 128)),
        ("image", [1, 1, 64, None], (1, 1, 64, 128)),
        ("image", ["unk__1", 3, "unk__2", "unk__3"], (1, 3, 128, 128)),
        ("x", [1, "unk__1", 80], (1, 100, 80)),
        ("x", ["unk__1", 1, 80], (100, 1, 80)),
        ("x", ["time", None, 80], (100, 1, 80)),
        ("x", [None, 80], (1, 80)),
        ("wave", [None, 1, None], (1, 1, 16000)),
        ("wave", [None], (16000,)),
        ("state", [2, None, 128], (2, 1, 128)),
    ],
)
def test_a_made_up_input_is_one_example_of_some_length(name, declared, shape):
    assert made_up([SimpleNamespace(name=name, shape=declared, type="tensor(float)")])[name].shape == shape


def test_made_up_settings_are_ones():
    assert (made_up([SimpleNamespace(name="scales", shape=[3], type="tensor(float)")])["scales"] == 1).all()


def test_a_changed_length_is_named(tmp_path, capsys):
    onnx.save(exported(*speech())[0], tmp_path / "speech.onnx")
    assert main(["bench", str(tmp_path / "speech.onnx"), "--precisions", "int8", "--json", *BRIEFLY]) == 0
    document, table = capsys.readouterr()
    assert re.search(r"int8 .* has the shape \(\d+, 256\), not \(\d+, 256\)", table)
    assert json.loads(document)["rows"][-1]["difference"] is None


def test_given_inputs_reach_the_nodes_in_a_branch(tmp_path, capsys):
    np.savez(tmp_path / "feed.npz", input=floats(4, 576), state=floats(2, 4, 128), sr=16000)
    path = data_file("silero-vad", "silero_vad/data/silero_vad.onnx")
    flags = ["--inputs", str(tmp_path / "feed.npz"), "--precisions", "int8", "--json", *BRIEFLY]
    assert main(["bench", str(path), *flags]) == 0
    document = json.loads(capsys.readouterr().out)
    assert 0 < document["shares"]["float32"] < 1
    assert [row["name"] for row in document["rows"]] == ["onnxruntime", "float32", "int8"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("missing.onnx", "no file 'missing.onnx'"),
        ("text.onnx", "cannot load 'text.onnx'"),
        ("gru.onnx quick", "one ONNX file"),
        ("--inputs feed.npz", "one ONNX file"),
        ("gru.onnx --layers lstm", "--layers"),
        ("gru.onnx --time 0", "--time"),
        ("gru.onnx --inputs missing.npz", "--inputs: cannot read"),
        ("gru.onnx --inputs text.onnx", "--inputs: cannot read"),
        ("gru.onnx --inputs pickled.npz", "--inputs: cannot read"),
        ("gru.onnx --inputs feed.npz", "'feed.npz' does not suit"),
    ],
)
def test_a_bad_argument_gets_one_line(flags, named, gru, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.onnx").write_text("not a model")
    np.savez("feed.npz", X=floats(3, 1, 7))
    np.savez("pickled.npz", X=np.array([{}]))
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
