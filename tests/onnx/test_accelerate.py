"""`accelerate` on whole models: where nodes hide, the caller's options, lifetimes, and files from others."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import workload
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx_models import FEATURES, H, N, T, make_graph, random_weights, recurrent_node
from onnx_sessions import (
    RECENT,
    assert_same_outputs,
    check,
    check_left,
    floats,
    graph_of,
    model_of,
    operators,
    options_with,
    plain,
)
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from probes import resident_bytes

from mklpack.onnx import accelerate

FEEDS = {"X": floats(T, N, FEATURES)}
WEIGHTS = random_weights("LSTM")
CELL = recurrent_node("LSTM", ["X", *WEIGHTS])


def lstm(**keywords):
    return model_of([CELL], WEIGHTS, FEEDS, **keywords)


def wide_lstm(hidden=128):
    weights = {"W": floats(1, 4 * hidden, FEATURES), "R": floats(1, 4 * hidden, hidden, scale=0.05)}
    return model_of([recurrent_node("LSTM", ["X", *weights], hidden_size=hidden)], weights, FEEDS)


def described(values):
    return [(value.name, value.type, value.shape) for value in values]


def test_it_is_their_session_with_the_models_own_interface(tmp_path):
    model = lstm()
    helper.set_model_props(model, {"language": "en"})
    before = model.SerializeToString()
    (path := tmp_path / "modèle.onnx").write_bytes(before)
    reference = plain(model)
    for source in model, path, str(path), before:
        session = check(source, FEEDS, "Recurrent")
        assert type(session) is onnxruntime.InferenceSession
        assert described(session.get_inputs()) == described(reference.get_inputs())
        assert described(session.get_outputs()) == described(reference.get_outputs())
        assert session.get_modelmeta().custom_metadata_map == {"language": "en"}
    assert model.SerializeToString() == path.read_bytes() == before


def test_bad_arguments_and_files(tmp_path):
    with pytest.raises(TypeError, match="path_or_model"):
        accelerate(3)
    with pytest.raises(TypeError, match="sess_options"):
        accelerate(lstm(), "int8")
    with pytest.raises(ValueError, match="precision"):
        accelerate(lstm(), precision="int4")
    with pytest.raises(errors.NoSuchFile):
        accelerate(tmp_path / "missing.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        accelerate(lstm().SerializeToString()[:-40])


def test_a_model_with_nothing_to_swap():
    check_left(model_of([make_node("Relu", ["X"], ["Y"])], {}, FEEDS), FEEDS, "has no RNN, LSTM, GRU")


@pytest.mark.parametrize("inside", [False, True])
def test_nodes_in_branches(inside):
    """Each branch has its own weights under the same names, or both read those of the graph around them."""
    stored = [random_weights("LSTM", seed=seed) if inside else {} for seed in (1, 2)]
    cells = [CELL, recurrent_node("LSTM", ["X", *WEIGHTS], direction="reverse")]
    yes, no = (make_graph([cell], weights) for cell, weights in zip(cells, stored, strict=True))
    feeds = FEEDS | {"which": np.array(True)}
    choice = make_node("If", ["which"], ["y", "h", "c"], then_branch=yes, else_branch=no)
    model = model_of([choice], {} if inside else WEIGHTS, feeds)
    session = check(model, feeds, "Recurrent")
    assert "LSTM" not in operators(session)
    assert_same_outputs(session, plain(model), feeds | {"which": np.array(False)})


@pytest.mark.parametrize("carried", ["h", "B"])
def test_a_product_in_a_loop(carried):
    """A carried value hides a constant of the same name."""
    typed = helper.make_tensor_value_info
    counters = [typed("i", TensorProto.INT64, []), typed("go", TensorProto.BOOL, [])]
    body = helper.make_graph(
        [make_node("MatMul", [carried, "B"], ["z"]), make_node("Tanh", ["z"], ["next"])],
        "body",
        [*counters, typed(carried, TensorProto.FLOAT, None)],
        [counters[1], typed("next", TensorProto.FLOAT, None)],
    )
    feeds = {"A": floats(130, 130, scale=0.1)}
    nodes = [make_node("Add", ["A", "B"], ["first"]), make_node("Loop", ["n", "", "first"], ["Y"], body=body)]
    stored = {"B": floats(130, 130, seed=1, scale=0.1), "n": np.int64(3)}
    if carried == "h":
        check(model_of(nodes, stored, feeds), feeds, "Dense")
    else:
        check_left(model_of(nodes, stored, feeds), feeds, "not constant")


@pytest.mark.parametrize("repeats", [None, 0, 3], ids=["Scan", "Loop never", "Loop"])
def test_a_body_that_declares_no_shapes_for_its_outputs(repeats):
    """ONNX Runtime infers them for its own nodes, and needs them to scan, or to stack no results."""
    typed, feeds = helper.make_tensor_value_info, FEEDS | {"start": floats(1, N, H)}
    nodes = [make_node("GRU", ["X", "W", "R", "B", "", "h"], ["y", "next"], hidden_size=H)]
    h, x, *outputs = (typed(name, TensorProto.FLOAT, None) for name in ("h", "X", "next", "y"))
    if repeats is None:
        feeds["chunks"] = np.stack([feeds.pop("X"), -FEEDS["X"]])
        body = helper.make_graph(nodes, "body", [h, x], outputs)
        node = make_node("Scan", ["start", "chunks"], ["last", "all"], body=body, num_scan_inputs=1)
    else:
        feeds["n"], go = np.array(repeats), typed("go", TensorProto.BOOL, [])
        body = helper.make_graph(nodes, "body", [typed("i", TensorProto.INT64, []), go, h], [go, *outputs])
        node = make_node("Loop", ["n", "", "start"], ["last", "all"], body=body)
    model = model_of([node], random_weights("GRU"), feeds)
    assert described(check(model, feeds, "Recurrent").get_outputs()) == described(plain(model).get_outputs())


def test_a_scan_whose_shapes_only_onnx_runtime_can_infer():
    nodes = [
        make_node("Trilu", ["x"], ["g"], domain="com.microsoft"),
        make_node("MatMul", ["g", "M"], ["z"]),
        make_node("Tanh", ["z"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    scan = make_node("Scan", ["X"], ["Y"], body=helper.make_graph(nodes, "body", [x], [y]), num_scan_inputs=1)
    feeds = {"X": floats(2, 3, 130)}
    model = model_of([scan], {"M": floats(130, 130, scale=0.1)}, feeds)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("X", TensorProto.FLOAT, [2, 3, 130]))
    check_left(model, feeds, "Scan whose body does not declare")


@RECENT
def test_a_loop_that_never_runs_and_whose_shapes_only_onnx_runtime_can_infer():
    nodes = [
        make_node("MatMul", ["X", "M"], ["z"]),
        make_node("Tanh", ["z"], ["t"]),
        make_node("Gelu", ["t"], ["y"], domain="com.microsoft"),
    ]
    typed, feeds = helper.make_tensor_value_info, {"X": floats(2, 3, 130), "n": np.array(0)}
    go = typed("go", TensorProto.BOOL, [])
    body = helper.make_graph(
        nodes, "body", [typed("i", TensorProto.INT64, []), go], [go, typed("y", 1, None)]
    )
    model = model_of([make_node("Loop", ["n", ""], ["Y"], body=body)], {"M": floats(130, 130)}, feeds)
    model.graph.input[0].CopyFrom(typed("X", TensorProto.FLOAT, [2, 3, 130]))
    check(model, feeds, "Dense")


def test_free_lengths_after_our_node_get_no_names():
    model = model_of([CELL, make_node("Neg", ["Y"], ["Z"])], WEIGHTS, FEEDS)
    assert described(check(model, FEEDS, "Recurrent").get_outputs()) == described(plain(model).get_outputs())


def test_a_value_that_a_branch_reads_is_not_absorbed():
    reads = make_graph([make_node("Neg", ["Y"], ["negated"])])
    nodes = [
        CELL,
        make_node("Transpose", ["Y"], ["turned"], perm=[0, 2, 1, 3]),
        make_node("If", ["which"], ["Z"], then_branch=reads, else_branch=reads),
    ]
    feeds = FEEDS | {"which": np.array(True)}
    check(model_of(nodes, WEIGHTS, feeds, ["turned", "Z"]), feeds, "Recurrent")


def test_nodes_in_functions_and_weights_that_are_expressions():
    model = model_of(
        [
            make_node("Neg", ["minus W"], ["W"]),
            make_node("Layer", ["X", *WEIGHTS], ["y", "h", "c"], domain="own"),
        ],
        {"minus W": -WEIGHTS["W"], "R": WEIGHTS["R"], "B": WEIGHTS["B"]},
        FEEDS,
    )
    model.functions.append(
        helper.make_function("own", "Layer", ["X", *WEIGHTS], CELL.output, [CELL], model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    assert operators(check(model, FEEDS, "Recurrent")) == ["Recurrent"]


def test_weights_that_are_also_inputs():
    """Since version 4 of the format a caller may feed them. Before it, every initializer was listed so."""
    new, old = lstm(), lstm(opset=7, ir_version=3)
    for model in new, old:
        model.graph.input.extend(helper.make_tensor_value_info(k, 1, v.shape) for k, v in WEIGHTS.items())
    check_left(new, FEEDS | {"R": -WEIGHTS["R"]}, "also inputs of the model")
    assert described(check(old, FEEDS, "Recurrent").get_inputs()) == described(plain(old).get_inputs())


def test_a_stored_state_may_still_be_fed():
    state = {"initial_h": floats(1, N, H)}
    model = model_of([recurrent_node("LSTM", ["X", *WEIGHTS, *state])], WEIGHTS | state, FEEDS | state)
    session = check(model, FEEDS, "Recurrent")
    assert_same_outputs(session, plain(model), FEEDS | {"initial_h": -state["initial_h"]})


def test_float16_models():
    weights, feeds = ({k: v.astype(np.float16) for k, v in arrays.items()} for arrays in (WEIGHTS, FEEDS))
    model = model_of([CELL], weights, feeds)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = TensorProto.FLOAT16
    check(model, feeds, "Recurrent", tol=1e-3)


def test_external_data(tmp_path):
    onnx.save(wide_lstm(), tmp_path / "model.onnx", save_as_external_data=True, location="model.data")
    session = check(tmp_path / "model.onnx", FEEDS, "Recurrent")
    (tmp_path / "model.data").unlink()
    assert_same_outputs(session, plain(wide_lstm()), FEEDS)


@RECENT
def test_external_data_in_a_folder_that_the_options_name(tmp_path):
    onnx.save(wide_lstm(), path := tmp_path / "model.onnx", save_as_external_data=True, location="model.data")
    options = options_with()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = accelerate(path.read_bytes(), options)
    assert operators(session) == ["Recurrent"]
    assert_same_outputs(session, plain(path), FEEDS)


def test_onnx_runtimes_own_format(tmp_path):
    saving = options_with(optimized_model_filepath=str(path := tmp_path / "saved.ort"))
    saving.add_session_config_entry("session.save_model_format", "ORT")
    assert operators(accelerate(lstm(), saving)) == ["Recurrent"]
    onnxruntime.InferenceSession(lstm().SerializeToString(), saving)
    check(path, FEEDS, "Recurrent")


def test_options_are_followed_and_left_unchanged(tmp_path):
    options = options_with(
        2, enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"), logid="mine"
    )
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("steps", T)
    model = lstm()
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("X", 1, ["steps", N, FEATURES]))
    accelerate(model, options).end_profiling()
    for file in tmp_path.iterdir():
        file.unlink()
    session = accelerate(model, options)

    used = session.get_session_options()
    assert (used.intra_op_num_threads, used.logid, used.optimized_model_filepath) == (2, "mine", "")
    assert used.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert session.get_inputs()[0].shape == [T, N, FEATURES]
    session.run(None, FEEDS)
    profile = session.end_profiling()
    assert list(map(str, tmp_path.iterdir())) == [profile]
    with open(profile) as file:
        assert "Recurrent" in [event.get("args", {}).get("op_name") for event in json.load(file)]

    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert (options.optimized_model_filepath, options.enable_profiling) == ("", True)
    with pytest.raises(errors.Fail, match="not a registered"):  # our operators were not added to them
        onnxruntime.InferenceSession(graph_of(session).SerializeToString(), options)


@pytest.mark.parametrize("external", [False, pytest.param(True, marks=RECENT)])
def test_weights_given_in_the_options(external):
    model, other = wide_lstm(), floats(1, 512, 128, seed=1, scale=0.05)
    value, options = onnxruntime.OrtValue.ortvalue_from_numpy(other), options_with()
    if external:
        onnx.external_data_helper.set_external_data(model.graph.initializer[1], "absent")
        model.graph.initializer[1].ClearField("raw_data")
        options.add_external_initializers(["R"], [value])
    else:
        options.add_initializer("R", value)
    session = accelerate(model, options)
    assert operators(session) == ["Recurrent"]
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(other, "R"))
    assert_same_outputs(session, plain(model), FEEDS)


def test_many_threads_may_run_one_session(best_engine):
    model = wide_lstm()
    session = accelerate(model, options_with(3))
    feeds = [{"X": floats(20, count, FEATURES)} for count in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed)[0], feeds * 4))
    reference = plain(model)
    for feed, result in zip(feeds * 4, results, strict=True):
        np.testing.assert_allclose(result, reference.run(None, feed)[0], atol=1e-4)


@pytest.mark.skipif(workload.SANITIZED, reason="the sanitizer holds freed memory back")
def test_weights_are_freed_and_no_threads_are_started():
    model, sizes = wide_lstm(512), []  # 4 MB
    for _ in range(16):
        session = accelerate(model, options_with(2))
        before = workload.count_threads()
        session.run(None, FEEDS)
        assert workload.count_threads() <= before
        del session
        sizes.append(resident_bytes())
    assert min(sizes[-4:]) - max(sizes[:4]) < 16e6


class Tagger(torch.nn.Module):
    def __init__(self, cls):
        super().__init__()
        self.filter, self.head = torch.nn.Conv1d(40, 64, 5, padding=2), torch.nn.Linear(128, 130)
        self.rnn = cls(64, 64, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.head(self.rnn(self.filter(x).relu().transpose(1, 2))[0]).tanh()


@pytest.mark.parametrize(
    ("cls", "dynamo"),
    [(torch.nn.RNN, False), (torch.nn.GRU, False), (torch.nn.LSTM, False), (torch.nn.LSTM, True)],
)
def test_files_from_both_of_pytorchs_exporters(cls, dynamo, tmp_path):
    path, x = tmp_path / "model.onnx", floats(2, 40, 5)
    free = {} if dynamo else {"dynamic_axes": {"x": {0: "batch", 2: "steps"}}}
    arguments = Tagger(cls).eval(), (torch.from_numpy(x),), path
    torch.onnx.export(*arguments, input_names=["x"], dynamo=dynamo, verbose=False, **free)
    session = check(path, {"x": x}, "Recurrent", threads=2)
    assert {cls.__name__, "Conv", "FusedConv"}.isdisjoint(operators(session))
    if not dynamo:
        assert_same_outputs(session, plain(path), {"x": floats(5, 40, 11)})
