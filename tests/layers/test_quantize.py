"""int16, bfloat16 and int8 inference for recurrent layers and Linear."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from reference import CELLS, Problem, assert_all_close, assert_all_equal, outputs_of
from support import assert_close

import mklpack as mp
from mklpack._bindings.numpy import engine as core

# Largest absolute difference from float32, on a fresh layer with I = H and unit-normal input.
GATED_BOUND = {"int16": 3e-4, "bfloat16": 1e-2, "int8": 3e-2}
PLAIN_BOUND = {"int16": 7e-4, "bfloat16": 1.5e-2, "int8": 5e-2}
KINDS = [mp.RNN, mp.LSTM, mp.GRU, mp.Linear]
each_kind = pytest.mark.parametrize("kind", KINDS)
each_cell = pytest.mark.parametrize("cell", CELLS)


@pytest.fixture(params=["int16", "bfloat16", "int8"])
def precision(request):
    return request.param


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def output(layer, x):
    result = layer(x)
    return result[0] if isinstance(result, tuple) else result


def multiplier(kind, weight, precision):
    """A function a -> a @ weight.T, through one of the quantised products."""
    m, k = weight.shape
    if kind == "linear":
        layer = mp.Linear(k, m, bias=False)
        layer.load_state_dict({"weight": weight})
        return layer.quantize(precision)
    if kind == "input":
        layer = mp.RNN(k, m, nonlinearity="identity", bias=False)
        layer.load_state_dict({"weight_ih_l0": weight, "weight_hh_l0": np.zeros((m, m))})
        layer = layer.quantize(precision, input_precision=precision)
        return lambda a: layer(a[None])[0][0]
    n = max(m, k)  # a recurrent weight is square
    layer = mp.RNN(None, n, nonlinearity="identity", bias=False)
    layer.load_state_dict({"weight_hh_l0": np.pad(weight, [(0, n - m), (0, n - k)])})
    layer = layer.quantize(precision)
    return lambda a: layer(np.zeros((1, len(a), n)), np.pad(a, [(0, 0), (0, n - k)])[None])[0][0, :, :m]


each_product = pytest.mark.parametrize("product", ["linear", "input", "recurrent"])


@each_kind
@pytest.mark.parametrize(("steps", "batch", "size"), [(25, 4, 17), (25, 7, 64), (10, 1, 65), (4, 2, 333)])
def test_accuracy_of_a_fresh_layer(every_build, precision, kind, steps, batch, size):
    layer, x = kind(size, size, rng=0), normal(steps, batch, size)
    got = output(layer.quantize(precision), x)
    assert got.dtype == np.float32
    bound = (GATED_BOUND if kind in (mp.LSTM, mp.GRU) else PLAIN_BOUND)[precision]
    # The lower limit shows that the arithmetic really is narrow.
    assert bound / 1000 < np.abs(got - output(layer, x)).max() <= bound


@each_cell
@pytest.mark.parametrize(
    "options",
    [
        {"num_layers": 2, "bidirectional": True},
        {"inputs": None, "reverse": True, "clip": 0.5},
        {"bias": False},
    ],
    ids=["deep", "projected-input", "no-bias"],
)
def test_ragged_batches_with_every_option(every_build, precision, cell, options):
    problem = Problem.of(cell, hidden=19, **options)
    layer = problem.layer().quantize(precision)
    x = np.where(problem.live[..., None], problem.x, np.nan)
    got = outputs_of(layer(x, problem.state, lengths=problem.lengths))
    assert_all_close(got, problem.expected, GATED_BOUND[precision])
    assert not got["y"][~problem.live].any()

    end_to_end = layer(
        x.swapaxes(0, 1)[problem.live.T], problem.state, offsets=np.cumsum([0, *problem.lengths])
    )
    assert_all_close(outputs_of(end_to_end), got | {"y": got["y"].swapaxes(0, 1)[problem.live.T]}, 1e-5)


@each_cell
def test_streams(every_build, precision, cell):
    problem = Problem.of(cell, hidden=19, lengths=[5, 3, 4], num_layers=2)
    stream = problem.layer().quantize(precision).stream(3, problem.state)
    first = stream.step(problem.x[0])
    second = stream.step(problem.x[1, ::-1], rows=[2, 1, 0])[::-1]
    y = np.stack([first, second, *stream.run(problem.x[2:], lengths=[3, 1, 2])])
    assert_all_close(outputs_of((y, stream.state)), problem.expected, GATED_BOUND[precision])


def test_linear_keeps_its_activation_flatten_and_out(every_build, precision):
    layer, x = mp.Linear(21, 19, activation="gelu", flatten=True, rng=0), normal(5, 3, 7)
    quantized, out = layer.quantize(precision), np.full((5, 19), np.nan, np.float32)
    assert quantized(x, out=out) is out
    assert_close(out, layer(x), PLAIN_BOUND[precision])
    assert quantized(x[:0]).shape == (0, 19)


@each_kind
def test_accuracy_on_several_threads(engine, threads, precision, kind):
    layer, x = kind(200, 200, rng=0), normal(3, 20, 200)
    assert np.abs(output(layer.quantize(precision), x) - output(layer, x)).max() <= PLAIN_BOUND[precision]


def extremes(rows, columns):
    """Rows of ±1: all of one sign, alternating singly and in pairs, then random."""
    signs = np.sign(normal(rows, columns))
    signs[:4] = [np.resize(pattern, columns) for pattern in ([1], [-1], [1, -1], [1, 1, -1, -1])]
    return signs


@each_product
@pytest.mark.parametrize("size", [6, 64, 515])
def test_no_sum_saturates_with_every_value_at_its_extreme(every_build, precision, product, size):
    a, weight = extremes(7, size), extremes(size, size)
    assert_close(multiplier(product, weight, precision)(a), a @ weight.T, 1e-6)


@pytest.mark.parametrize("product", ["linear", "recurrent"])
@pytest.mark.parametrize("size", [1, 2, 3, 66, 511, 512, 513, 514, 1025])
def test_no_int16_sum_overflows_when_rows_and_units_are_parallel(every_build, product, size):
    """That is the worst case. A run of ones is put across every likely end of a span."""
    rng, position = np.random.default_rng(size), np.arange(size)
    runs = [
        (position >= start) & (position < start + n)
        for start in (0, 1, 129, 256, 342, 510)
        for n in (1, 3, 4, 512)
    ]
    a = np.vstack([*runs, position >= size - 300, np.ones(size), rng.random((3, size)) ** [[0.01], [1], [9]]])
    a = np.vstack([a, -a]).astype(np.float32)
    want = a.astype(np.float64) @ a.T
    lengths = np.sqrt(np.diag(want))
    assert (np.abs(multiplier(product, a, "int16")(a) - want) <= 5e-4 * np.outer(lengths, lengths)).all()


def test_int16_has_no_limit_on_the_inputs(best_engine):
    a = extremes(4, 2**17 + 3)
    assert_close(multiplier("linear", a, "int16")(a), a @ a.T, 1e-5)


@pytest.mark.parametrize("size", [16, 512, 10000])
def test_int16_beats_tf32_at_any_length(best_engine, size):
    def tf32(x):
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32).astype(np.float64)

    a, weight = normal(16, size), normal(48, size)
    want = a.astype(np.float64) @ weight.T
    error = np.linalg.norm(multiplier("linear", weight, "int16")(a) - want)
    assert error < np.linalg.norm(tf32(a) @ tf32(weight).T - want)


@pytest.mark.parametrize("size", [9, 600])
def test_int16_keeps_its_accuracy_over_the_range_of_float32(every_build, size):
    a, weight = (np.tanh(normal(rows, size)) for rows in (3, 5))
    usual = multiplier("linear", weight, "int16")(a)
    powers = [-108, -100, -63, -41, -39, 0, 39, 41, 63, 100, 110, 127]
    for unit_power in powers:
        product = multiplier("linear", np.ldexp(weight, unit_power), "int16")
        for row_power in powers:
            if -110 < unit_power + row_power < 122:
                assert_close(np.ldexp(product(np.ldexp(a, row_power)), -unit_power - row_power), usual, 1e-6)


@each_product
def test_huge_values_that_never_meet_give_zero(every_build, precision, product):
    got = multiplier(product, np.diag([3e38, 0, 0]), precision)(np.array([[0, 3e38, 3e38]]))
    np.testing.assert_array_equal(got, np.zeros((1, 3)))


@pytest.mark.parametrize("whole", ["int16", "int8"])
@pytest.mark.parametrize("size", [1, 6, 131, 512, 1100])
def test_whole_numbers_give_the_same_bits_on_every_build_and_in_every_tile(every_build, whole, size):
    a, weight = normal(13, size) ** 3, normal(150, size) ** 3
    product = multiplier("linear", weight, whole)
    mp.set_backend("native")
    core.set_instruction_set("generic")
    want = multiplier("linear", weight, whole)(a)
    for rows in (1, 2, 3, 4, 5, 6, 13):
        np.testing.assert_array_equal(product(a[:rows]), want[:rows])


@pytest.mark.parametrize("size", [64, 131, 512, 515, 1100])
def test_a_recurrent_int16_product_gives_the_same_bits_in_every_tile(native, size):
    a, product = normal(13, size) ** 3, multiplier("recurrent", normal(150, size) ** 3, "int16")
    alone = np.vstack([product(row[None]) for row in a])
    for rows in (2, 3, 4, 5, 6, 13):
        np.testing.assert_array_equal(product(a[:rows]), alone[:rows])


def test_the_longest_int8_sum_does_not_overflow(every_build):
    """2**16 pairs of 255 * 127 just fit in 32 bits."""
    a = extremes(4, 2**17)[:2]
    assert_close(multiplier("linear", a, "int8")(a), a @ a.T, 1e-6)


@each_kind
def test_a_longer_sum_takes_int16_for_int8(kind):
    assert kind(2**17, 1).quantize("int8").precision == "int8"
    assert kind(2**17 + 1, 1).quantize("int8").precision == "int16"


@each_kind
def test_float32_is_a_precision(kind):
    layer = kind(3, 4, dtype="float64", rng=0)
    same = layer.quantize("float32")
    assert (same.precision, same.dtype) == (None, np.float32)
    for name, array in layer.state_dict().items():
        np.testing.assert_array_equal(same.state_dict()[name], array.astype(np.float32))


@each_product
def test_each_row_and_each_unit_has_its_own_scale(every_build, precision, product):
    a, weight = normal(5, 33), normal(33, 33) / 6
    row_scales, unit_scales = 2.0 ** np.array([[-60], [0], [60], [-9], [9]]), 2.0 ** np.arange(-16, 17)
    got = multiplier(product, weight * unit_scales[:, None], precision)(a * row_scales)
    assert_close(got / row_scales / unit_scales, a @ weight.T, GATED_BOUND[precision])


@each_product
def test_huge_weights_do_not_overflow_before_the_result_does(every_build, precision, product):
    got = multiplier(product, np.full((8, 8), 2.0**120), precision)(np.ones((1, 8)))
    assert_close(got / 2.0**123, np.ones((1, 8)), 1e-6)


@each_product
def test_int8_spends_every_level_on_a_one_sided_row(every_build, product):
    """Whole numbers from 0 to 254 are exact only if no level is kept for negative values."""
    a = np.array([[0, 1, 127, 253, 254], [-254, -253, -127, -1, 0], [-54, -1, 0, 1, 200]])
    assert_close(multiplier(product, np.eye(5), "int8")(a), a, 1e-6)


@each_product
def test_zero_and_vanishing_rows_and_units_stay_finite(every_build, precision, product):
    a, weight = normal(4, 9), normal(9, 9)
    a[0] = weight[0] = 0
    a[1] = weight[1] = 1e-38
    a[2] = weight[2] = 1e-44
    got = multiplier(product, weight, precision)(a)
    assert not got[0].any()
    assert not got[:, 0].any()
    assert np.abs(got[:3]).max() < 1e-30
    assert np.abs(got[:, :3]).max() < 1e-30


@each_product
def test_bfloat16_rounds_to_nearest_even(every_build, product):
    ulp = 2.0**-7
    values = 1 + ulp * np.array([0.25, 0.5, 0.75, 1.5, 1.25])
    want = np.diag(1 + ulp * np.array([0, 0, 1, 2, 1]))
    np.testing.assert_array_equal(multiplier(product, np.diag(values), "bfloat16")(np.eye(5)), want)


@each_kind
def test_a_wild_value_stays_in_its_row(every_build, precision, kind):
    # Rounding a NaN whose mantissa is all ones, or only its last bit, can turn it into 0 or inf.
    nans = np.array([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    throughout = {} if kind is mp.Linear else {"input_precision": precision}
    layer = kind(37, 19, rng=0).quantize(precision, **throughout)
    want = output(layer, normal(3, 4, 37))
    touched = np.s_[1, 2] if kind is mp.Linear else np.s_[1:, 2]
    for poison, column in itertools.product([*nans, np.inf, -np.inf, 3e38], [0, 36]):
        x = normal(3, 4, 37)
        x[1, 2, column] = poison
        got = output(layer, x)
        if np.isnan(poison):
            assert np.isnan(got[1, 2]).all()
        got[touched] = want[touched]
        np.testing.assert_array_equal(got, want)


@each_product
def test_a_nan_weight_shows_in_its_unit_alone(every_build, precision, product):
    weight = normal(9, 9)
    weight[4, 2] = np.nan
    got = multiplier(product, weight, precision)(normal(3, 9))
    np.testing.assert_array_equal(np.isnan(got), np.tile(np.arange(9) == 4, (3, 1)))


@each_kind
def test_quantize_makes_a_separate_layer(engine, precision, kind):
    layer, x = kind(9, 9, rng=0), normal(3, 2, 9)
    before = output(layer, x)
    quantized = layer.quantize(precision)
    want = output(quantized, x)
    assert (type(quantized), quantized.backend) == (kind, engine.backend)
    assert (quantized.precision, layer.precision) == (precision, None)
    np.testing.assert_array_equal(output(layer, x), before)
    layer.load_state_dict(kind(9, 9, rng=1).state_dict())
    layer.close()
    for twin in (quantized, copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized))):
        assert twin.precision == precision
        np.testing.assert_array_equal(output(twin, x), want)


@each_kind
def test_a_float64_layer_quantises_to_float32(engine, precision, kind):
    layer, x = kind(9, 9, dtype="float64", rng=0), normal(3, 2, 9)
    quantized = layer.quantize(precision)
    assert quantized.dtype == output(quantized, x).dtype == np.float32
    assert_close(output(quantized, x), output(layer, x), PLAIN_BOUND[precision])


@each_kind
def test_training_and_editing_point_to_the_float_layer(precision, kind):
    layer, x = kind(9, 9), normal(3, 2, 9)
    quantized = layer.quantize(precision)
    before = quantized.state_dict()
    for use in (
        lambda: quantized.forward(x),
        lambda: quantized.edit().__enter__(),
        lambda: quantized.load_state_dict(layer.state_dict()),
    ):
        with pytest.raises(ValueError, match=r"quanti[sz]e.*again"):
            use()
    assert_all_equal(quantized.state_dict(), before)


@each_kind
def test_bad_quantize(kind):
    with kind(3, 3) as layer:
        for precision in ("int4", "float16", None):
            with pytest.raises(ValueError, match="precision"):
                layer.quantize(precision)
    with pytest.raises(ValueError, match="closed"):
        layer.quantize("int8")
