"""The engine's convolution against PyTorch in float64: each of its forms, precisions and instruction sets."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch
from guard_pages import Guarded
from torch.nn import functional

from mklpack._bindings.numpy import engine as core
from mklpack._bindings.torch.door import ConvolutionOptions, PackedConvolution, convolve

# Of the relative L2 error. "live" is float32 without a pack.
TOLERANCES = {"live": 1.5e-6, "float32": 1.5e-6, "int16": 5e-4, "bfloat16": 5e-3, "int8": 2.5e-2}
EVERY_PRECISION = pytest.mark.parametrize("precision", TOLERANCES)


class Layer(NamedTuple):
    channels: int  # of a group, as are the units
    units: int
    taps: int
    length: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    output_padding: int | None = None  # None if it is not transposed
    edges: tuple[int, int, str] = (0, 0, "zeros")
    room: int = 0  # the most bytes of transformed weights that a pack keeps, unless 0

    def make(self, count=1, dtype=torch.float32):
        """x, the weight and the bias."""
        first, second = self.units, self.channels
        if self.output_padding is not None:
            first, second = second, first
        numbers = torch.Generator().manual_seed(0)
        x, weight, bias = (
            torch.randn(shape, generator=numbers, dtype=dtype)
            for shape in (
                (count, self.channels * self.groups, self.length),
                (first * self.groups, second, self.taps),
                (self.units * self.groups,),
            )
        )
        return x, weight / (self.channels * self.taps) ** 0.5, bias

    def options(self):
        if self.output_padding is None:
            return ConvolutionOptions(self.stride, 0, self.dilation, self.groups, edges=self.edges)
        return ConvolutionOptions(self.stride, self.edges[0], self.dilation, self.groups, self.output_padding)

    def ours(self, precision, x, weight, bias, *activations):
        if precision != "live":
            weight = PackedConvolution(weight, self.options(), precision, self.room)
        return convolve(x, weight, None, bias, self.options(), *activations, saves_more=True)

    def right(self, x, weight, bias):
        x, weight, bias = x.double(), weight.double(), None if bias is None else bias.double()
        left, right, mode = self.edges
        if self.output_padding is not None:
            sizes = self.stride, left, self.output_padding, self.groups, self.dilation
            return functional.conv_transpose1d(x, weight, bias, *sizes)
        x = functional.pad(x, (left, right), "constant" if mode == "zeros" else mode)
        return functional.conv1d(x, weight, bias, self.stride, 0, self.dilation, self.groups)


# Long sequences on layers that are wide enough for Toom-Cook, with each way to cut the taps into segments.
LONG = {
    **{f"{taps} taps": Layer(97, 17, taps, 131, edges=(2, 1, "zeros")) for taps in (2, 3, 4, 5, 6, 7, 9, 11)},
    "dilated": Layer(97, 70, 7, 211, dilation=3, edges=(9, 9, "reflect")),
    "strided": Layer(25, 33, 8, 403, stride=4, edges=(4, 0, "replicate")),
    "a bank of filters": Layer(1, 33, 251, 900, stride=10),
    "a spectrum": Layer(1, 34, 140, 4200, stride=70),
    "few channels, many taps": Layer(9, 32, 11, 170, dilation=2),
    "taps that the stride does not divide": Layer(33, 16, 7, 300, stride=3),
    "in parts": Layer(197, 16, 5, 80),
    "grouped": Layer(25, 13, 3, 550, groups=2, edges=(1, 1, "circular")),
    "transposed": Layer(97, 19, 10, 77, stride=5, output_padding=3, edges=(7, 7, "zeros")),
    "some kept transformed": Layer(41, 133, 7, 130, stride=2, groups=2, room=400_000),
    "none kept, and transposed": Layer(131, 91, 6, 60, stride=3, output_padding=1, room=1),
    "transposed and dilated": Layer(33, 17, 3, 90, dilation=2, output_padding=1),
}
OTHERS = {
    "one frame": Layer(65, 67, 3, 3),
    "a few frames": Layer(65, 67, 3, 21, dilation=2, edges=(3, 0, "replicate")),
    "one tap": Layer(70, 129, 1, 130),
    "a stride of most of the taps": Layer(40, 33, 3, 150, stride=2),
    "a stride that skips": Layer(33, 33, 2, 200, stride=3),
    "a long window": Layer(1, 17, 251, 900, stride=10),
    "a sum of several spans": Layer(130, 16, 9, 20),
    "a filter": Layer(1, 1, 112, 2000, edges=(56, 56, "zeros")),
    "depthwise": Layer(1, 1, 5, 37, dilation=2, groups=35, edges=(8, 0, "zeros")),
    "depthwise and strided": Layer(1, 2, 4, 99, stride=6, dilation=4, groups=5),
    "depthwise by twos": Layer(1, 1, 3, 66, stride=2, groups=6),
    "depthwise, one frame": Layer(1, 1, 4, 4, groups=21),
    "few channels": Layer(16, 33, 1, 700),
    "one unit": Layer(90, 1, 7, 300, edges=(3, 3, "reflect")),
    "transposed, one frame": Layer(65, 33, 4, 1, stride=2, output_padding=0),
    "transposed, uneven taps": Layer(33, 17, 21, 120, stride=19, output_padding=18, edges=(1, 1, "zeros")),
    "transposed, with gaps": Layer(33, 17, 3, 40, stride=4, dilation=2, output_padding=1),
    "transposed to one unit": Layer(48, 1, 8, 250, stride=4, output_padding=0),
    "transposed and depthwise": Layer(1, 1, 3, 41, 2, 2, 19, output_padding=1, edges=(1, 1, "zeros")),
}
LAYERS = LONG | OTHERS


@pytest.fixture(autouse=True)
def one_thread_for_pytorch():
    """In float64 it has a parallel region for each group, which is slow on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def error(ours, right):
    assert ours.shape == right.shape
    return ((ours - right).norm() / right.norm()).item()


@EVERY_PRECISION
def test_each_form(every_build, precision):
    for name, layer in LAYERS.items():
        arrays = layer.make(2)
        assert error(layer.ours(precision, *arrays), layer.right(*arrays)) < TOLERANCES[precision], name


@pytest.mark.parametrize("precision", ["float32", "int16", "bfloat16", "int8"])
def test_products_where_mkl_is_tuned(best_engine, precision):
    before = core.host_products_are_tuned()
    core.set_host_products_are_tuned(True)
    try:
        for name, layer in OTHERS.items():
            arrays = layer.make()
            assert error(layer.ours(precision, *arrays), layer.right(*arrays)) < TOLERANCES[precision], name
    finally:
        core.set_host_products_are_tuned(before)


@pytest.mark.parametrize("precision", ["live", "float32"])
def test_float64(engine, precision):
    for name, layer in LAYERS.items():
        arrays = layer.make(dtype=torch.float64)
        assert error(layer.ours(precision, *arrays), layer.right(*arrays)) < 1e-14, name


def test_short_transposed_sums_do_not_overlap_in_their_scratch(native):
    """Each unit has a row there, and the shortest rows have no gap between them."""
    for stride, length, dtype in itertools.product([1, 2, 5], range(1, 20), [torch.float32, torch.float64]):
        for units, groups in (9, 1), (1, 9):
            layer = Layer(2, units, 3, length, stride, groups=groups, output_padding=0)
            arrays = layer.make(2, dtype)
            assert error(layer.ours("live", *arrays), layer.right(*arrays)) < TOLERANCES["live"], layer


def test_more_tasks_than_a_team_can_count(on_threads):
    """Each sequence is a task here, and the pool numbers them in 24 bits."""
    x = torch.arange(2**24 + 5, dtype=torch.float32).view(-1, 1, 1)
    y = on_threads(2, Layer(1, 1, 1, 1).ours, "live", x, torch.full((1, 1, 1), 2.0), None)
    assert torch.equal(y, x.mul_(2))


def random_layer(choose):
    stride, dilation, groups = choose([1, 1, 1, 2, 3, 8]), choose([1, 1, 1, 2, 5]), choose([1, 1, 1, 2, 9])
    taps = choose([stride, 2 * stride, 3 * stride, 1, 3, 5, 7])
    channels, units = (choose([1, 2, 7, 16, 25, 50][: 3 if groups == 9 else 6]) for _ in range(2))
    length, sizes = choose([1, 2, 7, 16, 33, 95, 260]), (stride, dilation, groups)
    if choose([False, False, True]):
        cut = choose(range(min(5, ((length - 1) * stride + (taps - 1) * dilation) // 2 + 1)))
        return Layer(channels, units, taps, length, *sizes, choose(range(stride)), (cut, cut, "zeros"))
    length += (taps - 1) * dilation
    left, right = (choose(range(min(length, 9))) for _ in range(2))
    mode = choose(["zeros", "reflect", "replicate", "circular"])
    return Layer(channels, units, taps, length, *sizes, edges=(left, right, mode))


def test_random_layers_with_activations_and_any_strides(engine, on_threads):
    choose = random.Random(0).choice
    sigmoid, leaky = (core.ACTIVATIONS["sigmoid"], 0, 0), (core.ACTIVATIONS["leaky_relu"], 0.25, 0)
    for _ in range(200):
        layer, precision = random_layer(choose), choose(["live", "float32"])
        x, weight, bias = layer.make(choose([1, 2, 7]))
        x = choose([x, x.mT.contiguous().mT, x.repeat_interleave(2, -1)[..., ::2], x[:1].expand_as(x)])
        before, after, bias = choose([None, sigmoid]), choose([None, leaky]), choose([None, bias])
        right = layer.right(x.double().sigmoid() if before else x, weight, bias)
        right = functional.leaky_relu(right, 0.25) if after else right
        ours = on_threads(choose([1, 1, 3]), layer.ours, precision, x, weight, bias, before, after)
        torch.testing.assert_close(ours.double(), right, rtol=0, atol=1e-5, msg=str(layer))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("precision", ["live", "int16"])
def test_arrays_that_touch_an_unreadable_page(engine, side, precision, monkeypatch):
    def new_empty(_, *shape):
        return torch.from_numpy(Guarded(side).empty(shape, "float32"))

    for name, layer in LAYERS.items():
        x, *weights = (torch.from_numpy(Guarded(side)(each.numpy())) for each in layer.make())
        right = layer.right(x, *weights)
        for signal in x, torch.from_numpy(Guarded(side)(x.mT.numpy())).mT:
            with monkeypatch.context() as patch:
                patch.setattr(torch.Tensor, "new_empty", new_empty)
                ours = layer.ours(precision, signal, *weights)
            assert not ours.untyped_storage().resizable(), "the result was not guarded"
            assert error(ours, right) < TOLERANCES[precision], name


def test_weight_norm(engine):
    for name, layer in LAYERS.items():
        x, weight, bias = layer.make()
        gains = torch.linspace(-1, 2, len(weight)).view(-1, 1, 1)
        right = layer.right(x, gains * weight.double() / weight.double().norm(dim=(1, 2), keepdim=True), bias)
        assert error(convolve(x, weight, gains, bias, layer.options()), right) < TOLERANCES["live"], name


@pytest.mark.parametrize("precision", ["live", "float32", "int16"])
def test_the_same_bits_in_any_batch_and_on_any_threads(native, precision, on_threads):
    for name, layer in LAYERS.items():
        x, *weights = layer.make(7)
        x[3, :, layer.length // 2 :] *= 1e4
        together = on_threads(3, layer.ours, precision, x, *weights)
        for n in 0, 3:
            assert torch.equal(on_threads(1, layer.ours, precision, x[n], *weights), together[n]), name


@EVERY_PRECISION
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_what_is_not_finite_spoils_only_the_outputs_that_read_it(best_engine, precision, value):
    for name, layer in LAYERS.items():
        x, *weights = layer.make(2)
        x[0, 0, [0, layer.length // 2, -1]] = value
        ours, right = layer.ours(precision, x, *weights), layer.right(x, *weights)
        finite = right.isfinite()
        assert torch.equal(ours.isfinite(), finite), name
        assert error(ours[finite], right[finite]) < TOLERANCES[precision], name
        if precision in ("live", "float32"):
            assert torch.equal(ours.isposinf(), right.isposinf()), name


@pytest.mark.parametrize("precision", ["live", "float32", "int16"])
@pytest.mark.parametrize("louder", [1e3, 1e8, 1e36])
def test_quiet_frames_stay_accurate_right_next_to_loud_ones(best_engine, precision, louder):
    for name, layer in LONG.items():
        x, weight, _ = layer.make()
        x[..., layer.length // 2 :][..., :14] *= louder
        ours, right = layer.ours(precision, x, weight, None), layer.right(x, weight, None)
        assert ((ours - right).norm(dim=1) <= 3 * TOLERANCES[precision] * right.norm(dim=1)).all(), name


@EVERY_PRECISION
def test_silence_gives_the_bias_exactly(best_engine, precision):
    for name, layer in LONG.items():
        x, weight, bias = layer.make()
        x[..., 13 : layer.length * 2 // 3] = 0
        silent = layer.right(x, weight, None) == 0
        ours = layer.ours(precision, x, weight, bias)
        assert silent.any() and torch.equal(ours[silent], bias.view(-1, 1).expand_as(ours)[silent]), name


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("length", [8, 100])
def test_sums_of_the_largest_whole_numbers_do_not_overflow(every_build, precision, length):
    layer = Layer(1030, 16, 4 if precision == "int16" else 1, length)
    x, weight, _ = (torch.ones_like(each) for each in layer.make())
    assert error(layer.ours(precision, x, weight, None), layer.right(x, weight, None)) < 1e-4
