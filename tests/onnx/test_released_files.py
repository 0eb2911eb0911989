"""Converted files are stored data: those of every earlier release must still run."""

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from onnx_samples import load_converted
from support import assert_close

from mklpack.onnx import accelerate
from mklpack.onnx._rewriting import sealing

FILES = sorted(Path(__file__).with_name("files").glob("*.onnx"))
BINDINGS = Path(__file__).parents[2] / "src/mklpack/_bindings/onnxruntime"


@pytest.mark.parametrize("load", [load_converted, accelerate])
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_released_file_gives_its_originals_numbers(engine, path, load):
    session = load(path)
    with np.load(path.with_suffix(".npz")) as stored:
        results = session.run(
            None, {each.name: stored[f"input {each.name}"] for each in session.get_inputs()}
        )
        for output, got in zip(session.get_outputs(), results, strict=True):
            assert_close(got, stored[f"output {output.name}"], stored["tolerance"])


def test_the_files_have_this_format_and_each_operator():
    nodes = [
        node for path in FILES for node in ir.load(path).graph.all_nodes() if node.domain == "ai.mklpack"
    ]
    sources = "".join(path.read_text() for path in BINDINGS.glob("*.cpp"))
    assert {node.op_type for node in nodes} == set(re.findall(r'const Operator \w+\{\s*"(\w+)"', sources))
    assert max(node.attributes["version"].value for node in nodes) == sealing.FORMAT_VERSION
