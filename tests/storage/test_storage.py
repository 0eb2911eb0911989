"""save and load: round trips, old files, atomic writes and the errors for bad files."""

import copy
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from hashlib import sha256
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from support import assert_close

import mklpack as mp

FILES = Path(__file__).parent / "files"
X = np.random.default_rng(0).standard_normal((4, 3, 3)).astype(np.float32)

LAYERS = {
    "rnn": lambda: mp.RNN(3, 5, nonlinearity=("leaky_relu", {"alpha": 0.3}), reverse=True, rng=0),
    "projected input": lambda: mp.RNN(None, 3, rng=0),
    "lstm": lambda: mp.LSTM(3, 5, 2, proj_size=2, peepholes=True, bidirectional=True, clip=0.9, rng=0),
    "gru": lambda: mp.GRU(
        3, 5, reset_after=False, activations=("hard_sigmoid", "elu"), dtype=np.float64, rng=0
    ),
    "linear": lambda: mp.Linear(9, 5, bias=False, activation="gelu", flatten=True, rng=0),
    "batch norm": lambda: mp.BatchNorm(3, momentum=None, axis=-1),
    "batch norm without bias": lambda: mp.BatchNorm(3, bias=False),
    "flipped": lambda: mp.GRU(3, 5, reverse=True, flip_output=True, default_lengths=[4, 1, 2], rng=0),
    "int8": lambda: mp.LSTM(3, 5, rng=0).quantize("int8"),
    "int8 throughout": lambda: mp.LSTM(3, 5, rng=0).quantize("int8", input_precision="int8"),
    "int16": lambda: mp.GRU(3, 5, 2, rng=0).quantize("int16"),
    "bfloat16": lambda: mp.Linear(3, 5, rng=0).quantize("bfloat16"),
}


def output(layer, x=X):
    y = layer(x)
    return y[0] if isinstance(y, tuple) else y


def tolerance(layer):
    """Between builds. Some round a bfloat16 product's input as well, and some keep a bit less of int16."""
    return {"bfloat16": 2**-8, "int16": 2**-13}.get(layer.precision, 1e-5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_comes_back_the_same(engine, path, name):
    layer = LAYERS[name]()
    if name == "batch norm":
        layer.forward(X)
    mp.save(path, layer)
    for other in (mp.load(str(path)), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert (type(other), other.options, other.precision) == (type(layer), layer.options, layer.precision)
        np.testing.assert_equal(other.state_dict(), layer.state_dict())
        assert np.array_equal(output(other), output(layer))
    elsewhere = mp.load(path, backend="native")
    assert elsewhere.backend == "native"
    assert_close(output(elsewhere), output(layer), tolerance(layer))


def test_dropout_resumes_where_it_was(path):
    layer = mp.GRU(3, 9, 2, dropout=0.5, rng=0)
    layer.forward(X)
    mp.save(path, layer)
    assert np.array_equal(mp.load(path).forward(X)[0][0], layer.forward(X)[0][0])


def test_a_checkpoint(path):
    grid = np.arange(12).reshape(3, 4)
    plain = {
        "arrays": [grid.T, grid[::-1, ::2], grid.astype(">f4"), np.array(2.5), np.zeros((0, 3)), grid > 3],
        "values": [None, True, 2**70, 0.1, float("inf"), "ü\n\ud800", {}, []],
        "looks like a node": {"array": "a.b", "layer": {"kind": "GRU"}},
        "a.b": np.ones(1),
        "a": {"b": np.zeros(1)},
        "__metadata__": np.ones(2, np.uint8),
    }
    layer = mp.GRU(3, 5, rng=0)
    mp.save(path, {**plain, "step": np.int64(7), "stack": (layer, layer)})
    loaded = mp.load(path)
    assert list(loaded) == [*plain, "step", "stack"]
    assert loaded.pop("step") == 7
    assert [np.array_equal(output(other), output(layer)) for other in loaded.pop("stack")] == [True, True]
    np.testing.assert_equal(loaded, plain)
    for got, want in zip(loaded["arrays"], plain["arrays"], strict=True):
        assert (got.shape, got.dtype.name, got.flags.writeable) == (want.shape, want.dtype.name, True)


def test_the_tensors_are_a_pytorch_state_dict(path):
    layer = mp.LSTM(3, 5, rng=0)
    mp.save(path, {"encoder": layer})
    want = {f"encoder.{name}": array for name, array in layer.state_dict().items()}
    np.testing.assert_equal(safetensors.numpy.load_file(path), want)


@pytest.mark.parametrize("file", sorted(FILES.glob("format*.safetensors")), ids=lambda file: file.stem)
def test_files_of_every_format_still_open(every_build, file):
    """These files are never written again; see files/README.md."""
    kept = mp.load(file)
    assert kept["layer"].precision == kept["precision"]
    assert_close(output(kept["layer"], kept["x"]), kept["y"], tolerance(kept["layer"]))


def test_a_file_has_the_newest_format_and_the_documented_checksum(path):
    mp.save(path, {"layer": mp.GRU(3, 5), "ü": np.arange(2**18 + 1), "flag": np.array(True)})
    with safetensors.safe_open(path, "np") as file:
        metadata, tensors = file.metadata(), file.get_tensors()
    stored = metadata.pop("mklpack.checksum")
    hashes = {name: [a.dtype.name, a.shape, sha256(a.tobytes()).hexdigest()] for name, a in tensors.items()}
    summary = json.dumps([metadata, hashes], sort_keys=True, separators=(",", ":"))
    assert (metadata["mklpack.version"], stored) == ("3", sha256(summary.encode()).hexdigest())


def test_no_flipped_bit_loads(path):
    layer = mp.Linear(2, 1, activation=("elu", {"alpha": 0.5}), rng=0)
    mp.save(path, {"layer": layer, "a": np.int32([1, 2]), "b": np.uint32([3, 4]), "epoch": 3})
    whole = path.read_bytes()
    data_start = 8 + int.from_bytes(whole[:8], "little")
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(whole):
            for bit in range(8):
                file.seek(position)
                file.write(bytes([byte ^ 1 << bit]))
                with pytest.raises(ValueError, match=" is damaged" if position >= data_start else " is "):
                    mp.load(path)
            file.seek(position)
            file.write(bytes([byte]))
    assert mp.load(path)["epoch"] == 3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'version":"3"', b'version":"2"'),
        (b'version":"3"', b'version":"1"'),
        (b"mklpack.checksum", b"mklpack.checksun"),
        (b"mklpack.version", b"mklpack.versiom"),
        (b"0.5", b"0.4"),
    ],
)
def test_damage_to_the_metadata_is_named_as_such(path, old, new):
    mp.save(path, mp.GRU(2, 2, clip=0.5))
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        mp.load(path)


def circular():
    obj = {}
    obj["self"] = obj
    return obj


def closed():
    with mp.Linear(2, 2) as layer:
        return layer


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [1], TypeError, "obj must be a layer or a dict"),
        (lambda: {"a": {1: 2}}, TypeError, r"keys of obj\['a'\]"),
        (lambda: {"a": [0, {1}]}, TypeError, r"obj\['a'\]\[1\].*got set"),
        (lambda: {"a": np.array(["text"])}, TypeError, r"obj\['a'\] cannot be stored"),
        (lambda: {"a": np.ma.zeros(2)}, TypeError, "MaskedArray"),
        (lambda: {"\ud800": np.ones(1)}, ValueError, "safetensors header"),
        (lambda: {"a": "x" * 10**8}, ValueError, "100 MB"),
        (circular, ValueError, "contains itself"),
        (closed, ValueError, "closed"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(path, make, error, message):
    mp.save(path, {"old": 1})
    with pytest.raises(error, match=message):
        mp.save(path, make())
    assert mp.load(path) == {"old": 1}
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("killed", [False, True])
def test_a_write_that_stops_half_way_leaves_the_old_file(path, killed):
    mp.save(path, {"old": 1})
    script = f"""
import resource, signal, sys, numpy, safetensors.numpy, mklpack
save = mklpack.save
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
save(sys.argv[1], dict(new=numpy.ones(100_000)))
"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert mp.load(path) == {"old": 1}
    if killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "OSError" in result.stderr
        assert os.listdir(path.parent) == [path.name]


def test_saving_keeps_links_and_permissions(path):
    mp.save(path, {"old": 1})
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    mp.save(link, {"new": 1})
    assert link.is_symlink()
    assert mp.load(path) == {"new": 1}
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_file_that_is_held_open_is_waited_for_briefly(path):
    mp.save(path, {"old": 1})
    with path.open("rb") as held:
        with pytest.raises(PermissionError, match="has open"):
            mp.save(path, {"new": 1})
        assert mp.load(path) == {"old": 1}
        assert os.listdir(path.parent) == [path.name]
        with mock.patch("time.sleep", lambda seconds: held.close()):
            mp.save(path, {"new": 1})
    assert mp.load(path) == {"new": 1}


def test_a_read_only_file_is_not_replaced(path):
    mp.save(path, {"old": 1})
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        mp.save(path, {"new": 1})
    assert mp.load(path) == {"old": 1}


@pytest.fixture
def shared_file():
    """User 1001's file, in a folder that anybody may write."""
    if os.geteuid():
        pytest.skip("only root can make another user's file")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        path = Path(folder, "model.safetensors")
        mp.save(path, {"old": 1})
        os.chown(path, 1001, 1002)
        yield path


def test_root_leaves_a_file_to_its_owner(shared_file):
    mp.save(shared_file, {"new": 1})
    assert mp.load(shared_file) == {"new": 1}
    assert (shared_file.stat().st_uid, shared_file.stat().st_gid) == (1001, 1002)


@pytest.mark.parametrize("mode", [0o644, 0o666], ids=oct)
def test_another_user_cannot_take_a_file_over(shared_file, mode):
    shared_file.chmod(mode)
    os.seteuid(1003)
    try:
        with pytest.raises(PermissionError, match=shared_file.name):
            mp.save(shared_file, {"new": 1})
    finally:
        os.seteuid(0)
    assert mp.load(shared_file) == {"old": 1}
    assert os.listdir(shared_file.parent) == [shared_file.name]


def test_the_longest_path_that_windows_allows(tmp_path):
    """The file that is written first has a longer name."""
    path = tmp_path / "m.st"
    path = tmp_path / ("f" * (258 - len(str(path)))) / path.name
    path.parent.mkdir()
    for epoch in 1, 2:
        mp.save(path, {"epoch": epoch})
    assert mp.load(path) == {"epoch": 2}
    assert list(path.parent.iterdir()) == [path]


def test_bad_paths(path):
    for call in (mp.load, lambda where: mp.save(where, {})):
        with pytest.raises(FileNotFoundError, match=path.name):
            call(path / "missing")
        with pytest.raises(IsADirectoryError):
            call(path.parent)
        with pytest.raises(TypeError, match="path must be"):
            call(mp.Linear(2, 2))


def test_a_named_pipe_is_not_replaced(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="not a regular file"):
        mp.save(path, {})


def test_a_bad_backend_is_not_blamed_on_the_file(path):
    mp.save(path, mp.Linear(2, 2))
    with pytest.raises(ValueError, match=r"^backend"):
        mp.load(path, backend="cuda")


def test_a_file_cut_anywhere_is_truncated(path):
    mp.save(path, mp.Linear(2, 2))
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=" is truncated"):
            mp.load(path)


def with_metadata(version, contents=None, **tensors):
    metadata = {"mklpack.version": version} | ({"mklpack.contents": json.dumps(contents)} if contents else {})
    return safetensors.numpy.save(tensors, metadata)


def linear(**options):
    config = {"options": {"in_features": 2, "out_features": 2, "bias": False, **options}}
    node = {"layer": {"kind": "Linear", "config": config, "tensors": {"weight": "w"}}}
    return with_metadata("1", node, w=np.ones((2, 2), np.float32))


BAD_FILES = [
    ("not an mklpack file", b"some text that is no model"),
    ("not an mklpack file", pickle.dumps({"weight": [1.0]})),
    ("not an mklpack file.*from_torch", safetensors.numpy.save({"weight": np.ones(2)})),
    ("from a newer mklpack.*format 4", with_metadata("4")),
    ("damaged", with_metadata("one", {"dict": {}})),
    ("damaged", with_metadata("1")),
    ("damaged", linear() + b"more"),
    ("damaged", linear().replace(b"[2,2]", b"[2,9]")),
    ("damaged.*shape", linear(in_features=2**20, out_features=2**20)),
    ("damaged.*backend", linear(backend="native")),
    (
        "damaged.*unknown kind",
        with_metadata("1", {"layer": {"kind": "os.system", "config": {"options": {}}, "tensors": {}}}),
    ),
    ("damaged.*not understood", with_metadata("1", {"pickle": ""})),
    ("damaged.*used twice", with_metadata("1", {"list": [{"array": "a"}] * 2}, a=np.ones(1))),
    ("damaged.*nothing refers", with_metadata("1", {"dict": {}}, a=np.ones(1))),
]


@pytest.mark.parametrize(("message", "data"), BAD_FILES, ids=[message for message, _ in BAD_FILES])
def test_the_error_says_what_is_wrong_with_a_file(path, message, data):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"{path.name} is .*{message}"):
        mp.load(path)
