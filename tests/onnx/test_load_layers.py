"""load_layers against ONNX's conformance cases, its reference evaluator and ONNX Runtime."""

import functools
import importlib
import importlib.metadata
import re

import numpy as np
import onnx
import pytest
from fuzzing import load_or_refusal
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models import (
    FEATURES,
    GATES,
    INPUTS,
    H,
    make_graph,
    make_model,
    random_feeds,
    random_weights,
    recurrent_node,
    run_layer,
    runtime,
)
from support import assert_close
from versions import RECENT_ONNX, RECENT_REFERENCE

from mklpack.onnx import load_layers


def agree(got, want):
    for a, b in zip(got, want, strict=True):
        assert_close(a, b, 1e-5)


@functools.cache
def conformance_cases():
    # Importing a module registers its cases; collect_testcases would build those of every operator.
    package = importlib.import_module("onnx.backend.test.case.node")
    for op in GATES:
        importlib.import_module(f"{package.__name__}.{op.lower()}")
    return [case for case in package._NodeTestCases if case.model.graph.node[0].op_type in GATES]


def test_conformance_cases(engine):
    assert len(conformance_cases()) >= (18 if RECENT_ONNX else 12)
    for case in conformance_cases():
        graph = case.model.graph
        (node,), ((inputs, outputs),) = graph.node, case.data_sets
        values = dict(zip((value.name for value in graph.input), inputs, strict=True))
        feeds = {role: values[name] for role, name in zip(INPUTS, node.input, strict=False) if name}
        stored = {node.input[INPUTS.index(role)]: feeds[role] for role in "WRBP" if role in feeds}
        (layer,) = load_layers(make_model([node], stored)).values()
        got = [y for y, name in zip(run_layer(layer, feeds), node.output, strict=False) if name]
        for a, b in zip(got, outputs, strict=True):
            np.testing.assert_allclose(a, b, rtol=case.rtol, atol=case.atol, err_msg=case.name)
        agree(got, outputs)


VARIANTS = [
    *[(op, names, {}) for op in GATES for names in ("WRB", "WR")],
    *[(op, "WRB", {"clip": 0.4}) for op in GATES],
    ("LSTM", "WRB", {"clip": float("inf")}),
    ("LSTM", "WRBP", {}),
    ("LSTM", "WRP", {"clip": 0.4}),
    ("GRU", "WRB", {"linear_before_reset": 1}),
    ("GRU", "WRB", {"linear_before_reset": 1, "clip": 0.4}),
    ("GRU", "WR", {"linear_before_reset": 1}),
    ("RNN", "WRB", {"activations": ["Relu"]}),
    ("RNN", "WRB", {"activations": ["LeakyRelu"], "activation_alpha": [0.3], "activation_beta": [0.0]}),
    ("RNN", "WRB", {"activations": ["Affine"], "activation_alpha": [1.0], "activation_beta": [0.0]}),
    ("GRU", "WRB", {"activations": ["HardSigmoid", "LeakyRelu"]}),
    ("GRU", "WRB", {"activations": ["Sigmoid", "Elu"], "activation_alpha": [0.6]}),
    ("LSTM", "WRB", {"activations": ["Sigmoid", "Softplus", "Relu"]}),
    (
        "LSTM",
        "WRBP",
        {
            "activations": ["HardSigmoid", "Tanh", "Elu"],
            "activation_alpha": [0.3, 0.8],
            "activation_beta": [0.4],
        },
    ),
]


@pytest.mark.parametrize(("op", "names", "attributes"), VARIANTS, ids=str)
def test_agrees_with_onnx_runtime(engine, op, names, attributes):
    for direction, count in [("forward", 1), ("reverse", 1), ("bidirectional", 2)]:
        repeated = {
            key: value * count if isinstance(value, list) else value for key, value in attributes.items()
        }
        weights = random_weights(op, names, count)
        feeds = {**random_feeds(op, count), "sequence_lens": np.array([2, 4, 1], np.int32)}
        model = make_model(
            [recurrent_node(op, weights | feeds, direction=direction, **repeated)], weights, feeds
        )
        agree(run_layer(load_layers(model)["cell"], feeds), runtime(model, feeds))


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
@RECENT_REFERENCE
def test_layout_1_agrees_with_the_reference(engine, op, direction, count):
    weights, feeds = random_weights(op, directions=count), random_feeds(op, count, layout=1)
    model = make_model([recurrent_node(op, weights | feeds, layout=1, direction=direction)], weights, feeds)
    agree(run_layer(load_layers(model)["cell"], feeds), ReferenceEvaluator(model).run(None, feeds))


WEIGHTS, FEEDS = random_weights("GRU"), random_feeds("GRU")
CELL = recurrent_node("GRU", WEIGHTS | FEEDS)
NOT_W = {name: WEIGHTS[name] for name in "RB"}


def node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def constant(name, value):
    return node("Constant", "", name, value=numpy_helper.from_array(np.asarray(value)))


@pytest.mark.parametrize(("ours", "stored"), [("float64", "float64"), ("float32", "float16")])
def test_dtypes(ours, stored):
    layer = load_layers(make_model([CELL], {name: w.astype(stored) for name, w in WEIGHTS.items()}))["cell"]
    assert layer.dtype == ours
    assert np.array_equal(layer.state_dict()["weight_ih_l0"][-H:], WEIGHTS["W"][0, -H:].astype(stored))


W = WEIGHTS["W"]
EXPRESSIONS = {
    "constant": (17, [constant("W", W)]),
    "attributes of an old opset": (
        9,
        [
            constant("a", W[0].T),
            node("Transpose", "a", "b"),
            node("Slice", "b", "c", starts=[0], ends=[H], axes=[0]),
            node("Slice", "b", "d", starts=[H], ends=[3 * H], axes=[0]),
            node("Concat", "d c", "e", axis=0),
            node("Unsqueeze", "e", "W", axes=[0]),
        ],
    ),
    "split and cast": (
        17,
        [
            constant("a", W.astype(np.float16)),
            node("Split", "a", "b c d", axis=1),
            node("Concat", "c b d", "e", axis=1),
            node("Cast", "e", "W", to=TensorProto.FLOAT),
        ],
    ),
    "weight norm": (
        17,
        [
            constant("a", W),
            node("ReduceL2", "a", "b", axes=[2]),
            node("Div", "a b", "c"),
            node("Identity", "c", "W"),
        ],
    ),
    "low rank": (
        17,
        [
            constant("a", W),
            constant("b", W[0, :FEATURES]),
            constant("c", W[0, 0]),
            node("MatMul", "a b", "d"),
            node("MatMul", "c c", "e"),
            node("Tanh", "e", "f"),
            node("Sub", "d f", "W"),
        ],
    ),
    "filled": (
        17,
        [
            constant("a", W),
            node("Shape", "a", "b"),
            node("ConstantOfShape", "b", "c", value=numpy_helper.from_array(np.float32([0.1]))),
            node("Constant", "", "d", value_floats=[0.1, -0.3]),
            node("Expand", "d b", "e"),
            node("Add", "c e", "W"),
        ],
    ),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_weights_left_as_expressions(engine, name):
    opset, nodes = EXPRESSIONS[name]
    model = make_model([*nodes, CELL], NOT_W, FEEDS, opset)
    before = model.SerializeToString()
    agree(run_layer(load_layers(model)["cell"], FEEDS), runtime(model, FEEDS))
    assert model.SerializeToString() == before


def test_nested_ifs_each_with_its_own_weights(engine):
    """The shape of silero-vad 6.2's file: constants in an outer branch, rearranged in an inner one."""

    def choice(condition, name, then, otherwise):
        return node(
            "If", condition, f"{name}.y", then_branch=make_graph(then), else_branch=make_graph(otherwise)
        )

    def inner(name, order):
        cell = helper.make_node("GRU", ["X", "W", "R", "B"], [f"{name}.y"], name, hidden_size=H)
        return [node("Split", "raw", "p q r", axis=1), node("Concat", order, "W", axis=1), cell]

    def outer(name, w):
        return [
            constant("raw", w),
            choice("second", name, inner(name + "1", "q p r"), inner(name + "0", "r q p")),
        ]

    feeds = {"X": FEEDS["X"], "first": np.array(True), "second": np.array(True)}
    model = make_model([choice("first", "top", outer("1", W), outer("0", -W))], NOT_W, feeds)
    layers = load_layers(model)
    assert sorted(layers) == ["00", "01", "10", "11"]
    for name, layer in layers.items():
        feeds.update(first=np.array(name[0] == "1"), second=np.array(name[1] == "1"))
        agree(run_layer(layer, feeds)[:1], runtime(model, feeds))


def function_model(body, opset=17):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    inputs = ["X", "W", "R", "B", "initial_h"]
    function = helper.make_function("local", "GRU", inputs, ["Y", "Y_h"], body, opsets)
    model = make_model([node("GRU", " ".join(inputs), "Y Y_h", domain="local")], WEIGHTS, FEEDS)
    model.functions.append(function)
    model.opset_import.append(opsets[1])
    return model


def test_a_node_in_a_function(engine):
    model = function_model([CELL])
    (layer,) = load_layers(model).values()
    agree(run_layer(layer, FEEDS), runtime(model, FEEDS))


def test_names():
    cells = [
        helper.make_node("GRU", ["X", "W", "R"], ["", f"h{k}"], name) for k, name in enumerate(["b", "", "b"])
    ]
    assert list(load_layers(make_model(cells, WEIGHTS))) == ["b", "h1", "b#2"]


def test_a_model_may_be_given_as_its_bytes(engine):
    model = make_model([CELL], WEIGHTS, FEEDS)
    agree(run_layer(load_layers(model.SerializeToString())["cell"], FEEDS), runtime(model, FEEDS))


def test_initializers_that_are_also_inputs():
    assert list(load_layers(make_model([CELL], WEIGHTS, FEEDS | WEIGHTS))) == ["cell"]


def test_external_data(engine, tmp_path):
    model, path = make_model([constant("W", W), CELL], NOT_W, FEEDS), tmp_path / "model.onnx"
    want = runtime(model, FEEDS)
    onnx.save(
        model, path, save_as_external_data=True, location="data", size_threshold=0, convert_attribute=True
    )
    agree(run_layer(load_layers(path)["cell"], FEEDS), want)
    with pytest.raises(ValueError, match=r"'cell'.*pass the model's path"):
        load_layers(onnx.load(path, load_external_data=False))

    (tmp_path / "inner").mkdir()
    model.graph.initializer[0].external_data[0].value = "../data"
    (tmp_path / "inner" / "data").write_bytes((tmp_path / "data").read_bytes())
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "data").write_bytes((tmp_path / "data").read_bytes()[:-4])
    for broken in (path, tmp_path / "inner" / "model.onnx"):
        with pytest.raises(ValueError, match=r"'cell'.*cannot be read"):
            load_layers(broken)


@pytest.mark.parametrize(
    ("op", "export"),
    [
        ("RNN", {"dynamo": False}),
        ("GRU", {"dynamo": False, "do_constant_folding": False, "keep_initializers_as_inputs": True}),
        ("LSTM", {"dynamo": False, "opset_version": 9, "do_constant_folding": False}),
        ("LSTM", {"dynamo": True}),
        ("GRU", {"dynamo": True, "optimize": False}),
    ],
    ids=str,
)
def test_files_from_pytorch(op, export, tmp_path):
    import torch

    torch.manual_seed(0)
    module, x = getattr(torch.nn, op)(3, 5, 2, bidirectional=True).eval(), torch.randn(4, 2, 3)
    torch.onnx.export(module, (x,), tmp_path / "model.onnx", verbose=False, **export)
    attributes = [each for node in onnx.load(tmp_path / "model.onnx").graph.node for each in node.attribute]
    if op == "GRU" and not any(each.name == "linear_before_reset" and each.i for each in attributes):
        pytest.skip("an older onnxscript writes another GRU than PyTorch's")
    y = x.numpy()
    for layer in load_layers(tmp_path / "model.onnx").values():
        y, _ = layer(y)
    assert_close(y, module(x)[0].detach().numpy(), 1e-5)


def test_a_traced_loop_holds_its_weights_once(tmp_path, monkeypatch):
    import torch

    class Decoder(torch.nn.GRU):
        def forward(self, x):
            for _ in range(40):
                x = super().forward(x)[0]
            return x

    torch.manual_seed(0)
    module, x = Decoder(16, 16).eval(), torch.randn(4, 2, 16)
    torch.onnx.export(module, (x,), tmp_path / "model.onnx", dynamo=False, do_constant_folding=False)
    monkeypatch.setattr("mklpack.onnx._loading.constants._FREE_ELEMENTS", 0)  # as if the weights were large
    layers = load_layers(tmp_path / "model.onnx").values()
    assert len(layers) == 40
    assert len({id(layer._current()) for layer in layers}) == 1
    y = x.numpy()
    for layer in layers:
        y, _ = layer(y)
        with layer, layer.edit() as weights:  # which must not reach the later ones
            weights["weight_hh_l0"] += 1
    assert_close(y, module(x).detach().numpy(), 1e-5)


def test_a_small_file_cannot_describe_many_layers(monkeypatch):
    monkeypatch.setattr("mklpack.onnx._loading.constants._FREE_ELEMENTS", 0)
    cells = [recurrent_node("GRU", WEIGHTS, clip=1.0 + k) for k in range(100)]
    for k, cell in enumerate(cells):
        cell.output[:] = [f"y{k}"]
    with pytest.raises(ValueError, match=r"node 'cell'.*far larger"):
        load_layers(make_model(cells, WEIGHTS))


def silero(name):
    return importlib.metadata.distribution("silero-vad").locate_file(f"silero_vad/data/{name}")


def test_silero_vad(engine):
    path = silero("silero_vad_16k_sequence.onnx")
    ((name, layer),) = load_layers(path).items()
    graph = onnx.load(path).graph
    (cell,) = [candidate for candidate in graph.node if candidate.name == name]
    x, h, c = np.random.default_rng(0).standard_normal((3, 1, 1, 128)).astype(np.float32)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    feeds = {cell.input[0]: np.concatenate([x, -x, x]), "h": h, "c": c}
    got = run_layer(layer, {"X": feeds[cell.input[0]], "initial_h": h, "initial_c": c})
    agree(got, runtime(make_model([cell], stored, feeds), feeds))


def test_an_unrolled_cell():
    with pytest.raises(ValueError, match="unrolled"):
        load_layers(silero("silero_vad.onnx"))


def with_attributes(op="GRU", directions=1, **attributes):
    weights = random_weights(op, directions=directions)
    return make_model([recurrent_node(op, weights, **attributes)], weights)


def computed(*nodes):
    return make_model([*nodes, CELL], NOT_W, FEEDS)


DOUBLINGS = [node("Concat", f"w{k} w{k}", f"w{k + 1}", axis=0) for k in range(60)]
REFUSED = [
    ("run time", make_model([CELL], NOT_W, FEEDS | {"W": W})),
    ("run time", computed(node("Mul", "X R", "W"))),
    ("RandomNormal", computed(node("RandomNormal", "", "W", shape=W.shape))),
    ("run time", make_model([node("Loop", "", "y", body=make_graph([CELL], feeds={"W": W}))], WEIGHTS)),
    ("not defined", computed()),
    ("depends on itself", computed(node("Neg", "V", "W"), node("Neg", "W", "V"))),
    ("far larger", computed(constant("s", [2**20] * 2), node("ConstantOfShape", "s", "W"))),
    ("far larger", computed(constant("s", [2**20] * 3), node("Tile", "R s", "W"))),
    ("far larger", computed(constant("w0", np.int8([1])), *DOUBLINGS, node("Neg", "w60", "W"))),
    (
        "far larger",
        computed(
            constant("s", [2**20, 1]),
            node("ConstantOfShape", "s", "a"),
            node("Transpose", "a", "b"),
            node("MatMul", "a b", "W"),
        ),
    ),
    (
        "far larger",
        computed(constant("a", np.zeros((0, 2**40), np.float32)), node("ReduceL2", "a", "W", axes=[0])),
    ),
    (
        "far larger",
        computed(constant("a", W[:, :, :0]), constant("s", [2**40, 1, 1]), node("Expand", "a s", "W")),
    ),
    ("list of lengths", computed(constant("s", np.zeros((2**40, 0), int)), node("Tile", "R s", "W"))),
    ("num_outputs", make_model([node("Split", "R", "W", num_outputs=2**40), CELL], NOT_W, opset=18)),
    ("text", computed(node("Cast", "R", "W", to=TensorProto.STRING))),
    ("input_forget", with_attributes("LSTM", input_forget=1)),
    ("quantised", make_model([node("DynamicQuantizeLSTM", "X W R", "cell", domain="com.microsoft")])),
    ("quantised", computed(constant("W", W.astype(np.int8)))),
    ("quantised", computed(constant("q", W.astype(np.int8)), node("DequantizeLinear", "q B", "W"))),
    ("Softsign", with_attributes(activations=["Sigmoid", "Softsign"])),
    ("Affine", with_attributes("RNN", activations=["Affine"], activation_alpha=[2.0])),
    ("2 entries", with_attributes(activations=["Sigmoid"])),
    (
        "different activations",
        with_attributes("RNN", 2, direction="bidirectional", activations=["Tanh", "Relu"]),
    ),
    ("W must have shape", with_attributes(direction="bidirectional")),
    ("W must have shape", with_attributes(hidden_size=2**40)),
    ("direction", with_attributes(direction="up")),
    ("layout", with_attributes(layout=2)),
    ("clip", with_attributes(clip=-1.0)),
    ("zoneout", with_attributes(zoneout=0.1)),
    ("cannot be inlined", function_model([CELL], opset=13)),
]


@pytest.mark.parametrize(("reason", "model"), REFUSED, ids=[reason for reason, _ in REFUSED])
def test_what_cannot_be_represented_names_the_node(reason, model):
    error = load_or_refusal(load_layers, model)
    assert isinstance(error, ValueError)
    assert re.search(f"node 'cell'.*{reason}", str(error))


def test_a_function_that_calls_itself():
    with pytest.raises(ValueError, match="cannot be inlined"):
        load_layers(function_model([node("GRU", "X W R B initial_h", "Y Y_h", domain="local")]))


def test_functions_that_double_at_each_level():
    model = function_model([node("f0", "X", "a", domain="local"), CELL])
    for k in range(40):
        calls = [node(f"f{k + 1}", *names, domain="local") for names in ("xa", "ay")]
        model.functions.append(
            helper.make_function("local", f"f{k}", ["x"], ["y"], calls, model.opset_import)
        )
    assert "far larger" in str(load_or_refusal(load_layers, model))


def test_files_that_are_not_models(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(FileNotFoundError):
        load_layers(path)
    for data in (b"", b"some text", with_attributes().SerializeToString()[:200]):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="not an ONNX model"):
            load_layers(path)
    with pytest.raises(TypeError, match="path_or_model"):
        load_layers(3)
