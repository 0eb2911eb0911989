"""Our RNN, LSTM and GRU operator, against ONNX Runtime's own."""

import itertools
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import GATES, H, N, T, random_feeds, random_weights, recurrent_node
from onnx_sessions import (
    RECENT,
    assert_same_error,
    assert_same_outputs,
    check,
    check_left,
    floats,
    model_of,
    operators,
    options_with,
    plain,
)
from onnxruntime.quantization import QuantType, quantize_dynamic
from support import assert_close

from mklpack.onnx import accelerate

DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
EACH_OP = pytest.mark.parametrize("op", [pytest.param("RNN", marks=RECENT), "GRU", "LSTM"])


def small(op, direction="forward", names="WRB", lengths=None, **attributes):
    weights = random_weights(op, names, DIRECTIONS[direction])
    feeds = random_feeds(op, DIRECTIONS[direction])
    if lengths is not None:
        feeds["sequence_lens"] = np.int32(lengths)
    node = recurrent_node(op, [*weights, *feeds], direction=direction, **attributes)
    return model_of([node], weights, feeds), feeds


def large(op, direction="bidirectional", steps=9, count=7, inputs=37, hidden=130):
    d, rows = DIRECTIONS[direction], GATES[op] * hidden
    shapes = {"W": (d, rows, inputs), "R": (d, rows, hidden), "B": (d, 2 * rows)}
    weights = {name: floats(*shape, scale=0.08) for name, shape in shapes.items()}
    lengths = np.random.default_rng(0).integers(1, steps + 1, count, np.int32)
    feeds = {"X": floats(steps, count, inputs), "sequence_lens": lengths}
    node = recurrent_node(op, [*weights, *feeds], direction=direction, hidden_size=hidden)
    return model_of([node], weights, feeds), feeds


@EACH_OP
def test_directions_lengths_and_states(engine, op):
    for direction, lengths in itertools.product(DIRECTIONS, [None, [2, 4, 1], [3, 0, 2], [0, 0, 0]]):
        check(*small(op, direction, lengths=lengths), "Recurrent")


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "names", "attributes"),
    [
        *((op, "WR", {}) for op in GATES),
        *((op, "WRB", {"clip": clip}) for op in GATES for clip in (0.4, np.inf)),
        ("LSTM", "WRBP", {}),
        ("LSTM", "WRP", {"clip": 0.4}),
        ("LSTM", "WRB", {"input_forget": 1}),
        ("LSTM", "WRBP", {"input_forget": 1, "clip": 0.4}),
        ("GRU", "WRB", {"linear_before_reset": 1}),
        ("GRU", "WR", {"linear_before_reset": 1}),
        ("GRU", "WRB", {"linear_before_reset": 1, "clip": 0.4}),
    ],
)
def test_options(best_engine, op, names, attributes, direction):
    check(*small(op, direction, names, [4, 2, 3], **attributes), "Recurrent")


@EACH_OP
@pytest.mark.parametrize(
    "name", ["Relu", "Tanh", "Sigmoid", "Softplus", "LeakyRelu", "Elu", "HardSigmoid", "Affine"]
)
def test_any_activation_in_any_place_gives_their_numbers(op, name):
    """Whether or not we take the node: ONNX Runtime has its own ideas about defaults and about lists."""
    usual = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}[op]
    parameters = [{}, {"activation_alpha": [0.3] * 6, "activation_beta": [0.4] * 6}]
    parameters.append({"activation_alpha": [0.1, 0.2, 0.3], "activation_beta": [0.6, 0.5, 0.4]})
    taken = 0
    for place, direction, given in itertools.product(
        range(len(usual)), ["forward", "bidirectional"], parameters
    ):
        names = [*usual[:place], name, *usual[place + 1 :]] * DIRECTIONS[direction]
        model, feeds = small(op, direction, activations=names, **given)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "accelerate swapped no node", UserWarning)
            session = accelerate(model, options_with())
        assert_same_outputs(session, plain(model), feeds)
        taken += "Recurrent" in operators(session)
    assert taken >= (0 if name == "Affine" else 2 * len(usual))


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("pool", [2, 3])
def test_on_the_sessions_threads(best_engine, op, pool):
    check(*large(op), "Recurrent", threads=pool)
    check(*large(op, "forward", steps=30, count=1, hidden=300), "Recurrent", threads=pool)


@pytest.mark.parametrize(("precision", "tol"), [("int16", 1e-3), ("bfloat16", 2e-2), ("int8", 5e-2)])
@pytest.mark.parametrize("op", GATES)
def test_precisions(best_engine, op, precision, tol):
    model, feeds = large(op)
    session = check(model, feeds, "Recurrent", precision=precision, tol=tol)
    assert np.abs(session.run(None, feeds)[0] - plain(model).run(None, feeds)[0]).max() > 2e-6


@pytest.mark.parametrize("precision", [None, "int16", "bfloat16", "int8"])
@pytest.mark.parametrize("op", GATES)
def test_a_value_that_is_not_finite_reaches_only_the_rest_of_its_sequence(op, precision):
    model, feeds = small(op)
    session = accelerate(model, options_with(), precision=precision)
    clean = session.run(None, feeds)[0]
    for value in np.inf, np.nan:
        feeds["X"][2, 1, 0] = value
        y = session.run(None, feeds)[0]
        assert np.array_equal(y[:2], clean[:2])
        assert np.array_equal(y[:, :, ::2], clean[:, :, ::2])
    assert np.isnan(y[2:, :, 1]).all()


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_their_quantised_lstm(best_engine, weight_type, per_channel, tmp_path):
    model, feeds = large("LSTM")
    exact = plain(model).run(None, feeds)
    path = tmp_path / "int8.onnx"
    # Without VNNI, their 8-bit sums saturate.
    quantize_dynamic(model, path, weight_type=weight_type, per_channel=per_channel, reduce_range=True)
    assert "DynamicQuantizeLSTM" in [node.op_type for node in onnx.load(path).graph.node]
    session = check(path, feeds, "Recurrent", tol=5e-2)
    assert_close(session.run(None, feeds)[0], exact[0], 5e-2)


@EACH_OP
def test_each_choice_of_outputs(op):
    model, feeds = small(op, "bidirectional", lengths=[1, 0, 4])
    names = [value.name for value in model.graph.output]
    for wanted in (*itertools.combinations(names, 1), *itertools.combinations(names, 2)):
        model.graph.ClearField("output")
        model.graph.output.extend(helper.make_tensor_value_info(name, 1, None) for name in wanted)
        check(model, feeds, "Recurrent")


@pytest.mark.parametrize(
    "order",
    [(0, 2, 1, 3), (1, 0, 2, 3), (1, 2, 0, 3), (2, 0, 1, 3), (2, 1, 0, 3), (0, 1, 3, 2), (3, 2, 0, 1)],
)
def test_a_transpose_of_y_is_absorbed_if_it_keeps_the_last_axis(order):
    weights, feeds = (
        random_weights("GRU", directions=2),
        {"X": floats(T, N, 2), "sequence_lens": np.int32([1, 4, 2])},
    )
    nodes = [
        recurrent_node("GRU", [*weights, *feeds], direction="bidirectional"),
        helper.make_node("Transpose", ["Y"], ["Z"], perm=order),
    ]
    session = check(model_of(nodes, weights, feeds), feeds, "Recurrent")
    assert ("Transpose" in operators(session)) == (order[3] != 3)
    assert "Transpose" in operators(check(model_of(nodes, weights, feeds, ["Y", "Z"]), feeds, "Recurrent"))


@pytest.mark.parametrize("op", GATES)
def test_no_steps_and_no_sequences(op):
    """ONNX Runtime's own operators abort on some of these. Where they do not, the states are zero."""
    model, feeds = small(op)
    session = accelerate(model)
    y, *states = session.run(None, feeds | {"X": feeds["X"][:0]})
    assert y.shape == (0, 1, N, H)
    assert all(state.shape == (1, N, H) and not state.any() for state in states)
    y, *states = session.run(None, {name: array[:, :0] for name, array in feeds.items()})
    assert [y.shape, states[0].shape] == [(T, 1, 0, H), (1, 0, H)]


@pytest.mark.parametrize("op", GATES)
@RECENT
def test_a_wrong_input_raises_their_kind_of_error(op):
    model, feeds = small(op, lengths=[1, 2, 3])
    session, reference = check(model, feeds, "Recurrent"), plain(model)
    wrong = [
        ("X", feeds["X"][0]),
        ("X", feeds["X"][None]),
        ("X", feeds["X"][..., :1]),
        ("X", floats(T, N, 3)),
    ]
    wrong += [
        ("sequence_lens", np.array(bad, np.int32))
        for bad in ([1, 2], [[1, 2, 3]], [1, 2, T + 1], [1, -1, 2], 3)
    ]
    for state in [name for name in feeds if name.startswith("initial")]:
        wrong += [(state, floats(*shape)) for shape in [(N, H), (2, N, H), (1, N - 1, H), (1, N, H - 1)]]
    for name, array in wrong:
        assert_same_error(session, reference, feeds | {name: array}, f"{name} must")
    assert_same_outputs(session, reference, feeds)


@pytest.mark.parametrize(
    ("op", "direction", "attributes", "why"),
    [
        ("GRU", "forward", {"activations": ["Sigmoid", "Softsign"]}, "Softsign"),
        ("GRU", "bidirectional", {"activations": ["Sigmoid", "Tanh", "Sigmoid", "Relu"]}, "two directions"),
        ("LSTM", "forward", {"input_forget": 1, "activations": ["Relu", "Tanh", "Tanh"]}, "input_forget"),
        ("RNN", "forward", {"clip": 0.0}, "clip"),
    ],
)
def test_a_node_that_we_cannot_run_stays(op, direction, attributes, why):
    check_left(*small(op, direction, **attributes), f"1 {op} left, because .*{why}")


@pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning:onnx.backend.test.case.*")
def test_onnx_conformance_cases():
    """Their weights are inputs, so each is tried as it is, and with the weights stored."""
    from onnx.backend.test.case import node as cases
    from onnx.backend.test.case.node import gru, lstm, rnn  # noqa: F401  importing one lists its cases

    taken = 0
    for case in cases._NodeTestCases:
        model, (inputs, outputs) = case.model, case.data_sets[0]
        if any(attribute.name == "layout" and attribute.i for attribute in model.graph.node[0].attribute):
            with pytest.raises(Exception, match="layout == 1"):  # ONNX Runtime refuses these, and so must we
                accelerate(model, options_with())
            continue
        feeds = dict(zip([value.name for value in model.graph.input], inputs, strict=True))
        check_left(model, feeds, "not constant")
        stored = {name: feeds.pop(name) for name in "WRBP" if name in feeds}
        results = [value.name for value in model.graph.output]
        session = check(model_of(model.graph.node, stored, feeds, results), feeds, "Recurrent")
        for got, want in zip(session.run(None, feeds), outputs, strict=True):
            assert_close(got, want, 1e-4)
        taken += 1
    assert taken >= 9
