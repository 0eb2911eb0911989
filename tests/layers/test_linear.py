"""Linear against exact sums and PyTorch in float64. test_layer_contract.py has what all layers share."""

import functools

import numpy as np
import pytest
import torch.nn.functional as F
from activation_reference import LAYOUTS, SPECS, differentiate, in_torch, noise, train
from numpy.testing import assert_array_equal
from reference import assert_all_close, assert_all_equal
from support import assert_close

import mklpack as mp

TOLERANCE = {"float32": 1e-5, "float64": 1e-13}

each_dtype = pytest.mark.parametrize("dtype", TOLERANCE)


def linear(weight, bias=None, **options):
    layer = mp.Linear(weight.shape[1], len(weight), bias is not None, **options)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def by_numpy(x, weight, bias, dy):
    x, weight, bias, dy = (a.astype(np.float64) for a in (x, weight, bias, dy))
    return {"y": x @ weight.T + bias, "x": dy @ weight, "weight": dy.T @ x, "bias": dy.sum(0)}


def arrays(rows, inputs, outputs):
    """x, weight, bias and dy."""
    return noise(1, rows, inputs), noise(2, outputs, inputs), noise(3, outputs), noise(4, rows, outputs)


@functools.cache
def whole_numbers(*sizes):
    given = [np.round(3 * a) for a in arrays(*sizes)]
    return given, by_numpy(*given)


@each_dtype
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (1, 255, 300), (5, 7, 1), (7, 1, 9), (13, 63, 65), (3, 1100, 17), (530, 19, 33)],
    ids=str,
)
def test_small_whole_numbers_are_exact(engine, dtype, sizes):
    (x, weight, bias, dy), want = whole_numbers(*sizes)
    layer = linear(weight, bias, dtype=dtype)
    assert_array_equal(layer(x), want["y"])
    assert_all_close(train(layer, x, dy), want, 0)


@pytest.mark.parametrize("sizes", [(1, 600, 1100), (7, 600, 700), (300, 130, 140), (3000, 70, 20)], ids=str)
def test_work_shared_between_threads_is_exact(engine, threads, sizes):
    (x, weight, bias, dy), want = whole_numbers(*sizes)
    layer = linear(weight, bias, activation="relu")
    want = by_numpy(x, weight, bias, dy * (want["y"] > 0)) | {"y": np.maximum(want["y"], 0)}
    assert_array_equal(layer(x), want["y"])
    assert_all_close(train(layer, x, dy), want, 0)


@pytest.mark.parametrize("sizes", [(3, 10_000, 5), (10_000, 3, 5), (3, 5, 10_000)], ids=str)
@pytest.mark.parametrize("offset", [0, 3])
def test_long_sums_keep_their_accuracy(engine, sizes, offset):
    """n roundings, each within 2**-24 of the sum of the terms' sizes, add up like a random walk."""
    x, weight, bias, dy = given = [a + np.float32(offset) for a in arrays(*sizes)]
    got, want, size = train(linear(weight, bias), x, dy), by_numpy(*given), by_numpy(*map(np.abs, given))
    rows, inputs, outputs = sizes
    for name, terms in {"y": inputs + 1, "x": outputs, "weight": rows, "bias": rows}.items():
        assert (np.abs(got[name] - want[name]) <= (2 + terms**0.5) * 2**-24 * size[name]).all(), name


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_each_activation(engine, spec):
    x, weight, bias, dy = (np.abs(a) if spec[0] == "sqrt" else a for a in arrays(14, 5, 83))
    want = differentiate(
        lambda x, weight, bias: in_torch(spec)(F.linear(x, weight, bias)), dy, x=x, weight=weight, bias=bias
    )
    for dtype, tolerance in TOLERANCE.items():
        layer = linear(weight, bias, activation=spec, dtype=dtype)
        assert_close(layer(x), want["y"], tolerance)
        assert_all_close(train(layer, x, dy), want, tolerance)


def test_without_bias(engine):
    (x, weight, bias, dy), _ = whole_numbers(13, 63, 65)
    want = by_numpy(x, weight, 0 * bias, dy)
    del want["bias"]
    assert_all_close(train(linear(weight), x, dy), want, 0)


@pytest.mark.parametrize(
    ("shape", "flatten", "leading"),
    [
        ((2, 3, 4, 6), False, (2, 3, 4)),
        ((5, 2, 1, 3), True, (5,)),
        ((5, 6), True, (5,)),
        ((6,), False, ()),
        ((0, 6), False, (0,)),
        ((2, 0, 6), False, (2, 0)),
        ((0, 2, 3), True, (0,)),
    ],
)
@pytest.mark.parametrize("outputs", [1, 7])
def test_other_shapes_equal_the_reshaped_call(engine, shape, flatten, leading, outputs):
    (x, weight, bias, dy), want = whole_numbers(int(np.prod(leading)), 6, outputs)
    want = want | {"y": want["y"].reshape(*leading, outputs), "x": want["x"].reshape(shape)}
    layer = linear(weight, bias, flatten=flatten)
    assert_array_equal(layer(x.reshape(shape)), want["y"].astype(np.float32), strict=True)
    assert_all_close(train(layer, x.reshape(shape), dy.reshape(*leading, outputs)), want, 0)


def test_two_backward_calls_accumulate_to_the_whole_batch(engine):
    (x, weight, bias, dy), want = whole_numbers(13, 63, 65)
    layer, total = linear(weight, bias), None
    for part in slice(4), slice(4, None):
        total = layer.backward(layer.forward(x[part])[1], dy[part], accumulate_into=total).params
    assert_all_close(total, {name: want[name] for name in ("weight", "bias")}, 0)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_equals_a_contiguous_copy(layout):
    x, weight, bias, dy = arrays(9, 12, 5)
    x = x.reshape(9, 3, 4)
    layer = linear(weight, bias, activation="tanh", flatten=True)
    assert_array_equal(layer(layout(x)), layer(x))
    assert_all_equal(train(layer, layout(x), layout(dy)), train(layer, x, dy))


def test_out_may_be_strided_or_the_input(engine):
    (x, weight, bias, _), want = whole_numbers(20, 70, 70)
    layer, x = linear(weight, bias), x.copy()
    for out in np.full_like(x, np.nan), np.full_like(x, np.nan, order="F"), x:
        assert layer(x, out=out) is out
        assert_array_equal(out, want["y"])


def test_a_bad_row_does_not_reach_the_others(engine):
    x, weight, bias, _ = arrays(9, 20, 19)
    layer = linear(weight, bias, activation="gelu")
    want = layer(x)
    x[2, -1], x[3, 0], x[4] = np.nan, np.inf, 3e38
    y = layer(x)
    assert np.isnan(y[2]).all()
    assert_array_equal(np.delete(y, [2, 3, 4], 0), np.delete(want, [2, 3, 4], 0))


def test_a_row_has_the_same_bits_in_any_batch(native, threads):
    x, weight, bias, _ = arrays(50, 700, 203)
    layer = linear(weight / 20, bias, activation="silu")
    for cuts in 2, 7, 50:
        assert_array_equal(np.concatenate([layer(part) for part in np.array_split(x, cuts)]), layer(x))


@pytest.mark.parametrize(
    ("flatten", "shape"), [(False, ()), (False, (6, 5)), (False, (4, 2, 3)), (True, (6,)), (True, (4, 2, 6))]
)
def test_a_wrong_shape_is_named(flatten, shape):
    layer = mp.Linear(6, 3, flatten=flatten)
    for call in layer, layer.forward:
        with pytest.raises(ValueError, match=r"x must have shape .*6.*, got \("):
            call(np.zeros(shape))


@pytest.mark.parametrize(
    "out", [np.ones((3, 4), "f4"), np.ones((4, 3)), np.broadcast_to(np.float32(1), (4, 3))]
)
def test_a_wrong_out_is_named_and_left_alone(out):
    with pytest.raises(ValueError, match="out must"):
        mp.Linear(6, 3)(np.zeros((4, 6)), out=out)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("in_features", 0, ValueError),
        ("out_features", -1, ValueError),
        ("out_features", 2.0, TypeError),
        ("in_features", 2**50, MemoryError),
        ("flatten", "yes", TypeError),
    ],
)
def test_a_bad_option_is_named(name, value, error):
    with pytest.raises(error, match=name):
        mp.Linear(**{"in_features": 2, "out_features": 2, name: value})
