"""The arithmetic between convolutions as one node, against ONNX Runtime running each of its operators."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_tensor_value_info
from onnx_sessions import RECENT, assert_same_error, floats, options_with, plain
from onnx_texts import agreeing, outcomes_of_changed_nodes, parsed

from mklpack.onnx import accelerate

C = 6
STORED = {
    "W": floats(C, 2, 1),
    "alpha": floats(1, C, 1),
    "gain": floats(C, 1, seed=1),
    **{name: floats(C, seed=seed) for seed, name in enumerate(["scale", "shift", "centre"])},
    "variance": floats(C) ** 2 + 0.1,
    **{name: np.float32(number) for name, number in [("tiny", 1e-2), ("two", 2), ("three", 3)]},
    "sizes": np.int64([3, 3]),
}
SNAKE = "a = Mul(alpha, {0})  s = Sin(a)  q = Pow(s, two)  b = Mul(gain, q)  y = Add({0}, b)"
NORM = """
    m = ReduceMean<axes = [2]>(c)  d = Sub(c, m)  dd = Mul(d, d)  v = ReduceMean<axes = [-1]>(dd)
    e = Add(v, tiny)  r = Sqrt(e)  n = Div(d, r)  scaled = Mul(style, n)  styled = Add(scaled, style)
"""
FORMULAS = {
    "Snake": SNAKE.format("c"),
    "AdaIN and Snake": NORM + SNAKE.format("styled"),
    "GLU": "a, b = Split<axis = 1>(c)  s = Sigmoid(b)  y = Mul(a, s)",
    "WaveNet's gate": "a, b = Split<axis = 1>(c, sizes)  t = Tanh(a)  s = Sigmoid(b)  y = Mul(t, s)",
    "a mean of branches": "a = Mul(c, c)  b = Add(a, c)  d = Div(b, three)  y = LeakyRelu<alpha = 0.1>(d)",
    "a mask": "a = Mul(c, mask)  b = Sub(three, a)  y = Div(b, gain)",
    "instance norm": "n = InstanceNormalization<epsilon = 0.01>(c, scale, shift)  y = Elu(n)",
    "batch norm": "a = Mul(c, c)  n = BatchNormalization(a, scale, shift, centre, variance)  y = Softplus(n)",
    "a mean as the result": "a = Mul(c, mask)  y = ReduceMean<axes = [2]>(a)",
}


def after_convolution(formula, outputs="float[] y"):
    inputs = f"float[?, 2, ?] x, float[?, {C}, ?] style, float[?, 1, ?] mask"
    return parsed(f"({inputs}) => ({outputs}) {{ c = Conv(x, W)  {formula} }}", **STORED)


def feed(count, length, **others):
    given = {"x": floats(count, 2, length), "style": floats(count, C, 1), "mask": floats(count, 1, length)}
    return given | others


@pytest.mark.parametrize("name", FORMULAS)
def test_each_is_one_node(engine, name):
    feeds = [feed(*sizes) for sizes in [(1, 1), (3, 1), (2, 7), (1, 513), (2, 1100)]]
    feeds.append(feed(3, 40, style=floats(1, C, 40), mask=floats(3, 1, 1)))
    assert agreeing(after_convolution(FORMULAS[name]), *feeds) == ["Convolution", "Formula"]


@pytest.mark.parametrize("name", ["AdaIN and Snake", "GLU", "a mask"])
def test_on_the_sessions_threads(name):
    agreeing(after_convolution(FORMULAS[name]), feed(2, 17000), feed(700, 9), feed(0, 5), threads=3)


def test_a_sine_is_right_at_any_angle(engine):
    text = "(float[1, 1, ?] x) => (float[] c, float[] y) { c = Conv(x, one)  y = Sin(x) }"
    session = accelerate(parsed(text, one=floats(1, 1, 1)), options_with())
    for largest in 1e-20, 4, 16384, 1e5, 3e38:
        x = np.linspace(-largest, largest, 20001).astype(np.float32)
        y = session.run(["y"], {"x": x[None, None]})[0].ravel()
        assert np.abs(y - np.sin(x.astype(np.float64))).max() < 2.5e-7 * min(1, largest)
    y = session.run(["y"], {"x": np.float32([[[np.inf, 1, np.nan, -np.inf]]])})[0].ravel()
    assert np.isnan(y).tolist() == [True, False, True, True]


def test_a_value_that_something_else_reads_is_still_made():
    model = after_convolution(FORMULAS["AdaIN and Snake"], "float[] y, float[] n")
    assert agreeing(model, feed(2, 9)) == ["Convolution", "Formula", "Formula"]
    model = after_convolution(FORMULAS["GLU"], "float[] y, float[] a")
    assert agreeing(model, feed(2, 9)) == ["Convolution", "Split", "Formula"]


def test_a_split_begins_a_formula():
    model = after_convolution("m = Mul(c, c)  s = Sin(m)  a, b = Split<axis = 1>(s)  y = Mul(a, b)")
    assert agreeing(model, feed(2, 9)) == ["Convolution", "Formula", "Formula"]


@pytest.mark.parametrize("factor", ["two", "deep_two"])
def test_a_value_need_not_have_the_three_axes_that_the_file_declares(factor):
    """An exporter declares the shapes that it saw, though `squeeze()` gives others for other inputs."""
    text = f"""
        (float[?, 2, ?] x, float[] u, float[] v) => (float[] c, float[?, ?, ?] y) {{
            c = Conv(x, W)  a = Mul(u, v)  b = Mul(a, {factor})  y = Tanh(b)
        }}"""
    model = parsed(text, deep_two=np.float32([[[2]]]), **STORED)
    model.graph.value_info.extend(
        make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3) for name in "ab"
    )
    shapes = [
        ((), ()),
        ((5,), (2, 1)),
        ((2, 3, 4, 5), (5,)),
        ((2, 1, 3, 1, 5), (4, 1, 2, 1)),
        ((0, 2, 3, 4), (4,)),
    ]
    feeds = [{"x": floats(1, 2, 3), "u": floats(*u), "v": floats(*v, seed=1)} for u, v in shapes]
    assert sorted(agreeing(model, *feeds)) == ["Convolution", "Formula"]


def test_a_long_run_is_cut_into_several_nodes():
    steps = " ".join(f"t{k} = Tanh(v{k})  v{k + 1} = Sub(t{k}, gain)" for k in range(70))
    found = agreeing(after_convolution(f"v0 = Mul(c, mask) {steps} y = Abs(v70)"), feed(2, 9))
    assert found == ["Convolution", *["Formula"] * 3]


@pytest.mark.parametrize(
    ("formula", "stays"),
    [
        ("m = ReduceMean<axes = [1]>(c)  a = Sub(c, m)  y = Tanh(a)", "ReduceMean"),
        ("a = Abs(c)  b = Pow(a, three)  y = Mul(b, c)", "Pow"),
        ("a, b = Split<axis = 2>(c)  s = Sigmoid(b)  y = Mul(a, s)", "Split"),
        ("a = Cast<to = 11>(c)  b = Mul(a, a)  d = Sub(b, a)  y = Cast<to = 1>(d)", "Sub"),
        ("a = Tanh(mask)  b = Mul(a, c)  y = Sub(b, three)", "Tanh"),
    ],
)
def test_what_a_formula_cannot_do_or_would_repeat_stays(formula, stays):
    assert stays in agreeing(after_convolution(formula), feed(2, 8))


@RECENT
def test_shapes_that_do_not_broadcast_raise_their_kind_of_error():
    model = after_convolution(FORMULAS["a mask"])
    for mask in floats(2, 1, 8), floats(3, 1, 9):
        assert_same_error(accelerate(model, options_with()), plain(model), feed(2, 9, mask=mask), "broadcast")


def test_a_changed_node_never_crashes(tmp_path):
    formula = "a, b = Split<axis = 1>(c)  m = ReduceMean<axes = [2]>(a)  d = Sub(b, m)  y = Mul(d, mask)"
    outcomes = outcomes_of_changed_nodes(
        after_convolution(formula), feed(2, 9), "Formula", tmp_path / "a.onnx"
    )
    assert outcomes == {"ran", "refused"}
