"""Whatever a file's metadata says, load returns just that, or raises ValueError."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from fuzzing import fuzz, load_or_refusal
from hypothesis import strategies as st

import mklpack as mp

FILES = sorted((Path(__file__).parent / "files").glob("*.safetensors"))

REMOVE = object()
scalars = st.sampled_from(
    [None, True, False, -1, 0, 1, 2, 2**31, 2**40, 10**400, 0.5, float("nan"), float("inf")]
) | st.sampled_from(
    [
        "",
        "x",
        "tanh",
        "softmax",
        "int16",
        "int8",
        "bfloat16",
        "float64",
        "f4,,(",
        "GRU",
        "Linear",
        "MT19937",
        "seed",
    ]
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


def assert_as_described(obj, node, tensors):
    """A second reading of docs/file-format.md, which builds each layer by its public constructor."""
    if isinstance(node.get("layer"), dict):
        kind, config, names = (node["layer"][key] for key in ("kind", "config", "tensors"))
        twin = getattr(mp, kind)(**config["options"])
        twin.load_state_dict({key: tensors[name] for key, name in names.items()})
        assert (type(obj), obj.options) == (type(twin), twin.options)
        assert obj.precision == config.get("precision")
        if getattr(obj, "input_size", None):
            assert obj.input_precision == config.get("input_precision", obj.precision)
        np.testing.assert_equal(obj.state_dict(), twin.state_dict())
        if kind != "BatchNorm" and not obj.precision:
            x = np.ones((2, 1, twin.in_features if kind == "Linear" else twin.input_size))
            np.testing.assert_equal(obj(x), twin(x))
    elif "array" in node:
        np.testing.assert_array_equal(obj, tensors[node["array"]], strict=True)
    elif "dict" in node:
        assert list(obj) == list(node["dict"])
        for key, item in node["dict"].items():
            assert_as_described(obj[key], item, tensors)
    elif "list" in node:
        for part, item in zip(obj, node["list"], strict=True):
            assert_as_described(part, item, tensors)
    else:
        np.testing.assert_equal(obj, node["value"])


def read(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata(), file.get_tensors()


def outcome(path):
    obj = load_or_refusal(mp.load, path)
    if isinstance(obj, ValueError):
        assert str(obj).startswith(f"{path} is ")
        return "refused"
    metadata, tensors = read(path)
    assert_as_described(obj, json.loads(metadata["mklpack.contents"]), tensors)
    mp.save(path, {"again": obj})
    return "loaded"


def test_contents(path):
    def attempt(draw):
        metadata, tensors = read(draw(st.sampled_from(FILES)))
        contents = json.loads(metadata["mklpack.contents"])
        container, key = draw(st.sampled_from(list(slots(contents))))
        container[key] = draw(st.just(REMOVE) | scalars | values)
        if container[key] is REMOVE:
            del container[key]
        # As a format with no checksum, or that would refuse every change.
        metadata = {"mklpack.version": "2", "mklpack.contents": json.dumps(contents)}
        path.write_bytes(safetensors.numpy.save(tensors, metadata))
        return outcome(path)

    outcomes = fuzz(attempt, 500)
    assert min(outcomes["loaded"], outcomes["refused"]) >= 10, outcomes


def test_the_safetensors_header(path):
    def attempt(draw):
        raw = draw(st.sampled_from(FILES)).read_bytes()
        end = 8 + int.from_bytes(raw[:8], "little")
        header = json.loads(raw[8:end])
        if draw(st.booleans()):
            container, key = draw(st.sampled_from(list(slots(header))))
            container[key] = draw(values)
        else:
            entry = header[draw(st.sampled_from(sorted(set(header) - {"__metadata__"})))]
            entry["dtype"] = draw(st.sampled_from(["I32", "U32", "BF16", "F8_E4M3", "C64"]))
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + raw[end:])
        return outcome(path)

    outcomes = fuzz(attempt, 100)
    assert min(outcomes["loaded"], outcomes["refused"]) >= 5, outcomes
