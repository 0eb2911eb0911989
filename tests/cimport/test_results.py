"""What the functions of mklpack.cython_api compute, against float64 references."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import capi
import numpy as np
import pytest
import reference
from capi import api, call, ld, padded
from reference import CELLS, GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, Problem
from support import assert_close

import mklpack as mp

both_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])
STEPS, BATCH = 6, 3


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32).astype(dtype)


# ---- Packed weights ----


@both_dtypes
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("rows", "k", "m"), [(1, 1, 1), (7, 63, 65), (2, 300, 255), (130, 129, 200)])
def test_a_product_with_strides_writes_only_its_columns(engine, dtype, transpose, rows, k, m):
    a, b = padded(normal(0, (rows, k), dtype), dtype), normal(1, (k, m), dtype)
    source, c = padded(b.T if transpose else b, dtype), padded(np.full((rows, m), np.nan), dtype)
    want = a.astype(np.float64) @ b
    with capi.weight(source, transpose) as w:
        source[...] = np.nan  # the handle has its own copy
        for times in (1, 2):
            call("weight_matmul", dtype, w, a, rows, ld(a), c, ld(c), times == 2)
            assert_close(c, times * want, OUTPUT_TOLERANCE[dtype])
    assert np.isnan(c.base[:, m:]).all()


@pytest.mark.parametrize(("rows", "k", "m"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_an_empty_product(engine, rows, k, m):
    a, c = np.ones((5, 5), np.float32), np.ones((5, 5), np.float32)
    w = api.weight_pack_f32(a, k, m, 5, False, api.BACKEND_DEFAULT)
    call("weight_matmul", "float32", w, a, rows, 5, c, 5, False)
    api.weight_free(w)
    want = np.ones_like(c)
    want[:rows, :m] = 0
    np.testing.assert_array_equal(c, want)


def test_a_product_may_write_other_columns_of_its_input(engine):
    both, b = normal(0, (4, 11), "float32"), normal(1, (5, 6), "float32")
    with capi.weight(b) as w:
        call("weight_matmul", "float32", w, both, 4, 11, both[:, 5:], 11, False)
    assert_close(both[:, 5:], both[:, :5].astype(np.float64) @ b, 1e-5)


def test_threads_share_one_weight(engine, threads):
    """Whole numbers make sums exact. The weight is large enough for the pool, and to be walked both ways."""
    rng = np.random.default_rng(0)
    b = rng.integers(-4, 5, (256, 300)).astype(np.float32)

    def multiply(a):
        want = a @ b
        for _ in range(10):
            c = np.full_like(want, np.nan)
            call("weight_matmul", "float32", w, a, len(a), 256, c, 300, False)
            np.testing.assert_array_equal(c, want)

    with capi.weight(b) as w, ThreadPoolExecutor(4) as pool:
        list(pool.map(multiply, [rng.integers(-4, 5, (n, 256)).astype(np.float32) for n in (1, 5, 40, 41)]))


def test_the_default_backend_follows_set_backend(engine):
    code = api.BACKEND_MKL if engine.backend == "mkl" else api.BACKEND_NATIVE
    assert api.backend_resolve(api.BACKEND_DEFAULT) == api.backend_resolve(code) == code
    assert api.backend_resolve(3) == api.backend_resolve(-1) == -1
    mp.set_backend("auto")
    assert api.backend_resolve(api.BACKEND_DEFAULT) == getattr(api, f"BACKEND_{mp.get_backend().upper()}")


# ---- Streams ----


def problem_of(cell, batch=BATCH, **options):
    return Problem.of(cell, lengths=[STEPS] * batch, num_layers=2, **options)


def set_state(s, problem, dtype):
    state = [problem.data[name].astype(dtype) if name in problem.data else None for name in "hc"]
    call("stream_set_state", dtype, s, *state)


def get_state(s, problem, dtype):
    state = {name: np.full(a.shape, np.nan, dtype) for name, a in problem.data.items() if name != "x"}
    call("stream_get_state", dtype, s, state["h"], state.get("c"))
    return state


def play(s, problem, dtype):
    """From the problem's state: two single steps, an empty chunk, and the rest as one chunk."""
    x, y = padded(problem.x, dtype), padded(np.full(problem.dy.shape, np.nan), dtype)
    set_state(s, problem, dtype)
    for t in range(2):
        call("stream_step", dtype, s, x[t], ld(x), y[t], ld(y))
    for steps in (0, STEPS - 2):
        call("stream_run", dtype, s, x[2], steps, ld(x), y[2], ld(y))
    assert np.isnan(y.base[..., -3:]).all()
    return {"y": y, **get_state(s, problem, dtype)}


@both_dtypes
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("inputs", "batch"), [(5, 1), (5, 9), (None, 3)])
def test_steps_and_chunks_give_the_reference(engine, dtype, cell, inputs, batch):
    problem = problem_of(cell, batch, inputs=inputs)
    layer = problem.layer(dtype)
    with capi.stream(layer, batch) as s:
        got = play(s, problem, dtype)
    reference.assert_all_close(got, problem.expected, OUTPUT_TOLERANCE[dtype])
    if engine.backend == "native":
        reference.assert_all_equal(got, problem.infer(layer))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
def test_a_quantised_stream_is_its_layer(every_build, cell, precision):
    problem = problem_of(cell, inputs=19, hidden=21)
    layer = problem.layer().quantize(precision)
    with capi.stream(layer, BATCH) as s:
        got = play(s, problem, "float32")
    reference.assert_all_close(got, problem.expected, 3e-4 if precision == "int16" else 0.03)
    reference.assert_all_close(got, problem.infer(layer), OUTPUT_TOLERANCE["float32"])


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("inputs", [5, None])
def test_a_step_may_overwrite_its_input(engine, cell, inputs):
    problem = problem_of(cell, 30, inputs=inputs)
    (batch, width), outputs = problem.x.shape[1:], problem.dy.shape[2]
    memory = np.zeros(batch * (width + outputs), np.float32)
    x, y = memory[: batch * width].reshape(batch, -1), memory[2 : 2 + batch * outputs].reshape(batch, -1)
    with capi.stream(problem.layer(), batch) as s:
        set_state(s, problem, "float32")
        for t in range(2):
            x[...] = problem.x[t]
            call("stream_step", "float32", s, x, width, y, outputs)
            assert_close(y, problem.expected["y"][t], 1e-5)


@both_dtypes
@pytest.mark.parametrize("cell", ["gru", "lstm-projection"])
def test_a_stream_starts_from_zeros_and_resets_to_them(cell, dtype):
    problem = problem_of(cell)
    with capi.stream(problem.layer(dtype), BATCH) as s:
        assert not any(part.any() for part in get_state(s, problem, dtype).values())
        set_state(s, problem, dtype)
        assert api.stream_reset_row(s, 1) == api.STATUS_OK
        for name, part in get_state(s, problem, dtype).items():
            np.testing.assert_array_equal(part, problem.data[name] * [[1], [0], [1]])
        assert api.stream_reset(s) == api.STATUS_OK
        assert not any(part.any() for part in get_state(s, problem, dtype).values())


@pytest.mark.parametrize(
    ("layer", "want"),
    [(mp.LSTM(5, 7, 2, proj_size=3), [2, 4, 5, 3, 7]), (mp.GRU(None, 7), [1, 4, 21, 7, 0])],
)
def test_stream_shape(layer, want):
    sizes = np.full(5, -1, np.intp)
    with capi.stream(layer, 4) as s:
        assert api.stream_shape(s, *[None] * 5) == api.STATUS_OK
        assert api.stream_shape(s, *(sizes[i:] for i in range(5))) == api.STATUS_OK
    assert sizes.tolist() == want


def test_a_stream_of_no_sequences(engine):
    memory = np.ones(8, np.float32)
    with capi.stream(mp.LSTM(2, 3), 0) as s:
        call("stream_run", "float32", s, memory, 2, 2, memory, 3)
        call("stream_get_state", "float32", s, memory, memory)
        assert api.stream_reset(s) == api.STATUS_OK
    assert (memory == 1).all()


def test_a_chunk_is_time_major_whatever_the_layer():
    problem = problem_of("gru")
    with capi.stream(problem.layer(batch_first=True), BATCH) as s:
        reference.assert_all_close(play(s, problem, "float32"), problem.expected, 1e-5)


def test_a_handle_outlives_edit_close_and_its_layer(engine):
    problem = problem_of("lstm")
    layer = problem.layer()
    alive = weakref.ref(layer)

    def check():
        gc.collect(0)
        _reusing_freed_memory = [mp.LSTM(5, 7, 2) for _ in range(3)]
        reference.assert_all_close(play(s, problem, "float32"), problem.expected, 1e-5)

    with capi.stream(layer, BATCH) as s:
        with layer.edit() as p:
            p["weight_hh_l0"] += 1
        check()
        layer.close()
        check()
        del layer
        assert alive() is None
        check()


def test_freeing_a_stream_lets_go_of_the_weights_on_any_thread():
    layer = mp.GRU(3, 4)
    weights = weakref.ref(layer._current().arrays["weight_hh_l0"])
    s = api.stream_new(layer, 1)
    del layer
    assert weights() is not None
    with ThreadPoolExecutor(1) as pool:
        pool.submit(api.stream_free, s).result()
    assert weights() is None


def test_threads_run_their_own_streams_of_one_layer(engine):
    problem = problem_of("lstm")
    layer = problem.layer()

    def run(_):
        with capi.stream(layer, BATCH) as s:
            return play(s, problem, "float32")

    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(run, range(16)):
            reference.assert_all_close(got, problem.expected, 1e-5)


def test_a_step_leaves_the_callers_subnormals_alone(engine):
    problem = problem_of("rnn")
    with capi.stream(problem.layer(), BATCH) as s:
        play(s, problem, "float32")
    assert (np.float32(1e-38) / np.float32(4)).view(np.uint32) != 0


# ---- Activations ----

KINDS = {name.upper(): (name, {}) for name in reference.ACTIVATIONS} | {
    "LEAKY_RELU": ("leaky_relu", {"alpha": 0.3}),
    "ELU": ("elu", {"alpha": 0.3}),
    "HARD_SIGMOID": ("hard_sigmoid", {"alpha": 0.3, "beta": 0.4}),
    "GELU_TANH": ("gelu", {"approximate": "tanh"}),
}


def test_every_kind_is_tested():
    assert {f"ACTIVATION_{kind}" for kind in KINDS} == {c for c in capi.CONSTANTS if "ACTIVATION" in c}


@both_dtypes
@pytest.mark.parametrize("kind", KINDS)
def test_an_activation_and_its_gradient(engine, dtype, kind):
    name, parameters = KINDS[kind]
    x, dy = 2 * normal(0, 67, dtype), normal(1, 67, dtype)
    x = np.abs(x) + 0.25 if name == "sqrt" else x
    want, above, below = (
        reference.ACTIVATIONS[name](x.astype(np.float64) + step, **parameters) for step in (0, 1e-6, -1e-6)
    )
    which = getattr(api, f"ACTIVATION_{kind}"), 0.3, 0.4
    for y in np.full_like(x, np.nan), (same := x.copy()):
        call("activation", dtype, *which, same if y is same else x, y, 67, api.BACKEND_DEFAULT)
        assert_close(y, want, OUTPUT_TOLERANCE[dtype])
    for result in range(3):  # over x, over dy, and apart
        arrays = x.copy(), dy.copy(), np.full_like(x, np.nan)
        call("activation_backward", dtype, *which, *arrays[:2], arrays[result], 67, api.BACKEND_DEFAULT)
        assert_close(arrays[result], dy * (above - below) / 2e-6, max(OUTPUT_TOLERANCE[dtype], 1e-8))


def check_slopes(gradients, function, arrays, dy, dtype):
    """Gradients against central differences of a function of float64 arrays."""
    exact = {name: a.astype(np.float64) for name, a in arrays.items()}
    slopes = reference.random_slopes(lambda a: {"y": function(**a)}, exact, {"y": dy})
    for name, (direction, slope) in slopes.items():
        tolerance = max(GRADIENT_TOLERANCE[dtype], reference.DIFFERENCE_TOLERANCE)
        assert_close(np.vdot(gradients[name], direction), slope, tolerance)


@both_dtypes
@pytest.mark.parametrize("logarithm", [False, True])
@pytest.mark.parametrize("shape", [(3, 37, 1), (2, 5, 19)])
def test_softmax_and_its_gradient(engine, dtype, logarithm, shape):
    def softmax(x):
        logs = x - np.logaddexp.reduce(x, axis=1, keepdims=True)
        return logs if logarithm else np.exp(logs)

    x, dy = normal(0, shape, dtype), normal(1, shape, dtype)
    y = x.copy()
    call("softmax", dtype, y, y, *shape, logarithm, api.BACKEND_DEFAULT)
    assert_close(y, softmax(x.astype(np.float64)), OUTPUT_TOLERANCE[dtype])
    for result in range(3):
        arrays = x.copy(), dy.copy(), np.full_like(x, np.nan)
        call("softmax_backward", dtype, *arrays[:2], arrays[result], *shape, logarithm, api.BACKEND_DEFAULT)
        check_slopes({"x": arrays[result]}, softmax, {"x": x}, dy, dtype)


# ---- Batch norm ----


@both_dtypes
@pytest.mark.parametrize("batch_statistics", [False, True])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(11, 19, 1), (4, 3, 21)])
def test_batch_norm_and_its_gradients(engine, dtype, batch_statistics, affine, shape):
    channels, eps = shape[1], 0.01
    x, dy = 3 + normal(0, shape, dtype), normal(1, shape, dtype)
    weight, bias = normal(2, (2, channels), dtype) if affine else np.repeat([[1.0], [0.0]], channels, 1)
    given = np.random.default_rng(3).uniform(1, 2, (2, channels))

    def statistics(x):
        return np.array([x.mean((0, 2)), x.var((0, 2))]) if batch_statistics else given

    def batch_norm(x, weight, bias):
        mean, var = statistics(x)[..., None]
        return (x - mean) / np.sqrt(var + eps) * weight[:, None] + bias[:, None]

    mean, var = np.full_like(given, np.nan) if batch_statistics else given.copy()
    scale, shift = (weight, bias) if affine else (None, None)
    forward = "batch_norm_forward" if batch_statistics else "batch_norm"
    for y in np.full_like(x, np.nan), (same := x.copy()):
        source = same if y is same else x
        call(forward, dtype, source, y, *shape, scale, shift, mean, var, eps, api.BACKEND_DEFAULT)
        assert_close(y, batch_norm(x.astype(np.float64), weight, bias), OUTPUT_TOLERANCE[dtype])
        assert_close([mean, var], statistics(x.astype(np.float64)), 1e-12)

    arrays = {"x": x, "weight": weight, "bias": bias}
    for wanted in (["x", "weight", "bias"], ["x"], ["weight"], ["bias"]):
        g = {name: np.full(arrays[name].shape, np.nan, dtype) for name in wanted}
        results = g.get("x"), *shape, scale, g.get("weight"), g.get("bias")
        call("batch_norm_backward", dtype, x, dy, *results, mean, var, eps, batch_statistics, 0)
        asked = {name: arrays[name] for name in wanted}
        fixed = {name: a.astype(np.float64) for name, a in arrays.items()}
        check_slopes(g, lambda fixed=fixed, **moved: batch_norm(**fixed | moved), asked, dy, dtype)


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_an_empty_batch_has_zero_gradients(engine, batch_statistics):
    x, dy, dx, dweight, dbias = np.ones((5, 3), np.float32)
    mean, var = np.ones((2, 3))
    forward = "batch_norm_forward" if batch_statistics else "batch_norm"
    call(forward, "float32", x, dx, 0, 3, 1, None, None, mean, var, 1e-5, 0)
    results = dx, 0, 3, 1, None, dweight, dbias
    call("batch_norm_backward", "float32", x, dy, *results, mean, var, 1e-5, batch_statistics, 0)
    assert (dx == 1).all() and not dweight.any() and not dbias.any()
