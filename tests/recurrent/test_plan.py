"""The plan that shares a recurrent call among threads, and the answers under every kind of plan."""

import functools
import itertools
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import CELLS, STEP, Problem, assert_all_close, assert_all_equal, gradients_of
from workload import SANITIZED

import mklpack as mp
from mklpack._base import backends
from mklpack.recurrent.sizes import new_stack

THREADS = range(1, 257)
MEGABYTE = 2**20


def outlines(cls, sizes, count, steps, training, cache=MEGABYTE, threads=THREADS, precision=None, **options):
    """For each thread count: the workers, the multiply-adds of the busiest, and the bytes of scratch."""
    inputs, hidden, layers = sizes
    checked = cls._Options(input_size=inputs, hidden_size=hidden, num_layers=layers, **options)
    stack = new_stack(checked, backends.find(mp.get_backend(), np.dtype("float32"), precision))
    return np.array([stack.outline(count, steps, training, each, cache) for each in threads]).T


@pytest.mark.parametrize("backend", ["native", "mkl"][: 1 + bool(mp.info()["mkl_version"])])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    cls=st.sampled_from([mp.RNN, mp.LSTM, mp.GRU]),
    sizes=st.tuples(st.integers(1, 1500), st.integers(1, 3000), st.integers(1, 20)),
    count=st.integers(1, 8) | st.integers(1, 3000),
    steps=st.integers(1, 1000),
    training=st.booleans(),
    cache=st.sampled_from([MEGABYTE // 4, MEGABYTE // 2, MEGABYTE, 2 * MEGABYTE]),
    precision=st.sampled_from([None, "int8"]),
    bidirectional=st.booleans(),
    layer_norm=st.booleans(),
)
def test_more_threads_never_mean_fewer_workers_or_a_longer_task(backend, **call):
    mp.set_backend(backend)
    workers, longest, _ = outlines(**call)
    assert (workers <= THREADS).all()
    assert (np.diff(workers) >= 0).all()
    assert (np.diff(longest[workers > 1]) <= 0).all()


@pytest.mark.parametrize("training", [False, True])
def test_no_thread_count_is_unlucky_for_an_ordinary_batch(engine, training):
    workers, longest, _ = outlines(mp.LSTM, (256, 256, 1), 64, 100, training, threads=range(1, 65))
    by_sequences = 2 * longest[1] / 64 * np.ceil(64 / np.arange(2, 65))
    assert (longest[1:] <= 1.15 * by_sequences).all()
    assert list(workers[[1, 3, 7, 15, 31]]) == [2, 4, 8, 16, 32]
    assert longest[15] == longest[1] / 8


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_large_call_uses_nearly_every_thread(engine, training, bidirectional):
    workers, longest, _ = outlines(mp.LSTM, (512, 512, 2), 4096, 200, training, bidirectional=bidirectional)
    assert (workers >= 0.9 * np.array(THREADS)).all()
    assert (longest * THREADS <= 1.15 * 2 * longest[1]).all()


def test_one_sequence_is_shared_if_it_is_long_or_wide_enough(native):
    for hidden, layers in (64, 3), (128, 1), (128, 2), (256, 1), (256, 3):
        assert outlines(mp.LSTM, (hidden, hidden, layers), 1, 150, False, threads=[2])[0] == 2
    assert outlines(mp.LSTM, (4096, 4096, 1), 1, 150, False, threads=[64])[0] == 64
    assert outlines(mp.LSTM, (32, 32, 1), 4, 1, False, threads=[256])[0] == 1


@pytest.mark.parametrize("options", [{}, {"bidirectional": True}])
def test_scratch_grows_with_neither_the_batch_nor_the_steps(engine, options):
    def scratch(count, steps):
        return outlines(mp.LSTM, (32, 64, 2), count, steps, False, threads=[1, 2, 8], **options)[2]

    for count, steps in (200_000, 3), (10**8, 3), (1024, 10**6):
        assert (scratch(count, steps) <= 1.05 * scratch(1024, 100)).all()


def lengths(count, most):
    return list(np.random.default_rng(0).integers(0, most + 1, count))


# Shapes that lead to each way of sharing; test_threads.py has those of a single layer.
SHAPES = {
    "pipeline": {"hidden": 40, "lengths": [131, 60], "num_layers": 3},
    "reverse pipeline": {"hidden": 40, "lengths": [90, 37], "num_layers": 4, "reverse": True},
    "rounds": {"lengths": lengths(300, 3), "num_layers": 2},
    "rounds of both directions": {"lengths": lengths(270, 2), "num_layers": 3, "bidirectional": True},
    "slabs": {"lengths": [400, 399, 150, 380], "num_layers": 2},
    "lanes of crews": {"inputs": 70, "hidden": 200, "lengths": lengths(24, 5), "bidirectional": True},
}
PAIRS = list(zip(SHAPES, itertools.cycle(CELLS), strict=False))
PROBLEMS = {f"{shape}, {cell}": Problem.of(cell, **SHAPES[shape]) for shape, cell in PAIRS}


@functools.cache
def joint_slope(problem):
    """A random direction for all the arrays at once, and the reference's slope along it."""
    rng = np.random.default_rng(0)
    direction = {name: rng.standard_normal(a.shape) / a.size**0.5 for name, a in problem.arrays.items()}
    above, below = (
        problem.reference({name: a + step * direction[name] for name, a in problem.arrays.items()})
        for step in (STEP, -STEP)
    )
    return direction, sum(
        np.vdot(above[key] - below[key], d) for key, d in problem.cotangents.items()
    ) / 2 / STEP


def assert_slope(problem, gradients):
    direction, slope = joint_slope(problem)
    got = sum(np.vdot(gradients[name], d) for name, d in direction.items())
    assert got == pytest.approx(slope, rel=1e-7, abs=1e-7)


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_every_way_of_sharing_gives_the_reference(engine, on_threads, problem):
    single, double = problem.layer(), problem.layer("float64")
    alone = on_threads(1, problem.infer, single)
    for count in 1, 2, 3, 12:
        outputs, gradients = on_threads(count, problem.train, double)
        assert_all_close(outputs, problem.expected, 1e-10)
        assert_slope(problem, gradients)
        shared = on_threads(count, problem.infer, single)
        assert_all_close(shared, problem.expected, 1e-5)
        if engine.backend == "native":
            assert_all_equal(shared, alone)


@pytest.mark.parametrize(
    ("cls", "sizes"), [(mp.GRU, (256, 64, 5)), (mp.LSTM, (161, 32, 5)), (mp.RNN, (900, 48, 7))]
)
def test_a_pipeline_with_one_heavy_station_on_any_number_of_threads(native, on_threads, cls, sizes):
    layer = cls(*sizes, rng=0)
    x = np.random.default_rng(0).standard_normal((1000, sizes[0]), np.float32)
    alone = on_threads(1, layer, x)[0]
    for count in range(2, 17):
        assert np.array_equal(on_threads(count, layer, x)[0], alone), count


def test_gradients_do_not_depend_on_who_has_the_pool(native, on_threads):
    problem = Problem.of("lstm", 64, 64, [10] * 64)
    layer = problem.layer()

    def contend():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda _: problem.train(layer)[1], range(12)))

    first, *others = on_threads(2, contend)
    for gradients in others:
        assert_all_equal(gradients, first)


@pytest.mark.skipif(SANITIZED or platform.machine() == "aarch64", reason="threads need larger stacks there")
def test_a_stream_runs_on_the_smallest_stack():
    script = """
import sys, threading, numpy as np, mklpack as mp
stream, x = mp.LSTM(8, 16, backend="native").stream(2), np.ones((2, 8), np.float32)
threading.stack_size(32768 if sys.version_info < (3, 14) else 53248)  # the least that Python allows
threading.Thread(target=lambda: print(stream.step(x).shape)).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(2, 16)\n"


@pytest.mark.parametrize("counts", [(1, 4), (4, 1), (3, 2)])
def test_backward_may_have_other_threads_than_forward(engine, on_threads, counts):
    problem = PROBLEMS["lanes of crews, gru-reset-first"]
    layer = problem.layer("float64")
    _, tape = on_threads(counts[0], lambda: layer.forward(problem.x, problem.state, lengths=problem.lengths))
    g = on_threads(counts[1], layer.backward, tape, problem.dy, problem.dstate)
    assert_slope(problem, gradients_of(g))
