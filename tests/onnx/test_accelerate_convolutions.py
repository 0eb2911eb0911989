"""Which convolutions we take, and what goes into them, against ONNX Runtime running each operator."""

import itertools

import numpy as np
import pytest
from onnx_sessions import RECENT, assert_same_error, check_left, floats, options_with, plain
from onnx_texts import agreeing, parsed

from mklpack.onnx import accelerate

C = 12
STORED = {
    "W": floats(C, C, 4, scale=0.2),
    "V": floats(C, C, 3, scale=0.2),
    "B": floats(C),
    "pads": np.int64([0, 0, 2, 0, 0, 1]),
    "no_pads": np.zeros(6, np.int64),
    "cuts": np.int64([0, 0, -1, 0, 0, 0]),
    "channel_pads": np.int64([0, -1, 0, 0, 1, 0]),
    "one": np.float32(1),
    "start": np.int64([1]),
    "stop": np.int64([-2]),
    "far": np.int64([7]),
    "time": np.int64([2]),
}
FEEDS = [{"x": floats(n, C, length), "style": floats(n, C, 1)} for n, length in [(1, 5), (2, 150)]]


def model_of(nodes, outputs="float[] y", opset=17, **stored):
    inputs = f"float[?, {C}, ?] x, float[?, {C}, 1] style"
    return parsed(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, **STORED | stored)


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_groups_strides_and_dilations(best_engine, operator):
    for groups, (stride, dilation) in itertools.product([1, 3, C], [(1, 1), (2, 1), (3, 2)]):
        more = f", output_padding = [{stride - 1}]" if operator == "ConvTranspose" else ""
        options = f"group = {groups}, strides = [{stride}], dilations = [{dilation}], pads = [2, 1]{more}"
        model = model_of(f"y = {operator}<{options}>(x, G, B)", G=floats(C, C // groups, 4, scale=0.2))
        assert agreeing(model, *FEEDS) == ["Convolution"]


@pytest.mark.parametrize(
    ("nodes", "count"),
    [
        ("a = LeakyRelu<alpha = 0.1>(x)  c = Conv<pads = [1, 1]>(a, V, B)  y = Add(c, x)", 1),
        ("c = Conv<pads = [1, 1]>(x, V)  s = Add(x, c)  y = Elu<alpha = 0.7>(s)", 1),
        ('a = Elu(x)  p = Pad<mode = "reflect">(a, pads)  c = Conv(p, W)  y = Abs(c)', 1),
        ('p = Pad<mode = "edge">(x, pads)  y = Conv<strides = [2]>(p, W)', 1),
        ("a = Softplus(x)  p = Pad(a, pads)  y = Conv(p, W)", 1),
        ('a = Tanh(x)  p = Pad<mode = "reflect">(a, no_pads)  y = Conv<pads = [3, 0]>(p, W)', 1),
        ("c = ConvTranspose<strides = [2]>(x, W, B)  s = Slice(c, start, stop, time)  y = Relu(s)", 1),
        ("g = com.microsoft.Gelu(x)  c = Conv(g, V)  s = Sigmoid(c)  y = Mul(c, s)", 1),
        ("a = Relu(x)  b = Conv<pads = [1, 1]>(a, V)  c = Conv<pads = [2, 1]>(a, W)  y = Add(b, c)", 2),
    ],
)
def test_the_nodes_around_a_convolution_go_into_it(best_engine, nodes, count):
    assert agreeing(model_of(nodes), *FEEDS) == ["Convolution"] * count


@pytest.mark.parametrize(
    ("nodes", "outputs", "stays"),
    [
        ("a = Relu(x)  c = Conv<pads = [1, 1]>(a, V)  y = Mul(c, a)", "", "Relu"),
        ("a = Relu(x)  y = Conv(a, V)", ", float[] a", "Relu"),
        ("c = Conv<pads = [1, 1]>(x, V)  y = Add(c, x)", ", float[] c", "Add"),
        ("c = Conv<pads = [1, 1]>(x, V)  y = Add(c, c)", "", "Add"),
        ("c = Conv(x, V)  y = Add(c, style)", "", "Add"),
        ("c = Conv<pads = [1, 1]>(x, V)  a = Relu(c)  y = Add(a, x)", "", "Add"),
        ("p = Pad(x, pads, one)  y = Conv(p, W)", "", "Pad"),
        ("p = Pad(x, cuts)  y = Conv(p, W)", "", "Pad"),
        ("p = Pad(x, channel_pads)  y = Conv(p, W)", "", "Pad"),
        ('p = Pad<mode = "reflect">(x, pads)  y = Conv<pads = [1, 0]>(p, W)', "", "Pad"),
        ('p = Pad<mode = "edge">(x, pads)  y = ConvTranspose(p, W)', "", "Pad"),
        ("c = ConvTranspose(x, W)  y = Slice(c, start, far, time)", "", "Slice"),
        ("c = ConvTranspose(x, W)  y = Slice(c, far, stop, time)", "", "Slice"),
        ("c = ConvTranspose(x, W)  y = Slice(c, start, stop, start)", "", "Slice"),
        ("c = Conv(x, V)  y = Slice(c, start, stop, time)", "", "Slice"),
    ],
)
def test_those_that_it_cannot_do_stay(nodes, outputs, stays):
    assert {"Convolution", stays} <= set(agreeing(model_of(nodes, "float[] y" + outputs), *FEEDS))


def test_an_addend_that_turns_out_to_broadcast():
    text = (
        "(float[?, ?, ?] x, float[?, ?, ?] z) => (float[] y) { c = Conv(x, V)  s = Add(c, z)  y = Tanh(s) }"
    )
    shapes = [(2, 9, (2, C, 7)), (2, 9, (1, C, 1)), (2, 9, (2, 1, 7)), (1, 3, (3, C, 4))]
    feeds = [{"x": floats(count, C, length), "z": floats(*z)} for count, length, z in shapes]
    assert agreeing(parsed(text, **STORED), *feeds) == ["Convolution"]


@pytest.mark.parametrize(
    ("nodes", "want"),
    [
        ("p = Pad(x, pads)  u = Unsqueeze(p, time)  c = Conv<dilations = [1, 2]>(u, F)", []),
        ('u = Unsqueeze(x, time)  c = Conv<auto_pad = "SAME_UPPER", strides = [1, 2]>(u, F)', []),
        ("u = Unsqueeze(x, time)  c = ConvTranspose<strides = [1, 2], pads = [0, 1, 0, 2]>(u, F)", []),
        ("u = Unsqueeze(x, start)  t = Transpose<perm = [0, 2, 1, 3]>(u)  c = Conv(t, F)", ["Squeeze"]),
        (
            "u = Unsqueeze(x, time)  c = Conv<strides = [2, 1], pads = [1, 0, 0, 0]>(u, F)",
            ["Squeeze", "Conv"],
        ),
    ],
)
def test_keras_convolves_an_image_of_one_row(nodes, want):
    rest = "s = Squeeze(c, time)  b = Add(s, shift)  r = Relu(b)  y = Conv(r, V)"
    model = model_of(f"{nodes}  {rest}", F=STORED["V"][:, :, None], shift=floats(1, C, 1))
    found = agreeing(model, *FEEDS)
    assert found.count("Convolution") == 2 - ("Conv" in want)
    assert ("Squeeze" in found, "Add" in found) == ("Squeeze" in want, "Conv" in want)


@pytest.mark.parametrize(
    ("opset", "image"),
    [
        (17, "u = Unsqueeze(x, time)"),
        (17, "v = Unsqueeze(x, start)  u = Transpose<perm = [0, 2, 1, 3]>(v)"),
        (11, "v = Unsqueeze<axes = [-3]>(x)  u = Transpose<perm = [0, 2, 1, 3]>(v)"),
    ],
)
def test_keras_reads_the_shape_of_a_transposed_ones_image(opset, image):
    nodes = f"{image}  y = ConvTranspose<strides = [1, 2]>(u, F)  s = Shape(y)"
    model = model_of(nodes, "float[] y, int64[] s", opset, F=STORED["V"][:, :, None])
    assert agreeing(model, *FEEDS)[-3:] == ["Convolution", "Unsqueeze", "Shape"]


def test_an_image_whose_one_row_has_become_a_column_stays():
    nodes = "v = Unsqueeze(x, time)  u = Transpose<perm = [0, 1, 3, 2]>(v)  y = ConvTranspose(u, F)"
    check_left(model_of(nodes, F=STORED["V"][:, :, None]), FEEDS[0], "not along one axis")


def test_older_operator_sets_have_attributes_for_inputs():
    nodes = """
        p = Pad<mode = "reflect", pads = [0, 0, 2, 0, 0, 1]>(x)  c = Conv(p, W)  t = ConvTranspose(c, W)
        y = Slice<starts = [1], ends = [-2], axes = [2]>(t)"""
    assert agreeing(model_of(nodes, opset=9), *FEEDS) == ["Convolution"] * 2


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    "options", ["strides = [2]", "strides = [5]", "strides = [2], dilations = [3], output_padding = [1]"]
)
def test_a_transposed_one_that_pads_itself(side, options):
    model = model_of(f'y = ConvTranspose<auto_pad = "{side}", {options}>(x, V, B)')
    assert agreeing(model, *FEEDS) == ["Convolution"]


@RECENT
@pytest.mark.parametrize("side", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("length", [9, 10, 11, 12])
def test_a_transposed_one_with_the_length_of_its_result(side, length):
    options = f'auto_pad = "{side}", strides = [1, 2], output_shape = [1, {length}]'
    nodes = f"u = Unsqueeze(x, time)  c = ConvTranspose<{options}>(u, F, B)  y = Squeeze(c, time)"
    model = model_of(nodes, F=STORED["V"][:, :, None])
    assert agreeing(model, FEEDS[0]) == ["Convolution"]
    short = FEEDS[0] | {"x": floats(1, C, 2)}
    assert_same_error(accelerate(model, options_with()), plain(model), short, "too short")


@RECENT
@pytest.mark.parametrize("then", ["Tanh(c)", "Slice(c, start, stop, time)"])
def test_a_transposed_one_makes_its_bias_of_no_frames(then):
    model = model_of(f"a = Sigmoid(x)  c = ConvTranspose<strides = [2]>(a, W, B)  y = {then}")
    assert agreeing(model, FEEDS[1] | {"x": floats(2, C, 0)}) == ["Convolution"]
