"""PackedWeight against NumPy's float64 product."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from support import assert_close

import mklpack as mp

TOLERANCE = {"float32": 1e-5, "float64": 1e-13}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE)


def whole(*shape, dtype="float32"):
    """Small whole numbers, whose products are exact in any order of summation."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(dtype)


def assert_exact(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


@each_dtype
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    ("rows", "k", "m"), [(1, 1, 1), (1, 333, 65), (17, 65, 333), (65, 17, 1), (333, 1, 17), (12, 64, 128)]
)
def test_product(engine, rows, k, m, transpose, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((rows, k), dtype), rng.standard_normal((k, m), dtype)
    w = mp.PackedWeight(b.T.copy() if transpose else b, transpose=transpose)
    assert (w.shape, w.dtype, w.backend) == ((k, m), dtype, engine.backend)
    assert w.nbytes >= b.nbytes
    assert_close(w.matmul(a), a.astype(np.float64) @ b, TOLERANCE[dtype])


@each_dtype
@pytest.mark.parametrize(("k", "m"), [(3, 5), (67, 131)])
def test_a_weight_packed_once_is_right_at_any_row_count(engine, k, m, dtype):
    """MKL's packing call takes a row count, and does not promise that the buffer suits another."""
    a, b = whole(1000, k, dtype=dtype), whole(k, m, dtype=dtype)
    w, want = mp.PackedWeight(b), a @ b
    for rows in [*range(1, 67), 127, 128, 129, 500, 1000, 1]:
        assert_exact(w.matmul(a[:rows]), want[:rows])


@pytest.mark.parametrize(
    ("rows", "k", "m"), [(1, 1100, 2100), (7, 515, 700), (2000, 130, 9), (150, 150, 150)]
)
def test_large_products_on_several_threads(engine, threads, rows, k, m):
    a, b, c = whole(rows, k), whole(k, m), whole(rows, m)
    w, want = mp.PackedWeight(b), a @ b
    assert_exact(a @ w, want)
    assert_exact(w.matmul(a, out=c.copy(), accumulate=True), c + want)


@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (2, 0, 3), (2, 1, 3)], ids=str)
def test_leading_axes(engine, leading):
    a, b = whole(*leading, 5), whole(5, 7)
    assert_exact(a @ mp.PackedWeight(b), a @ b)


@pytest.mark.parametrize(("k", "m"), [(0, 4), (4, 0), (0, 0)])
def test_an_empty_weight_acts_as_in_numpy(engine, k, m):
    a, w = whole(3, k), mp.PackedWeight(whole(k, m))
    assert_exact(w.matmul(a, out=whole(3, m)), np.zeros((3, m), np.float32))
    assert_exact(w.matmul(a, out=whole(3, m), accumulate=True), whole(3, m))


@pytest.mark.parametrize(
    "store",
    [
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: np.hstack([a, a])[:, : a.shape[1]],
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.broadcast_to(a[0], a.shape),
        lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
        lambda a: a.astype(">f4"),
        lambda a: a.astype(np.float16),
        lambda a: a.astype(np.int8),
    ],
    ids=["fortran", "sliced", "wide-rows", "backwards", "broadcast", "misaligned", "swapped", "half", "int8"],
)
def test_storage_makes_no_difference(engine, store):
    a, b = store(whole(4, 19)), store(whole(19, 19))
    plain_a, plain_b = a.astype(np.float32), b.astype(np.float32)
    assert_exact(mp.PackedWeight(b).matmul(a), plain_a @ plain_b)
    assert_exact(mp.PackedWeight(b, transpose=True).matmul(a), plain_a @ plain_b.T)


def test_the_weight_decides_the_dtype():
    assert (whole(2, 3, dtype="float64") @ mp.PackedWeight(whole(3, 4))).dtype == np.float32
    assert (whole(2, 3) @ mp.PackedWeight(whole(3, 4, dtype=">f8"))).dtype == np.float64


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("view", [np.s_[1:5, :], np.s_[:4, 2:21], np.s_[::-2, :38:2]], ids=str)
def test_out_is_written_and_nothing_around_it(engine, view, accumulate):
    buffer = whole(8, 40)
    a, b = whole(4, 5), whole(5, buffer[view].shape[1])
    want, out = buffer.copy(), buffer[view]
    want[view] = a @ b + (out if accumulate else 0)
    if not accumulate:
        out[...] = np.nan
    assert mp.PackedWeight(b).matmul(a, out=out, accumulate=accumulate) is out
    assert_exact(buffer, want)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("shift", [0, 1])
def test_out_may_overlap_the_input(engine, shift, accumulate):
    buffer, b = whole(21, 150), whole(150, 150)
    a, out = buffer[:20], buffer[shift : shift + 20]
    want = a @ b + (out if accumulate else 0)
    assert_exact(mp.PackedWeight(b).matmul(a, out=out, accumulate=accumulate), want)


def test_nan_stays_in_its_row_or_column(engine):
    a, b = whole(9, 19), whole(19, 21)
    a[4, 18] = b[0, 20] = np.nan
    want = np.zeros((9, 21), bool)
    want[4] = want[:, 20] = True
    assert_exact(np.isnan(a @ mp.PackedWeight(b)), want)


@pytest.mark.parametrize("transpose", [False, True])
def test_only_repack_changes_the_weight(engine, transpose):
    a, b = whole(3, 5), whole(5, 7)
    want, source = a @ b, b.T.copy() if transpose else b.copy()
    w = mp.PackedWeight(source, transpose=transpose)
    source *= 2
    assert_exact(a @ w, want)
    assert_exact(a @ copy.deepcopy(w), want)
    w.repack(source.astype(np.float64))
    assert_exact(a @ w, 2 * want)


@each_dtype
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))], ids=["copy", "pickle"]
)
def test_a_copy_is_independent(engine, clone, dtype):
    a, b = whole(3, 5, dtype=dtype), whole(7, 5, dtype=dtype)
    with mp.PackedWeight(b, transpose=True) as w:
        twin = clone(w)
        w.repack(-b)
    assert twin.backend == engine.backend
    assert_exact(a @ twin, a @ b.T)
    twin.repack(2 * b)
    assert_exact(a @ twin, 2 * a @ b.T)


def test_a_closed_weight_raises():
    b = whole(3, 3)
    with mp.PackedWeight(b) as w:
        assert_exact(b @ w, b @ b)
    w.close()
    for use in (w.matmul, w.repack, lambda a: a @ w, lambda _: pickle.dumps(w)):
        with pytest.raises(ValueError, match="closed"):
            use(b)


def test_a_dropped_weight_is_freed_without_the_cycle_collector(engine):
    gc.disable()
    try:
        w = mp.PackedWeight(whole(3, 3))
        w.matmul(whole(3))
        alive = weakref.ref(w)
        del w
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("b", "error"),
    [
        (1.0, ValueError),
        ([1.0], ValueError),
        ([[[1.0]]], ValueError),
        ([[1j]], TypeError),
        ([["1"]], TypeError),
    ],
    ids=str,
)
def test_bad_weight(b, error):
    with pytest.raises(error, match=r"\bb\b"):
        mp.PackedWeight(b)


def test_impossible_weight(engine):
    with pytest.raises((ValueError, MemoryError)):
        mp.PackedWeight(np.broadcast_to(np.float32(0), (2**30, 2**30)))


A = whole(3, 5)
BAD_CALLS = {
    "a-columns": (lambda w: w.matmul(A[:, :4]), ValueError, r"\ba\b.*5.*4"),
    "a-scalar": (lambda w: w.matmul(1.0), ValueError, r"\ba\b"),
    "a-complex": (lambda w: w.matmul(A + 0j), TypeError, r"\ba\b"),
    "out-shape": (lambda w: w.matmul(A, out=whole(7, 3)), ValueError, "out"),
    "out-dtype": (lambda w: w.matmul(A, out=np.zeros((3, 7))), ValueError, "out"),
    "out-read-only": (lambda w: w.matmul(A, out=np.broadcast_to(A[0, 0], (3, 7))), ValueError, "out"),
    "out-list": (lambda w: w.matmul(A, out=whole(3, 7).tolist()), TypeError, "out"),
    "accumulate-without-out": (lambda w: w.matmul(A, accumulate=True), ValueError, "out"),
    "repack-shape": (lambda w: w.repack(whole(7, 5)), ValueError, r"\bb\b"),
    "repack-complex": (lambda w: w.repack(whole(5, 7) + 0j), TypeError, r"\bb\b"),
}


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_call_changes_nothing(call, error, message):
    w = mp.PackedWeight(whole(5, 7))
    with pytest.raises(error, match=message):
        call(w)
    assert_exact(A @ w, A @ whole(5, 7))
