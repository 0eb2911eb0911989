"""Real consumers, built with plain cythonize: the example project, the manual's module and the benchmark.

tools/check_installs.py also builds the example with meson-python.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import pronounce
import pytest
from markdown_it import MarkdownIt
from reference import Problem, assert_all_close
from support import assert_close

import mklpack as mp

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd):
    variables = os.environ | {"CFLAGS": "-O0 -Werror=incompatible-pointer-types"}  # as newer compilers do
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=cwd, env=variables, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def build(source):
    python("-m", "Cython.Build.Cythonize", "-i", source.name, cwd=source.parent)
    spec = importlib.util.spec_from_file_location(source.stem, source.with_suffix(EXTENSION_SUFFIXES[0]))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def decoding(tmp_path_factory):
    return build(
        Path(shutil.copy(ROOT / "examples/consumer/decoding.pyx", tmp_path_factory.mktemp("consumer")))
    )


def test_the_decoder_pronounces_as_the_python_example_does(engine, decoding):
    model, weights = pronounce.Pronouncer(), pronounce.load_weights()
    arrays = (np.ascontiguousarray(weights[name]) for name in ("dec_emb", "fc_w", "fc_b"))
    decoder = decoding.Decoder(model.decoder, *arrays)
    words = ["cat", "queue", "rhythm", "frabjous", "antidisestablishmentarianism"]
    said = []
    for h in model.encode(words)[0]:
        tokens, _ = decoder.decode(h[None], start=pronounce.START, end=pronounce.END, limit=32)
        said.append([pronounce.PHONEMES[token] for token in tokens])
    assert said[0] == ["K", "AE1", "T"]
    assert said == model(words)


def test_the_decoder_refuses_what_does_not_fit(decoding):
    embeddings, weight, bias, h = (np.ones(shape, np.float32) for shape in [(5, 2), (5, 3), 5, (1, 3)])
    with pytest.raises(ValueError, match=r"weight must have shape \(5, 3\), got \(5, 2\)"):
        decoding.Decoder(mp.GRU(2, 3), embeddings, embeddings, bias)
    with pytest.raises(TypeError, match="layer must be"):
        decoding.Decoder(None, embeddings, weight, bias)
    for layer, state, start, words in [
        (mp.GRU(2, 3), weight, 0, "h must have shape"),
        (mp.GRU(2, 3), h, 5, "start must be"),
        (mp.LSTM(2, 3), h, 0, "NULL"),
        (mp.GRU(2, 3, dtype="float64"), h, 0, "other element type"),
    ]:
        with pytest.raises(ValueError, match=words):
            decoding.Decoder(layer, embeddings, weight, bias).decode(state, start=start, end=1, limit=4)


def test_the_example_trains_a_layer_as_python_does(tmp_path):
    fit = build(Path(shutil.copy(ROOT / "examples/consumer/fitting.pyx", tmp_path))).fit
    problem = Problem.of("lstm", num_layers=2, bidirectional=True)
    layer, x, lengths = problem.layer(), problem.x.astype(np.float32), np.array(problem.lengths)
    target = (problem.dy * problem.live[..., None]).astype(np.float32)
    weights, gradients, losses = fit(layer, x, lengths, target, steps=5, rate=0.05)
    for loss in losses:
        (y, _), tape = layer.forward(x, lengths=lengths)
        assert loss == pytest.approx(np.sum((y - target) ** 2) / 2, rel=1e-5)
        want = layer.backward(tape, y - target).params
        with layer.edit() as draft:
            for name, gradient in want.items():
                draft[name] -= 0.05 * gradient
    assert losses[-1] < losses[0]
    assert_all_close(gradients, want, 1e-5)
    assert_all_close(weights, layer.state_dict(), 1e-5)


def test_the_manuals_module(tmp_path):
    tokens = MarkdownIt().parse((ROOT / "docs/cython.md").read_text("utf-8"))
    (tmp_path / "cell.pyx").write_text(next(token.content for token in tokens if token.info == "cython"))
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((33, 33), np.float32) / 8, rng.standard_normal((16, 9, 33), np.float32)
    want, h = np.empty(x.shape), np.zeros((16, 33))
    for t in range(9):
        want[:, t] = h = np.tanh(x[:, t] + h @ w)
    build(tmp_path / "cell.pyx").run(w, x)
    assert_close(x, want, 1e-5)


def test_the_benchmark_runs(tmp_path):
    table = python(ROOT / "benchmarks/cython_step.py", "--steps", "2", cwd=tmp_path)
    assert "| `LSTM(256, 256)` |" in table
