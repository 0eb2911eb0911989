"""Whatever a file's metadata says, load returns layers that run, or raises ValueError."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from fuzzing import load_or_refusal
from hypothesis import given, settings
from hypothesis import strategies as st

import mklpack as mp

FILES = sorted((Path(__file__).parent / "files").glob("*.safetensors"))
quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)

REMOVE = object()
scalars = st.sampled_from(
    [None, True, False, -1, 0, 1, 2, 2**31, 2**40, 10**400, 0.5, float("nan"), float("inf")]
) | st.sampled_from(
    ["", "x", "tanh", "softmax", "int8", "bfloat16", "float64", "f4,,(", "GRU", "Linear", "MT19937", "seed"]
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("alpha"), inner)
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "model.safetensors"


def slots(node):
    """Every (container, key) of a JSON tree."""
    if isinstance(node, (dict, list)):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


def load_and_run(path):
    obj = load_or_refusal(mp.load, path)
    if isinstance(obj, ValueError):
        assert str(obj).startswith(f"{path} is ")
        return
    layer = obj.get("layer") if isinstance(obj, dict) else None
    if isinstance(layer, (mp.RNN, mp.LSTM, mp.GRU)):
        assert layer(np.ones((2, 2, layer.input_size)))[0].shape[:2] == (2, 2)
    elif isinstance(layer, mp.Linear):
        assert layer(np.ones((2, layer.in_features))).shape == (2, layer.out_features)
    mp.save(path, {"again": obj})


@pytest.mark.parametrize("source", FILES, ids=lambda source: source.stem)
@quick
@given(st.data())
def test_contents(path, source, data):
    with safetensors.safe_open(source, "np") as file:
        metadata, tensors = file.metadata(), file.get_tensors()
    contents = json.loads(metadata["mklpack.contents"])
    container, key = data.draw(st.sampled_from(list(slots(contents))))
    container[key] = data.draw(st.just(REMOVE) | scalars | values)
    if container[key] is REMOVE:
        del container[key]
    path.write_bytes(safetensors.numpy.save(tensors, {**metadata, "mklpack.contents": json.dumps(contents)}))
    load_and_run(path)


@quick
@given(st.sampled_from(FILES), st.data())
def test_the_safetensors_header(path, source, data):
    raw = source.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    container, key = data.draw(st.sampled_from(list(slots(header))))
    container[key] = data.draw(st.sampled_from(["I32", "BF16", "F8_E4M3", "C64"]) | values)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[end:])
    load_and_run(path)
