"""`accelerate` takes what InferenceSession takes, and its session answers as a plain one does."""

import copy
import gc
import json
import pickle
import tempfile
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx_samples import FEEDS, WIDTH, answer, load_converted, product_in_both_branches, tagger, weights
from onnx_sessions import RECENT, assert_same_outputs, check, floats, model_of, operators, options_with, plain
from support import assert_close

import mklpack.onnx as mo
from mklpack._base import system
from mklpack.onnx._graphs import tensors
from mklpack.onnx._sessions import maker, other_providers

CPU = "CPUExecutionProvider"
OURS = {"Recurrent", "Convolution", "Dense"}


def assert_accelerated(session):
    assert OURS.issubset(operators(session))
    assert_same_outputs(session, plain(tagger()), FEEDS)


@pytest.fixture
def path(tmp_path):
    onnx.save(tagger(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": [CPU]},
        {"providers": ((CPU, {}),), "sess_options": None},
        {"providers": [CPU], "provider_options": [{}]},
        {"providers": onnxruntime.get_available_providers()},
        {"disabled_optimizers": ["ConstantFolding"], "enable_fallback": False, "unknown": 1},
    ],
    ids=str,
)
def test_the_arguments_of_a_plain_session(path, arguments):
    session = mo.accelerate(path_or_bytes=path, **arguments)
    assert_accelerated(session)
    reference = onnxruntime.InferenceSession(path_or_bytes=path, **arguments)
    assert session.get_providers() == reference.get_providers()
    assert session.get_provider_options() == reference.get_provider_options()


def test_a_provider_that_is_missing_or_no_name(path):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider.*not in available"):
        assert_accelerated(mo.accelerate(path, None, ["CUDAExecutionProvider", CPU]))
    for make in onnxruntime.InferenceSession, mo.accelerate:
        with pytest.raises(ValueError, match="'providers' values must be"):
            make(path, None, [3], enable_fallback=False)


@RECENT
def test_providers_that_were_added_to_the_options(path):
    options = options_with()
    options.add_provider(CPU, {})
    assert_accelerated(mo.accelerate(path, options))


@RECENT
def test_the_nodes_of_another_provider_are_left_to_it(path, monkeypatch):
    """Azure's stands for one that takes the convolution."""
    truth = other_providers.nodes_of_the_cpu
    monkeypatch.setattr(other_providers, "_TAKE_NO_NODE", [CPU])
    assert_accelerated(mo.accelerate(path, None, ["AzureExecutionProvider"]))
    monkeypatch.setattr(
        other_providers, "nodes_of_the_cpu", lambda *arguments: truth(*arguments) - {"filter"}
    )
    session = mo.accelerate(path, None, ["AzureExecutionProvider"])
    assert {"Recurrent", "Conv", "Dense"}.issubset(operators(session))
    assert_same_outputs(session, plain(path), FEEDS)


def test_it_may_be_put_in_the_place_of_the_class(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(onnxruntime, "InferenceSession", mo.accelerate)
        session = onnxruntime.InferenceSession(path, providers=[CPU])
    assert_accelerated(session)


def all_that_is_read(session):
    meta = session.get_modelmeta()
    values = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return (
        [[(value.name, value.type, value.shape) for value in each] for each in values],
        {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")},
        (session._model_path, session._model_bytes, session.get_providers()),
        session.get_session_options().graph_optimization_level,
    )


@pytest.mark.parametrize("version", [None, 0, 7])
def test_what_libraries_read_from_a_session(path, version):
    model = tagger()
    if version is not None:
        model.model_version, model.producer_name, model.domain = version, "maker", "org.example"
        model.doc_string, model.graph.doc_string = "A tagger", "Its graph"
        helper.set_model_props(model, {"character": "a\nβ\n", "empty": ""})
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("X", 1, ["steps", None, WIDTH]))
    model.graph.input.append(helper.make_tensor_value_info("slopes", 1, [WIDTH]))
    model.graph.input.append(helper.make_tensor_sequence_value_info("unused", TensorProto.INT64, None))
    onnx.save(model, path)
    for source in path, path.read_bytes():
        session = mo.accelerate(source)
        assert OURS.issubset(operators(session))
        assert all_that_is_read(session) == all_that_is_read(onnxruntime.InferenceSession(source))


def test_its_options_serve_for_another_session(path):
    options = mo.accelerate(path, options_with(2)).get_session_options()
    gc.collect()
    assert options.intra_op_num_threads == 2
    assert_same_outputs(onnxruntime.InferenceSession(path, options), plain(path), FEEDS, 0)


def test_set_providers_keeps_our_nodes_and_their_precision(path):
    session = mo.accelerate(path, precision="int8")
    before = answer(session)
    session.set_providers([CPU])
    assert session.loads == 2
    np.testing.assert_array_equal(answer(session), before)


@pytest.mark.parametrize("outlives", [False, True])
def test_a_copy_is_a_session_of_its_own(path, outlives):
    original = mo.accelerate(path, precision="int8")
    before, inside, duplicate = answer(original), original._sess, copy.copy(original)
    if outlives:
        del original
    duplicate.set_providers([CPU])
    np.testing.assert_array_equal(answer(duplicate), before)
    assert duplicate._sess is not inside
    assert outlives or original._sess is inside


def through_pickle(session):
    return pickle.loads(pickle.dumps(session))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_deep_copy_is_refused_as_a_plain_sessions_is(path, duplicate):
    with pytest.raises(TypeError) as theirs:
        duplicate(plain(path))
    with pytest.raises(TypeError) as ours:
        duplicate(mo.accelerate(path))
    assert str(ours.value) == str(theirs.value)


class Picklable(onnxruntime.InferenceSession):
    """It leaves ONNX Runtime's objects out of its state, and makes them again."""

    def __getstate__(self):
        native = "_sess", "_meta", "_meminfos", "_epdevices", "_initializers", "_sess_options", "_ns"
        return {name: value for name, value in vars(self).items() if not name.endswith(native)}

    def __setstate__(self, state):
        vars(self).update(state)
        self.set_providers([CPU])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_pickle])
def test_a_subclass_that_can_be_pickled_comes_back_accelerated(path, duplicate):
    with mo.accelerating("int8"):
        session = Picklable(path)
    np.testing.assert_array_equal(answer(duplicate(session)), answer(mo.accelerate(path, precision="int8")))


def test_a_session_is_freed_without_a_collection(path):
    gc.disable()
    try:
        session = weakref.ref(mo.accelerate(path))
        assert session() is None
    finally:
        gc.enable()


def test_sessions_share_only_equal_weights(path):
    first, changed = mo.accelerate(path), tagger()
    matrix = next(tensor for tensor in changed.graph.initializer if tensor.name == "M")
    values = numpy_helper.to_array(matrix).copy()
    values[-1, -1] += 10
    matrix.CopyFrom(numpy_helper.from_array(values, "M"))
    check(changed, FEEDS, "Dense")
    second = mo.accelerate(path)
    del first
    assert_accelerated(second)


def test_a_plan_with_a_wrong_name(path, capsys):
    with pytest.raises(ValueError, match="'haed', which matches no"):
        mo.accelerate(path, precision={"haed": "int8"})
    assert not capsys.readouterr().out  # the constructor did not take it for a provider's failure


def test_sparse_and_narrow_constants():
    model = tagger()
    values, indices = numpy_helper.from_array(floats(2), "some"), numpy_helper.from_array(np.array([3, 9]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [WIDTH]))
    nibbles = np.random.default_rng(0).bytes(300 * WIDTH // 2)
    model.graph.initializer.append(
        helper.make_tensor("nibbles", TensorProto.INT4, [300, WIDTH], nibbles, True)
    )
    model.graph.initializer.append(numpy_helper.from_array(np.float32(0.5), "step"))
    model.graph.node.extend(
        [
            make_node("DequantizeLinear", ["nibbles", "step"], ["table"]),
            make_node("Add", ["Y", "some"], ["Z"]),
        ]
    )
    model.graph.output.extend(helper.make_tensor_value_info(name, 1, None) for name in ("table", "Z"))
    model.opset_import[0].version, model.ir_version = 21, 10
    check(model, FEEDS, "Dense")


def test_weights_that_onnx_runtime_reads_too():
    model, feeds = product_in_both_branches(), FEEDS | {"which": np.array(False)}
    model.graph.node.append(make_node("Mul", ["M", "scale"], ["scaled"]))
    model.graph.input.append(helper.make_tensor_value_info("scale", 1, []))
    model.graph.output.append(helper.make_tensor_value_info("scaled", 1, None))
    check(model, feeds | {"scale": floats()}, "Dense")


# ---- Options and variables ----


def test_a_model_that_the_options_say_is_in_onnx_runtimes_format(tmp_path, path):
    saving = options_with(optimized_model_filepath=str(saved := tmp_path / "model.bin"))
    saving.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(path, saving)
    options = options_with()
    options.add_session_config_entry("session.load_model_format", "ORT")
    for source in saved, saved.read_bytes():
        session = mo.accelerate(source, options, precision={"head": "float32"})
        assert_accelerated(session)
        assert session.get_session_options().get_session_config_entry("session.load_model_format") == "ORT"


@pytest.mark.parametrize("options", [None, options_with(2)], ids=["no options", "options"])
def test_options_that_are_read_from_the_model(options, monkeypatch):
    model = tagger()
    helper.set_model_props(
        model, {"ort_config": json.dumps({"session_options": {"intra_op_num_threads": 3}})}
    )
    with monkeypatch.context() as patch:
        patch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
        session = mo.accelerate(model, options)
        later = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert_accelerated(session)
    assert [each.get_session_options().intra_op_num_threads for each in (session, later)] == [3, 3]


@pytest.mark.parametrize(
    ("variable", "option", "want"), [("1", 0, 1), ("5", 0, 5), ("1", 3, 3), ("0", 0, None)]
)
def test_our_nodes_plan_for_the_threads_that_a_session_has(path, variable, option, want, monkeypatch):
    told, hosting = [], maker.hosting
    monkeypatch.setattr(maker, "hosting", lambda *given: told.append(given[1]) or hosting(*given))
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", variable)
    assert_accelerated(mo.accelerate(path, options_with(option)))
    assert told == [want or system.count_cores()]


def test_no_folder_for_temporary_files_is_needed(path, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/nowhere")
    monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    assert_accelerated(mo.accelerate(path))


def test_a_model_with_custom_operators_of_its_own(tmp_path):
    """Copies of our library under other domains stand for the user's. The model needs two of the three."""
    options = options_with()
    for domain in b"ai.example", b"ai.another", b"ai.useless":
        library = tmp_path / f"{domain.decode()}.so"
        library.write_bytes(Path(mo.library_path()).read_bytes().replace(b"ai.mklpack\0", domain + b"\0"))
        options.register_custom_ops_library(str(library))
    mo.convert(tagger(), tmp_path / "theirs.onnx")
    model = onnx.load_from_string(
        (tmp_path / "theirs.onnx").read_bytes().replace(b"ai.mklpack", b"ai.example")
    )
    next(node for node in model.graph.node if node.op_type == "Recurrent").domain = "ai.another"
    model.opset_import.append(helper.make_opsetid("ai.another", 1))
    model.graph.node.extend([make_node("MatMul", ["Y", "N"], ["z"]), make_node("Relu", ["z"], ["Z"])])
    model.graph.initializer.append(numpy_helper.from_array(weights(WIDTH, WIDTH, seed=2), "N"))
    model.graph.output[0].name = "Z"

    session = mo.accelerate(model, options)
    assert operators(session).count("Dense") == 2
    assert_same_outputs(session, onnxruntime.InferenceSession(model.SerializeToString(), options), FEEDS)
    with pytest.raises(Exception, match="not a registered"):
        mo.accelerate(model)

    # A saved graph with a node of ours before one of theirs.
    mo.convert(tagger(), tmp_path / "both.onnx")
    both = onnx.load(tmp_path / "both.onnx")
    next(node for node in both.graph.node if node.op_type == "Dense").domain = "ai.example"
    both.opset_import.append(helper.make_opsetid("ai.example", 1))
    options.register_custom_ops_library(mo.library_path())
    assert_same_outputs(mo.accelerate(both, options), plain(tagger()), FEEDS)


@pytest.mark.parametrize("kind", ["ONNX", "ORT", "over 2 GB", "external"])
def test_a_saved_graph_loads_again(tmp_path, path, kind, monkeypatch):
    (folder := tmp_path / "saved").mkdir()
    saved = folder / ("model.ort" if kind == "ORT" else "model.onnx")
    options = options_with(optimized_model_filepath=str(saved))
    if kind == "over 2 GB":
        monkeypatch.setattr(tensors, "MOST_MESSAGE_BYTES", 1000)
    if kind == "external":
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    want = answer(mo.accelerate(path, options, precision="int16"))
    path.unlink()
    assert len(list(folder.iterdir())) == (1 if kind in ("ONNX", "ORT") else 2)
    for session in load_converted(saved), mo.accelerate(saved):
        np.testing.assert_array_equal(answer(session), want)


# ---- Buffers ----


def one_node(kind):
    """A model whose Y has the shape of its X, which is returned too."""
    if kind == "Dense":
        nodes = [make_node("MatMul", ["X", "M"], ["z"]), make_node("Tanh", ["z"], ["Y"])]
        return nodes, {"M": weights(600, 600)}, floats(40, 600)
    if kind == "Convolution":
        nodes = [make_node("Conv", ["X", "F"], ["Y"], pads=[2, 2])]
        return nodes, {"F": weights(64, 64, 5)}, floats(2, 64, 700)
    stored = {"W": weights(1, 3 * 64, 64), "R": weights(1, 3 * 64, 64, seed=1), "steps": floats(1, 40, 64)}
    if kind == "Recurrent":  # each step's output lies where a later step's input does
        nodes = [make_node("GRU", ["X", "W", "R"], ["Y"], hidden_size=64, direction="reverse")]
        return nodes, stored, floats(300, 5, 64)
    return (
        [make_node("GRU", ["steps", "W", "R", "", "", "X"], ["", "Y"], hidden_size=64)],
        stored,
        floats(1, 40, 64),
    )


@pytest.mark.parametrize("shift", [0, 64, -64], ids=["the same", "later", "earlier"])
@pytest.mark.parametrize("kind", ["Dense", "Convolution", "Recurrent", "Recurrent state"])
def test_one_buffer_as_input_and_output(kind, shift):
    nodes, stored, x = one_node(kind)
    session = check(model_of(nodes, stored, {"X": x}), {"X": x}, kind.split()[0], threads=2)
    want, buffer = answer(session, {"X": x}), np.zeros(x.size + 128, np.float32)
    source, result = buffer[64:][: x.size], buffer[64 + shift :][: x.size]
    source[:] = x.ravel()
    binding = session.io_binding()
    binding.bind_input("X", "cpu", 0, np.float32, x.shape, source.ctypes.data)
    binding.bind_output("Y", "cpu", 0, np.float32, want.shape, result.ctypes.data)
    session.run_with_iobinding(binding)
    assert_close(result.reshape(want.shape), want, 0)
