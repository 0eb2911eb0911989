"""Our operators for MatMul, Gemm and Conv, against ONNX Runtime's own."""

import itertools

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node, make_tensor_value_info
from onnx_sessions import (
    RECENT,
    assert_same_error,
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
from onnx_texts import agreeing, parsed

from mklpack.onnx import accelerate

K, M = 131, 150
MATRIX = {"B": floats(K, M, scale=0.1)}
ACTIVATIONS = [
    ("Relu", {}),
    ("Tanh", {}),
    ("Sigmoid", {}),
    ("LeakyRelu", {}),
    ("LeakyRelu", {"alpha": 0.3}),
    ("HardSigmoid", {}),
    ("HardSigmoid", {"alpha": 0.4, "beta": 0.3}),
]


@pytest.fixture(autouse=True)
def all_but_the_rule_take_small_products(request):
    if request.node.originalname != "test_the_rule":
        request.getfixturevalue("small_products_are_taken")


def convolution(units=70, channels=67, taps=3, bias=True, after=(), **attributes):
    stored = {"W": floats(units, channels, taps, scale=0.1)} | ({"B": floats(units)} if bias else {})
    return model_of([make_node("Conv", ["X", *stored], ["Y"], **attributes), *after], stored, {"X": floats()})


@pytest.mark.parametrize("pool", [1, 3])
def test_matmul_takes_any_leading_axes(engine, pool):
    model = model_of([make_node("MatMul", ["A", "B"], ["Y"])], MATRIX, {"A": floats()})
    session, reference = check(model, {"A": floats(K)}, "Dense", pool), plain(model)
    for leading in [(1,), (7,), (2, 3, 5), (260,), (0,), (2, 0)]:
        assert_same_outputs(session, reference, {"A": floats(*leading, K)})


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, -2.0), (1.0, 0.0)])
def test_gemm_broadcasts_c(best_engine, transposed, alpha, beta):
    node = make_node("Gemm", ["A", "B", "C"], ["Y"], transB=transposed, alpha=alpha, beta=beta)
    feeds = {"A": floats(5, K), "C": floats(M)}
    model = model_of([node], {"B": MATRIX["B"].T if transposed else MATRIX["B"]}, feeds)
    session, reference = check(model, feeds, "Dense"), plain(model)
    for shape in [(), (1,), (1, 1), (1, M), (5, 1), (5, M)]:
        assert_same_outputs(session, reference, feeds | {"C": floats(*shape)})


@pytest.mark.parametrize(("name", "parameters"), ACTIVATIONS)
def test_a_bias_and_an_activation_go_into_the_product(best_engine, name, parameters):
    stored, activate = MATRIX | {"C": floats(M)}, make_node(name, ["Y"], ["Z"], **parameters)
    matmul = [make_node("MatMul", ["A", "B"], ["P"]), make_node("Add", ["C", "P"], ["Y"]), activate]
    gemm = [make_node("Gemm", ["A", "B", "C"], ["Y"]), activate]  # ONNX Runtime fuses this one itself
    feeds = {"A": floats(6, K)}
    for nodes in matmul, gemm:
        assert operators(check(model_of(nodes, stored, feeds), feeds, "Dense")) == ["Dense"]
        assert operators(check(model_of(nodes, stored, feeds, ["Y", "Z"]), feeds, "Dense")) == ["Dense", name]
    assert operators(check(convolution(after=[activate]), {"X": floats(2, 67, 5)}, "Convolution")) == [
        "Convolution"
    ]


def test_a_transposed_operand_is_turned_first():
    stored = {"B": floats(K, M, scale=0.1)}
    gemm = parsed("(float[] x) => (float[] y) { y = Gemm<transA = 1>(x, B) }", **stored)
    assert agreeing(gemm, {"x": floats(K, 3)}) == ["Transpose", "Dense"]
    text = "(float[?, ?, ?] x) => (float[] y) { t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(t, B) }"
    assert agreeing(parsed(text, **stored), {"x": floats(2, K, 3)}) == ["Transpose", "Dense"]


def test_their_fusions_are_kept():
    feeds, stored = {"A": floats(2, 3, K)}, MATRIX | {"C": floats(M), "half": np.float32(0.5)}
    scaled = [make_node("MatMul", ["A", "B"], ["P"]), make_node("Mul", ["P", "half"], ["Y"])]
    assert operators(check(model_of(scaled, stored, feeds), feeds, "Dense")) == ["Dense"]

    feeds = {"A": floats(3, K)}
    softsign = [make_node("Gemm", ["A", "B", "C"], ["Y"]), make_node("Softsign", ["Y"], ["Z"])]
    check_left(model_of(softsign, stored, feeds), feeds, "has fused Softsign into it")

    norm = {
        "scale": floats(70),
        "shift": floats(70, seed=1),
        "mean": floats(70, seed=2),
        "var": floats(70) ** 2 + 1,
    }
    model = convolution(after=[make_node("BatchNormalization", ["Y", *norm], ["Z"])])
    model.graph.initializer.extend(model_of(scaled, norm, {}).graph.initializer)
    assert operators(check(model, {"X": floats(2, 67, 5)}, "Convolution")) == ["Convolution"]


def test_the_steps_of_an_unrolled_cell_share_their_weights():
    nodes = [make_node("MatMul", [f"h{t}", "B"], [f"z{t}"]) for t in range(5)]
    nodes += [make_node("Tanh", [f"z{t}"], [f"h{t + 1}"]) for t in range(5)]
    feeds = {"h0": floats(2, M)}
    session = check(model_of(nodes, {"B": floats(M, M, scale=0.1)}, feeds), feeds, "Dense")
    keys = [a.s for node in graph_of(session).graph.node for a in node.attribute if a.name == "weights"]
    assert keys == keys[:1] * 5


def test_one_matrix_used_in_two_ways_is_packed_twice():
    nodes = [
        make_node("Gemm", ["A", "B"], ["P"]),
        make_node("Gemm", ["P", "B"], ["Q"], transB=1),
        make_node("Gemm", ["Q", "B"], ["Y"], alpha=0.25),
    ]
    feeds = {"A": floats(2, M)}
    check(model_of(nodes, {"B": floats(M, M, scale=0.1)}, feeds), feeds, "Dense")


@pytest.mark.parametrize("pool", [1, 3])
def test_convolutions(engine, pool):
    random = np.random.default_rng(pool)
    for channels, taps in [(1, 197), (5, 40), (67, 3), (130, 1), (96, 2), (29, 7)]:
        stride, dilation = int(random.integers(1, taps + 1)), int(random.choice([1, 1, 2, 5]))
        stride = 2 if taps == 1 else stride if dilation == 1 else 1 + stride % 2
        pads = random.integers(0, taps + 2, 2).tolist()
        model = convolution(70, channels, taps, taps > 2, strides=[stride], dilations=[dilation], pads=pads)
        session, reference = accelerate(model, options_with(pool)), plain(model)
        assert operators(session) == ["Convolution"]
        shortest = max(1, (taps - 1) * dilation + 1 - sum(pads))
        for count, steps in [(1, 0), (5, 0), (2, 1), (1, 4), (67, 2), (3, 211), (0, 2)]:
            assert_same_outputs(session, reference, {"X": floats(count, channels, shortest + steps * stride)})


@pytest.mark.parametrize("auto_pad", ["VALID", "SAME_UPPER", "SAME_LOWER"])
def test_automatic_padding(auto_pad):
    for taps, stride in [(3, 1), (4, 1), (4, 3), (5, 2), (3, 3)]:
        model = convolution(taps=taps, strides=[stride], auto_pad=auto_pad)
        session, reference = check(model, {"X": floats(1, 67, 9)}, "Convolution"), plain(model)
        for length in range(taps if auto_pad == "VALID" else 1, 9):
            assert_same_outputs(session, reference, {"X": floats(2, 67, length)})


def test_a_sequence_shorter_than_the_kernel_fares_as_in_onnx_runtime():
    for stride, pads, length in itertools.product([1, 3], [[0, 0], [1, 1], [3, 3]], range(6)):
        model, feeds = convolution(taps=6, strides=[stride], pads=pads), {"X": floats(2, 67, length)}
        session, reference = accelerate(model, options_with()), plain(model)
        try:
            reference.run(None, feeds)
        except Exception:
            assert_same_error(session, reference, feeds, "X")
        else:
            assert_same_outputs(session, reference, feeds)


@pytest.mark.parametrize(("precision", "tol"), [("int16", 1e-3), ("bfloat16", 1e-2), ("int8", 3e-2)])
def test_precisions_spare_raw_features(best_engine, precision, tol):
    def error(model, feeds, ours):
        session = check(model, feeds, ours, 2, precision, tol)
        return np.abs(session.run(None, feeds)[0] - plain(model).run(None, feeds)[0]).max()

    raw = model_of([make_node("MatMul", ["A", "B"], ["Y"])], MATRIX, {"A": floats()})
    bounded = [make_node("Tanh", ["A"], ["T"]), make_node("MatMul", ["T", "B"], ["Y"])]
    feeds = {"A": floats(9, K)}
    raw_error, bounded_error = (
        error(model, feeds, "Dense") for model in (raw, model_of(bounded, MATRIX, feeds))
    )
    assert bounded_error > (1e-5 if precision == "bfloat16" else 10 * raw_error)


@RECENT
def test_a_wrong_input_raises_their_kind_of_error():
    feeds = {"A": floats(5, K), "C": floats(M)}
    matmul = model_of([make_node("MatMul", ["A", "B"], ["Y"])], MATRIX, feeds)
    gemm = model_of([make_node("Gemm", ["A", "B", "C"], ["Y"])], MATRIX, feeds)
    for model, name, shapes in [
        (matmul, "A", [(), (K + 1,), (K, 5), (5, 0)]),
        (gemm, "A", [(), (2, 5, K), (5, K - 1)]),
        (gemm, "C", [(M + 1,), (4, M), (1, 5, M), (0,)]),
        (convolution(), "X", [(67, 9), (1, 1, 67, 9), (1, 40, 9)]),
    ]:
        session, reference = accelerate(model, options_with()), plain(model)
        for shape in shapes:
            given = ({} if name == "X" else feeds) | {name: floats(*shape)}
            assert_same_error(session, reference, given, f"{name} must")


@pytest.mark.parametrize(
    ("node", "stored", "x", "why"),
    [
        (make_node("MatMul", ["X", "W"], ["Y"]), floats(3, 4), floats(2, 3), "too small"),
        (make_node("MatMul", ["X", "W"], ["Y"]), floats(2, K, M), floats(2, 3, K), "not a matrix"),
        (make_node("MatMul", ["W", "X"], ["Y"]), floats(M, K), floats(K, 2), "not constant"),
        (make_node("Conv", ["X", "W"], ["Y"]), floats(64, 64, 3, 3), floats(1, 64, 4, 4), "one axis"),
    ],
)
def test_other_products_stay(node, stored, x, why):
    check_left(model_of([node], {"W": stored}, {"X": x}), {"X": x}, why)


@pytest.mark.filterwarnings("ignore:accelerate swapped no node")
def test_the_rule():
    def taken(nodes, stored, precision=None, shape=None):
        model = model_of([make_node("Relu", ["X"], ["T"]), *nodes], stored, {})
        model.graph.input.append(make_tensor_value_info("X", 1, shape))
        return not {"Dense", "Convolution"}.isdisjoint(operators(accelerate(model, precision=precision)))

    product, small = make_node("MatMul", ["T", "B"], ["Y"]), {"B": floats(128, 128)}
    assert not taken([product], small)
    assert taken([product], {"B": floats(512, 1024)})
    assert taken([product], small, "int8")
    assert taken([product, make_node("Tanh", ["Y"], ["Z"])], small)
    assert taken([product, make_node("MatMul", ["Y", "B"], ["Z"])], small)


def test_without_their_optimisations():
    model, feeds = convolution(after=[make_node("Relu", ["Y"], ["Z"])]), {"X": floats(2, 67, 5)}
    options = options_with(graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)
    session = accelerate(model, options)
    assert operators(session) == ["Convolution"]
    assert_same_outputs(session, plain(model), feeds)
