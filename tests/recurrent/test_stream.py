"""Streams against the reference. Their bit-for-bit promise is tested in test_threads.py."""

import copy
import gc
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import (
    CELLS,
    OUTPUT_TOLERANCE,
    Problem,
    assert_all_close,
    assert_all_equal,
    named,
    outputs_of,
    rows_of,
    run,
    state_of,
)
from support import assert_close

import mklpack as mp

PROBLEM = Problem.of("lstm-projection", lengths=[4] * 3, num_layers=2)
# In the layer's dtype, so that `step` takes its short cut wherever its checks allow.
X, STATE = PROBLEM.x.astype(np.float32), PROBLEM.state
each_cell = pytest.mark.parametrize("cell", CELLS)


@pytest.fixture
def stream():
    return PROBLEM.layer().stream(3, STATE)


def assert_continues_from(stream, state):
    """The stream reports `state`, and also computes from it."""
    assert_all_close(named(stream.state), named(state), 1e-5)
    batch = state[0].shape[1]
    x = np.random.default_rng(0).standard_normal((1, batch, 5), np.float32)
    want = run("LSTM", PROBLEM.options, PROBLEM.weights | named(state) | {"x": x}, [1] * batch)
    assert_close(stream.step(x[0]), want["y"][0], 1e-5)


@each_cell
@pytest.mark.parametrize("dtype", OUTPUT_TOLERANCE)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"inputs": None, "clip": 0.5},
        {"num_layers": 3, "dropout": 0.5, "bias": False, "batch_first": True},
    ],
    ids=["plain", "projected-input", "stacked"],
)
def test_steps(engine, cell, options, dtype):
    problem = Problem.of(cell, hidden=19, lengths=[3] * 7, **options)
    stream = problem.layer(dtype).stream(7, problem.state)
    y = np.stack([stream.step(x) for x in problem.x.astype(dtype)])
    assert y.dtype == dtype
    assert_all_close(outputs_of((y, stream.state)), problem.expected, OUTPUT_TOLERANCE[dtype])


@each_cell
@pytest.mark.parametrize("batch_first", [False, True])
def test_ragged_chunks_mixed_with_steps(engine, cell, batch_first):
    problem = Problem.of(cell, lengths=[3, 6, 1, 4], num_layers=2)
    stream = problem.layer(batch_first=batch_first).stream(4, problem.state)
    axes = (1, 0, 2) if batch_first else (0, 1, 2)
    x = np.where(problem.live[..., None], problem.x, np.nan)
    pieces = [
        stream.step(x[0])[None],
        stream.run(x[1:1].transpose(axes)).transpose(axes),
        stream.run(x[1:4].transpose(axes), lengths=[2, 3, 0, 3]).transpose(axes),
        stream.run(x[4:].transpose(axes), lengths=[0, 2, 0, 0]).transpose(axes),
    ]
    assert_all_close(outputs_of((np.concatenate(pieces), stream.state)), problem.expected, 1e-5)


@each_cell
def test_a_default_stream_is_one_sequence_from_zeros_and_needs_no_batch_axis(engine, cell):
    problem = Problem.of(cell, lengths=[5])
    want = problem.reference({name: np.zeros_like(a) for name, a in named(problem.state).items()})
    stream = problem.layer().stream()
    assert_close(stream.step(problem.x[0, 0].astype(np.float32)), want["y"][0, 0], 1e-5)
    assert_close(stream.step(problem.x[1]), want["y"][1], 1e-5)
    assert_close(stream.step(problem.x[2, 0]), want["y"][2, 0], 1e-5)
    assert_close(stream.run(problem.x[3:, 0]), want["y"][3:, 0], 1e-5)
    assert_close(named(stream.state)["h"], want["h"], 1e-5)


@each_cell
def test_rows_advance_at_their_own_pace(engine, cell):
    problem = Problem.of(cell, lengths=[2, 3, 0, 3], num_layers=2)
    stream = problem.layer().stream(4, problem.state)
    y, clock = np.zeros_like(problem.expected["y"]), np.zeros(4, int)
    for rows in ([3, 0], [1], [], [0, 3, 1], [1, 3]):
        y[clock[rows], rows] = stream.step(problem.x[clock[rows], rows], rows=rows)
        clock[rows] += 1
    assert_all_close(outputs_of((y, stream.state)), problem.expected, 1e-5)


def test_step_writes_to_out_wherever_it_lies(engine, stream):
    outs = [
        np.full((3, 3), np.nan, np.float32),
        np.full((3, 3), np.nan, np.float32).T,
        np.full((6, 6), np.nan, np.float32)[::-2, ::2],
        np.full(37, 255, np.uint8)[1:].view(np.float32).reshape(3, 3),
    ]
    for x, out, want in zip(X, outs, PROBLEM.expected["y"], strict=True):
        assert stream.step(x, out) is out
        assert_close(out, want, 1e-5)


@each_cell
@pytest.mark.parametrize("shift", [0, 1])
def test_out_may_overlap_x(engine, cell, shift):
    problem = Problem.of(cell, 3 if cell == "lstm-projection" else 70, 70, [1] * 9)
    buffer = np.zeros((10, problem.x.shape[2]), np.float32)
    buffer[:9] = problem.x[0]
    y = problem.layer().stream(9, problem.state).step(buffer[:9], buffer[shift : shift + 9])
    assert_close(y, problem.expected["y"][0], 1e-5)


def test_step_takes_any_array(engine, stream):
    x = X.copy()
    x.flags.writeable = False
    forms = [x[0], np.asfortranarray(x[1]), x[2].astype(">f4"), x[3].tolist()]
    assert_close(np.stack([stream.step(form) for form in forms]), PROBLEM.expected["y"], 1e-5)


def test_a_stream_shares_no_memory_with_its_caller_or_another_stream(engine):
    layer, given = PROBLEM.layer(), tuple(part.astype(np.float32) for part in STATE)
    stream, other = layer.stream(3, given), layer.stream(3, given)
    for x, want in zip(X, PROBLEM.expected["y"], strict=True):
        y = stream.step(x)
        other.step(-x)
        assert_close(y, want, 1e-5)
        for array in (y, *given, *stream.state):
            array[...] = np.nan
    assert_continues_from(stream, state_of(PROBLEM.expected))


@pytest.mark.parametrize("rows", [None, [1], [2, 0], []], ids=str)
@pytest.mark.parametrize("parts", ["", "h", "hc"])
def test_reset(engine, stream, rows, parts):
    chosen = slice(None) if rows is None else rows
    given = {name: PROBLEM.cotangents[name][:, chosen] if name in parts else None for name in "hc"}
    want = {name: a.copy() for name, a in named(STATE).items()}
    for name, a in given.items():
        want[name][:, chosen] = 0 if a is None else a
    stream.reset(rows, state_of(given) if parts else None)
    assert_continues_from(stream, state_of(want))


def test_reset_clears_nan(engine, stream):
    x = X[0].copy()
    x[1] = np.nan
    assert np.isnan(stream.step(x)).any(axis=1).tolist() == [False, True, False]
    stream.reset([1], rows_of(STATE, [1]))
    assert_close(stream.step(X[0, 1:2], rows=[1]), PROBLEM.expected["y"][0, 1:2], 1e-5)
    assert_close(stream.step(X[1]), PROBLEM.expected["y"][1], 1e-5)


@pytest.mark.parametrize("rows", [[2, 0, 1], [1, 1, 0], [2], [0, 2, 1] * 20, []], ids=len)
def test_select_reorders_repeats_and_drops(engine, stream, rows):
    stream.run(X)
    stream.select(rows)
    assert stream.batch == len(rows)
    assert_continues_from(stream, rows_of(state_of(PROBLEM.expected), rows))


def test_a_stream_follows_edits_of_its_layer(engine):
    layer = PROBLEM.layer()
    stream = layer.stream(3)
    for advance in (lambda: stream.step(X[0]), lambda: stream.run(X[:1])[0]):
        layer.load_state_dict({name: -a for name, a in PROBLEM.weights.items()})
        advance()
        stream.reset(state=STATE)
        with layer.edit() as p:
            p.update(PROBLEM.weights)
        assert_close(advance(), PROBLEM.expected["y"][0], 1e-5)


def test_a_stream_keeps_its_layer_alive(engine, stream):
    gc.collect()
    assert_continues_from(stream, STATE)


def test_a_copy_of_a_stream_goes_its_own_way(engine, stream):
    stream.run(X)
    for twin in (copy.copy(stream), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream)), stream):
        assert_continues_from(twin, state_of(PROBLEM.expected))


def test_a_stream_starts_from_the_state_of_an_unbatched_call(engine):
    layer = PROBLEM.layer()
    _, state = layer(X[:, 1], rows_of(STATE, 1))
    assert_continues_from(layer.stream(state=state), rows_of(state_of(PROBLEM.expected), [1]))


def test_a_stream_of_a_closed_layer_raises():
    with PROBLEM.layer() as layer:
        stream = layer.stream(3)
        stream.step(X[0])
    for call in (lambda: stream.step(X[0]), lambda: stream.run(X), layer.stream):
        with pytest.raises(ValueError, match="closed"):
            call()


@pytest.mark.parametrize("option", ["reverse", "bidirectional"])
def test_only_forward_layers_stream(option):
    with pytest.raises(ValueError, match=option):
        mp.GRU(3, 4, **{option: True}).stream()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((-1,), ValueError, "batch"),
        ((1.5,), TypeError, "batch"),
        ((2**62,), (ValueError, MemoryError), None),
        ((2, STATE), ValueError, "state"),
    ],
    ids=["negative", "fraction", "huge", "state"],
)
def test_bad_stream(arguments, error, message):
    with pytest.raises(error, match=message):
        PROBLEM.layer().stream(*arguments)


BAD_CALLS = {
    "step-features": (lambda s: s.step(X[0, :, :4]), ValueError, r"\bx\b"),
    "step-batch": (lambda s: s.step(X[0, :2]), ValueError, r"\bx\b"),
    "step-no-batch": (lambda s: s.step(X[0, 0]), ValueError, r"\bx\b"),
    "step-chunk": (lambda s: s.step(X), ValueError, r"\bx\b"),
    "step-complex": (lambda s: s.step(X[0] + 0j), TypeError, r"\bx\b"),
    "out-shape": (lambda s: s.step(X[0], np.zeros((3, 4), np.float32)), ValueError, "out"),
    "out-dtype": (lambda s: s.step(X[0], np.zeros((3, 3))), ValueError, "out"),
    "out-byte-order": (lambda s: s.step(X[0], np.zeros((3, 3), ">f4")), ValueError, "out"),
    "out-read-only": (lambda s: s.step(X[0], np.broadcast_to(np.float32(0), (3, 3))), ValueError, "out"),
    "out-read-only-contiguous": (
        lambda s: s.step(X[0], np.ndarray((3, 3), "f4", bytes(36))),
        ValueError,
        "out",
    ),
    "out-list": (lambda s: s.step(X[0], [[0.0] * 3] * 3), TypeError, "out"),
    "rows-count": (lambda s: s.step(X[0], rows=[0, 1]), ValueError, r"\bx\b"),
    "rows-range": (lambda s: s.step(X[0, :2], rows=[0, 3]), ValueError, "rows"),
    "rows-repeated": (lambda s: s.step(X[0, :2], rows=[1, 1]), ValueError, "rows"),
    "rows-fractions": (lambda s: s.step(X[0, :1], rows=[0.5]), ValueError, "rows"),
    "run-features": (lambda s: s.run(X[..., :4]), ValueError, r"\bx\b"),
    "run-batch": (lambda s: s.run(X[:, :2]), ValueError, r"\bx\b"),
    "run-no-batch": (lambda s: s.run(X[:, 0]), ValueError, r"\bx\b"),
    "run-lengths": (lambda s: s.run(X, lengths=[1, 5, 1]), ValueError, "lengths"),
    "reset-range": (lambda s: s.reset([0, 3]), ValueError, "rows"),
    "reset-state": (lambda s: s.reset([0], STATE), ValueError, "state"),
    "reset-half-a-state": (lambda s: s.reset(None, (None, STATE[0])), ValueError, "state"),
    "select-range": (lambda s: s.select([0, 3]), ValueError, "rows"),
    "select-far-below": (lambda s: s.select([-4]), ValueError, "rows"),
    "select-two-axes": (lambda s: s.select([[0, 1]]), ValueError, "rows"),
}


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_call_leaves_the_stream_as_it_was(stream, call, error, message):
    before = named(stream.state)
    with pytest.raises(error, match=message):
        call(stream)
    assert_all_equal(named(stream.state), before)
    assert_continues_from(stream, STATE)


def test_a_second_thread_is_refused_while_the_first_is_inside():
    stream = mp.LSTM(8, 64).stream()
    x, finished = np.zeros((2000, 1, 8), np.float32), threading.Event()

    def use_until_either_is_refused():
        try:
            for _ in range(2000):
                if not finished.is_set():
                    stream.run(x)
        finally:
            finished.set()

    with ThreadPoolExecutor(2) as pool:
        errors = [task.exception() for task in [pool.submit(use_until_either_is_refused) for _ in range(2)]]
    (refusal,) = filter(None, errors)
    assert isinstance(refusal, RuntimeError)
    assert "thread" in str(refusal)
    assert np.isfinite(stream.step(x[0])).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_reset_a_stream_that_was_in_use_at_the_fork():
    layer, x = mp.GRU(3, 4, rng=0), np.ones((2, 3), np.float32)
    stream, first = layer.stream(2), layer.stream(2).step(x)
    stream.step(x)
    entered, forked = threading.Event(), threading.Event()

    class SlowInput:
        def __array__(self, dtype=None, copy=None):
            entered.set()
            forked.wait()
            return x

    with ThreadPoolExecutor(1) as pool:
        pool.submit(stream.step, SlowInput())
        entered.wait()
        if (child := os.fork()) == 0:
            status = 1
            try:
                for call in (lambda: stream.step(x), lambda: stream.reset([0]), lambda: stream.state):
                    with pytest.raises(RuntimeError, match="forked"):
                        call()
                stream.reset()
                status = int(not np.array_equal(stream.step(x), first))
            finally:
                os._exit(status)
        forked.set()
    assert os.waitpid(child, 0)[1] == 0
