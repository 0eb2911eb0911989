"""Folders and files whose names are outside ASCII, and streams whose encoding lacks those letters."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_samples import FEEDS, tagger
from workload import run

import mklpack as mp

NAME = "Zoë 模型 🙂"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / NAME).mkdir()
    onnx.save(tagger(), folder / f"{NAME}.onnx")
    return folder


def test_mklpack_its_temporary_files_and_the_users_all_lie_in_one(folder):
    shutil.copytree(
        Path(mp.__file__).parent, folder / "mklpack", ignore=shutil.ignore_patterns("*.h", "*.cpp")
    )
    script = """
import sys
from pathlib import Path

folder = Path(sys.argv[1])
sys.path.insert(0, str(folder))
import numpy as np, onnx, onnxruntime, mklpack as mp, mklpack.onnx as mo, workload
from onnx_samples import FEEDS
assert folder in Path(mo.library_path()).parents

for backend in workload.backends():
    layer, x = mp.GRU(3, 4, backend=backend), np.ones((2, 1, 3))
    mp.save(folder / folder.name, {folder.name: layer})
    np.testing.assert_allclose(mp.load(folder / folder.name)[folder.name](x)[0], layer(x)[0], atol=1e-6)

model, fast, apart = (folder / f"{folder.name}{end}.onnx" for end in ("", " fast", " apart"))
onnx.save(onnx.load(model), apart, save_as_external_data=True, location=f"{folder.name}.data")
want = onnxruntime.InferenceSession(model).run(None, FEEDS)[0]
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(mo.library_path())
for source in model, apart:
    mo.convert(source, fast)
    assert any(node.domain == "ai.mklpack" for node in onnx.load(fast).graph.node)
    for session in onnxruntime.InferenceSession(fast, options), mo.accelerate(source):
        np.testing.assert_allclose(session.run(None, FEEDS)[0], want, atol=1e-5)
    assert mo.load_layers(source)
print(mp.info()["mkl_error"])
"""
    temporary = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(folder))
    printed = run(script, folder, **temporary, PYTHONWARNINGS="error::UserWarning")
    assert printed == str(mp.info()["mkl_error"])


def command_line(encoding, *arguments):
    variables = os.environ | {"PYTHONIOENCODING": encoding}
    done = subprocess.run([sys.executable, "-m", "mklpack", *arguments], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(encoding)


@pytest.mark.parametrize(
    ("encoding", "shown"), [("cp1252", r"Zoë \u6a21"), ("utf-8", NAME)], ids=["cp1252", "utf-8"]
)
def test_convert_names_its_file_as_well_as_a_pipe_can(folder, encoding, shown):
    assert shown in command_line(encoding, "convert", folder / f"{NAME}.onnx", folder / "fast.onnx")
    assert onnx.load(folder / "fast.onnx").graph.node


def test_bench_prints_its_tables_in_a_narrow_encoding(folder):
    flags = "--layers", "gru", "--shapes", "3,2,5,7", "--time", "0.0001", "--rounds", "2", "--peers", "numpy"
    assert "numpy" in command_line("cp437", "bench", *flags, "--json", folder / f"{NAME}.json").lower()
    rows = json.loads((folder / f"{NAME}.json").read_text("utf-8"))["rows"]
    assert rows and all(row["error"] < 1e-5 for row in rows)


def test_bench_prints_a_files_report_in_a_narrow_encoding(folder):
    np.savez(folder / "feeds.npz", **FEEDS)
    flags = "--inputs", folder / "feeds.npz", "--time", "0.0001", "--rounds", "2"
    assert "int8" in command_line("ascii", "bench", folder / f"{NAME}.onnx", *flags)
