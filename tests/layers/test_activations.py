"""The activation functions: accuracy, special values, layouts, `out=` and threads.

recurrent/test_options.py, test_linear.py and test_batchnorm.py run them inside the layers.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sweep_activations as sweep
import torch
from activation_reference import LAYOUTS, SPECS, differentiate, in_torch, noise
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_close

import mklpack as mp

INF, NAN, LARGEST = math.inf, math.nan, float(np.finfo(np.float32).max)
ELEMENTWISE = {label: spec for label, spec in SPECS.items() if label != "identity"}
SOFTMAXES = "softmax", "log_softmax"
NAMES = [*dict.fromkeys(name for name, _ in ELEMENTWISE.values()), *SOFTMAXES]

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


def pair(name, **parameters):
    return (functools.partial(getattr(mp, name + end), **parameters) for end in ("", "_backward"))


def sample(name, *shape):
    """x and dy, with x in the function's domain."""
    x, dy = 3 * noise(1, *shape), noise(2, *shape)
    return np.abs(x) if name == "sqrt" else x, dy


# ---- Accuracy ----

# Floats from every binade, then many where the functions bend, and where their exponentials leave the range.
PROBES = np.concatenate(
    [
        np.arange(0, 2**32, 400_009).astype(np.uint32).view(np.float32),
        np.linspace(-110, 110, 8001, dtype=np.float32),
        3 * noise(0, 8000),
        np.float32([0, -0.0, INF, -INF, NAN, LARGEST, -LARGEST, 3, -3, 2**-126, 2**-149]),
    ]
)


@pytest.mark.parametrize("case", sweep.CASES.values(), ids=sweep.CASES)
def test_float32_is_within_the_documented_bounds(engine, case):
    forward, backward = pair(case.name, **case.parameters)
    with np.errstate(all="ignore"):
        values = sweep.errors(forward(PROBES), sweep.exact(case.value, PROBES), case.floor, True)
        slopes = sweep.errors(
            backward(PROBES, np.ones_like(PROBES)), sweep.exact(case.slope, PROBES), 1, False
        )
    assert values.max() <= 4, PROBES[values.argmax()]
    assert slopes.max() <= 2e-6, PROBES[slopes.argmax()]


@pytest.mark.parametrize(
    ("got", "want", "ulp"),
    [
        (1 + 2**-21, 1, 4),
        (NAN, 1, INF),
        (1, NAN, INF),
        (LARGEST, INF, INF),
        (0, 1e-39, 0),
        (0, 2**-126, 2**23),
    ],
)
def test_the_sweep_measures_errors(got, want, ulp):
    got, want = np.float32([got]), np.float64([want])
    with np.errstate(all="ignore"):
        assert sweep.errors(got, want, sweep.SMALLEST_NORMAL, True) == ulp
        assert not ulp or sweep.may_exceed(3.9, got, want, sweep.SMALLEST_NORMAL, True)


@pytest.mark.parametrize("case", sweep.CASES.values(), ids=sweep.CASES)
def test_float64_values_keep_their_digits(engine, case):
    tiny = np.geomspace(1e-300, 1, 500)
    x = np.concatenate(
        [np.linspace(-700, 700, 3001), np.linspace(-9, 9, 3001), tiny, -tiny, [INF, -INF, NAN]]
    )
    with np.errstate(all="ignore"):
        want = sweep.exact(case.value, x)
    forward, _ = pair(case.name, **case.parameters)
    assert_allclose(forward(x), want, rtol=2e-15, atol=2e-15 * (case.floor == 1))


@pytest.mark.parametrize("spec", ELEMENTWISE.values(), ids=ELEMENTWISE)
def test_elementwise_against_pytorch(engine, spec):
    forward, backward = pair(spec[0], **spec[1])
    x, dy = sample(spec[0], 3, 1501)  # more than one of the pieces that go to VML
    want = differentiate(lambda x: in_torch(spec)(x), dy, x=x)
    for dtype, tolerance in ("float32", 2e-6), ("float64", 1e-14):
        y, dx = forward(x.astype(dtype)), backward(x.astype(dtype), dy)
        assert y.dtype == dx.dtype == dtype
        assert_close(y, want["y"], tolerance)
        assert_close(dx, want["x"], tolerance)


# ---- Special values ----

EVERYWHERE = 83  # several vectors of any width, and a tail

VALUES = [
    ("relu", {}, {NAN: NAN, -1: 0, INF: INF}),
    ("sigmoid", {}, {-18: 1.523e-8, 89: 1}),
    ("tanh", {}, {100: 1, 1e-6: 1e-6}),
    ("gelu", {}, {INF: INF, -INF: 0, LARGEST: LARGEST}),
    ("gelu", {"approximate": "tanh"}, {INF: INF, -INF: 0, LARGEST: LARGEST, 10.6: 10.6}),
    ("softplus", {}, {100: 100}),
    ("elu", {}, {-1e-8: -1e-8}),
    ("sqrt", {}, {-1: NAN, 0: 0}),
]
SLOPES = [
    ("softplus", {100: 1}),
    ("elu", {-20: 2.06115e-9, 1e30: 1}),
    ("abs", {0: 0}),
    ("relu", {0: 0}),
    ("sqrt", {0: INF, -1: NAN}),
    ("hard_sigmoid", {-3: 0, 3: 0}),
]


def tolerance_of(want):
    """Whole numbers are exact. The others are written with five or six digits."""
    return 0 if want % 1 == 0 else 2e-6


@each_dtype
def test_special_values(engine, dtype):
    for name, parameters, table in VALUES:
        for x, want in table.items():
            y = getattr(mp, name)(np.full(EVERYWHERE, x, dtype), **parameters)
            assert_allclose(y, want, rtol=tolerance_of(want), err_msg=f"{name}({x})")


@each_dtype
def test_special_slopes(engine, dtype):
    for name, table in SLOPES:
        for x, want in table.items():
            dx = getattr(mp, f"{name}_backward")(np.full(EVERYWHERE, x, dtype), np.ones(EVERYWHERE, dtype))
            assert_allclose(dx, want, rtol=tolerance_of(want), err_msg=f"{name}'({x})")


def test_a_closed_relu_stops_an_infinite_gradient(engine):
    assert mp.relu_backward([-1, 0, 1], [INF, NAN, INF]).tolist() == [0, 0, INF]


@each_dtype
def test_nan_stays_nan_and_stays_in_its_place(engine, dtype):
    for name, parameters in ELEMENTWISE.values():
        forward, backward = pair(name, **parameters)
        x = np.where(np.arange(EVERYWHERE) % 3 == 1, NAN, 0.5).astype(dtype)
        assert_array_equal(np.isnan(forward(x)), np.isnan(x), name)
        assert_array_equal(np.isnan(backward(x, np.ones_like(x))), np.isnan(x), name)


@each_dtype
def test_the_tail_has_the_bits_of_the_body(native, dtype):
    for name, parameters in ELEMENTWISE.values():
        forward, backward = pair(name, **parameters)
        x, dy = (a.astype(dtype) for a in sample(name, 128))
        y, dx = forward(x), backward(x, dy)
        for size in range(70):
            assert forward(x[:size]).tobytes() == y[:size].tobytes(), (name, size)
            assert backward(x[:size], dy[:size]).tobytes() == dx[:size].tobytes(), (name, size)


# ---- Softmax ----

# Short, long and strided lines take different paths.
LINES = [
    *(((19, length), -1) for length in (1, 2, 7, 8, 10, 16, 17, 47, 48, 49, 63, 255, 1031)),
    *(((2, length, inner), 1) for length, inner in ((1, 5), (3, 2), (9, 17), (50, 300), (1100, 19))),
    *(((3, 4, 5, 6), axis) for axis in (0, 1, -2, 3, -4)),
    ((5,), 0),
    ((70_001,), 0),
]


@pytest.mark.parametrize("name", SOFTMAXES)
def test_softmax_against_pytorch(engine, name):
    for shape, axis in LINES:
        forward, backward = pair(name, axis=axis)
        x, dy = sample(name, *shape)
        x += 200
        want = differentiate(lambda x, axis=axis: getattr(torch, name)(x, axis), dy, x=x)
        for dtype, tolerance in ("float32", 2e-5), ("float64", 1e-13):
            y, dx = forward(x.astype(dtype)), backward(x.astype(dtype), dy)
            assert y.dtype == dx.dtype == dtype
            assert_allclose(y, want["y"], rtol=tolerance, atol=tolerance * (name == "log_softmax"))
            assert_close(dx, want["x"], tolerance)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softmax"])
def test_gradients_from_the_output(engine, name):
    for shape, axis in LINES if name == "softmax" else [((7,), None), ((70_001,), None)]:
        forward, backward = pair(name, **({} if axis is None else {"axis": axis}))
        x, dy = sample(name, *shape)
        want = backward(x.astype(np.float64), dy)
        for dtype, tolerance in ("float32", 2e-6), ("float64", 1e-14):
            y = forward(x.astype(dtype))
            assert_close(backward(np.asfortranarray(y), dy, from_output=True), want, tolerance)
            assert_close(backward(y, dy.astype(dtype), out=y, from_output=True), want, tolerance)


@pytest.mark.parametrize("name", ["relu", "log_softmax"])
def test_gradients_that_take_the_output_without_a_flag(name):
    (forward, backward), (x, dy) = pair(name), sample(name, 5, 9)
    assert_close(backward(forward(x), dy), backward(x, dy), 2e-6)


def test_a_line_of_millions_sums_to_one(engine):
    x = noise(0, 2**21) / 10
    assert mp.softmax(x).sum(dtype=np.float64) == pytest.approx(1, abs=1e-6)


@each_dtype
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_huge_and_masked_values(engine, dtype, axis):
    def lines(line):
        return np.moveaxis(np.tile(np.array(line, dtype), (19, 1)), 1, axis)

    for length in 2, 48, EVERYWHERE:
        assert_allclose(mp.log_softmax(lines([1e8] * length), axis=axis), -math.log(length), rtol=3e-7)
        for place in 0, length - 1:
            one_hot = np.arange(length) == place
            x, dy = lines(np.where(one_hot, 0, -INF)), lines(np.where(one_hot, 2, 0))
            assert_array_equal(mp.softmax(x, axis=axis), lines(one_hot))
            assert_array_equal(mp.log_softmax(x, axis=axis), x)
            assert not mp.softmax_backward(x, dy, axis=axis).any()
            assert not mp.log_softmax_backward(x, dy, axis=axis).any()


@pytest.mark.parametrize("name", SOFTMAXES)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_bad_value_spoils_its_own_line_only(engine, name, axis):
    forward, backward = pair(name, axis=axis)
    for shape in (9, 5), (51, EVERYWHERE):
        x, dy = sample(name, *shape)
        for bad, where in (NAN, 1), (NAN, -1), (INF, 1), (-INF, slice(None)):
            spoilt, clean = x.copy(), [forward(x), backward(x, dy)]
            np.moveaxis(spoilt, axis, 0)[where, 2] = bad
            for got, want in zip([forward(spoilt), backward(spoilt, dy)], clean, strict=True):
                np.moveaxis(want, axis, 0)[:, 2] = NAN
                assert_array_equal(got, want)


# ---- Arguments ----


@pytest.mark.parametrize("name", NAMES)
def test_out_may_be_or_overlap_an_input(engine, name):
    forward, backward = pair(name)
    for shape in (7, 5), (50, 90):
        x, dy = sample(name, *shape)
        y, dx = forward(x), backward(x, dy)
        for shift in 0, 1, -1:
            for call, moved, want in (
                (forward, x, y),
                (lambda a, out, dy=dy: backward(a, dy, out), x, dx),
                (lambda a, out, x=x: backward(x, a, out), dy, dx),
            ):
                memory = np.pad(moved.ravel(), 1, constant_values=7)
                given, out = (memory[1 + at :][: x.size].reshape(shape) for at in (0, shift))
                assert call(given, out) is out
                assert_array_equal(out, want)
                assert memory[-1 if shift < 1 else 0] == 7


@pytest.mark.parametrize("name", ["tanh", "softmax"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_written(name, layout):
    forward, backward = pair(name)
    x, dy = sample(name, 5, 3, 9)
    moved = LAYOUTS[layout]
    assert_array_equal(forward(moved(x)), forward(x), strict=True)
    assert_array_equal(backward(moved(x), dy), backward(x, dy), strict=True)
    assert_array_equal(backward(x, moved(dy)), backward(x, dy), strict=True)
    if layout not in ("swapped", "read-only"):
        out = moved(np.full_like(x, NAN))
        assert forward(x, out=out) is out
        assert_array_equal(out, forward(x))


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        ([0.0, 1.0], "float64"),
        ([0, 1], "float32"),
        ([False, True], "float32"),
        (np.float16([0, 1]), "float32"),
    ],
)
def test_float64_is_kept_and_the_rest_is_float32(x, dtype):
    assert_array_equal(mp.relu(x), np.array([0, 1], dtype), strict=True)
    assert_array_equal(mp.relu_backward(x, [2.0, 3.0]), np.array([0, 3], dtype), strict=True)


def test_scalars_and_empty_arrays(engine):
    assert_array_equal(mp.abs(-2.0), np.array(2.0), strict=True)
    for name in NAMES:
        forward, backward = pair(name)
        for x in np.zeros((0, 3)), np.zeros((3, 0)):
            assert forward(x).shape == backward(x, x).shape == x.shape


@pytest.mark.parametrize("name", ["tanh", "softmax"])
def test_bad_arrays_are_named_and_out_is_left_alone(name):
    forward, backward = pair(name)
    x, out = np.ones((2, 3), np.float32), np.full((2, 3), 7, np.float32)
    for call, error, message in (
        (lambda: forward(x + 0j, out), TypeError, "x must hold real"),
        (lambda: forward(x[:1], out), ValueError, r"out must have shape \(1, 3\), got \(2, 3\)"),
        (lambda: forward(x.astype(float), out), ValueError, "out must have dtype float64, got float32"),
        (lambda: forward(x, np.broadcast_to(out, out.shape)), ValueError, "out must be writable"),
        (lambda: forward(x, out.tolist()), TypeError, "out must be a NumPy array"),
        (lambda: backward(x, x[0], out), ValueError, r"dy must have shape \(2, 3\), got \(3,\)"),
        (lambda: backward(x, None, out), TypeError, "dy must hold real"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("name", "parameter", "value", "error"),
    [
        *(("softmax", "axis", axis, ValueError) for axis in (2, -3, 2**70)),
        ("log_softmax", "axis", 1.0, TypeError),
        ("gelu", "approximate", "fast", ValueError),
        ("elu", "alpha", NAN, ValueError),
        ("leaky_relu", "alpha", "0.1", TypeError),
        ("hard_sigmoid", "beta", INF, ValueError),
    ],
)
def test_bad_parameters_are_named(name, parameter, value, error):
    forward, backward = pair(name, **{parameter: value})
    x = np.ones((2, 3), np.float32)
    with pytest.raises(error, match=parameter):
        forward(x)
    with pytest.raises(error, match=parameter):
        backward(x, x)


@pytest.mark.parametrize(
    "spec", ["softmax", "tan", ("relu", {"alpha": 1}), ("elu", {"alpha": NAN}), ("elu", 1), 3]
)
def test_a_layer_refuses_a_bad_activation(spec):
    for make in functools.partial(mp.Linear, 2, 2), functools.partial(mp.BatchNorm, 2):
        with pytest.raises(ValueError, match="activation"):
            make(activation=spec)


# ---- Threads ----


@pytest.mark.parametrize(
    ("name", "parameters", "shape"),
    [
        ("relu", {}, (701, 1001)),
        ("tanh", {}, (201, 1001)),
        ("softmax", {}, (151, 1001)),
        ("softmax", {}, (15_001, 10)),
        ("log_softmax", {"axis": 1}, (3, 50, 1001)),
    ],
)
def test_threads_change_no_bit(engine, threads, name, parameters, shape):
    """A slice of the first axis is too small to be shared out."""
    forward, backward = pair(name, **parameters)
    x, dy = sample(name, *shape)
    parts = [np.array_split(a, min(len(x), 25)) for a in (x, dy)]
    assert_array_equal(forward(x), np.concatenate(list(map(forward, parts[0]))))
    assert_array_equal(backward(x, dy), np.concatenate(list(map(backward, *parts))))


def test_many_callers_at_once(engine):
    x = noise(0, 100, 1500)
    functions = [mp.gelu, mp.softmax, mp.softplus, mp.log_softmax]
    with ThreadPoolExecutor(4) as pool:
        for function, y in zip(functions * 2, pool.map(lambda f: f(x), functions * 2), strict=True):
            assert_array_equal(y, function(x))
