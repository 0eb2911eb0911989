"""A stream's calls on some of its rows, against one stream for each row; and what an idle stream holds."""

import gc
import weakref

import numpy as np
import pytest
from reference import CELLS, Problem, assert_all_close, assert_all_equal, named, rows_of, run
from support import assert_close

import mklpack as mp

PROBLEM = Problem.of("lstm-projection", lengths=[4] * 5, num_layers=2)
X = PROBLEM.x.astype(np.float32)
MASK = np.array([False, True, False, True, True])
FORMS = {
    "list": lambda: [1, 3, 4],
    "tuple": lambda: (1, 3, 4),
    "array": lambda: np.array([1, 3, 4]),
    "int32": lambda: np.array([1, 3, 4], np.int32),
    "uint8": lambda: np.array([1, 3, 4], np.uint8),
    "strided": lambda: np.array([1, 0, 3, 0, 4])[::2],
    "mask": MASK.copy,
    "mask as a list": MASK.tolist,
    "strided mask": lambda: np.repeat(MASK, 2)[::2],
}
CALLS = {
    "step": lambda stream, rows: stream.step(X[0, :3], rows=rows),
    "run": lambda stream, rows: stream.run(X[:, :3], rows=rows),
    "reset": lambda stream, rows: stream.reset(rows),
    "reset to a state": lambda stream, rows: stream.reset(rows, rows_of(PROBLEM.state, slice(3))),
    "select": lambda stream, rows: stream.select(rows),
}


def started():
    return PROBLEM.layer().stream(5, PROBLEM.state)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("call", CALLS)
def test_every_form_of_rows_means_the_same(call, form):
    stream, twin = started(), started()
    # Floats take the checked way in.
    np.testing.assert_array_equal(CALLS[call](stream, FORMS[form]()), CALLS[call](twin, [1.0, 3.0, 4.0]))
    assert_all_equal(named(stream.state), named(twin.state))
    assert not np.array_equal(stream.state[0], started().state[0])


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_run_advances_only_its_rows_in_their_order(engine, cell, batch_first):
    problem = Problem.of(cell, lengths=[4] * 5, num_layers=2)
    stream = problem.layer(batch_first=batch_first).stream(5, problem.state)
    rows, lengths, x = [4, 0, 2], [2, 4, 0], problem.x[:, :3]
    y = stream.run(x.swapaxes(0, 1) if batch_first else x, rows=rows, lengths=lengths)
    arrays = problem.weights | named(rows_of(problem.state, rows)) | {"x": x}
    want = run(problem.kind, problem.options, arrays, lengths)
    assert_close(y.swapaxes(0, 1) if batch_first else y, want["y"], 1e-5)
    state = {name: part.copy() for name, part in named(problem.state).items()}
    for name, part in state.items():
        part[:, rows] = want[name]
    assert_all_close(named(stream.state), state, 1e-5)


@pytest.mark.parametrize(
    "rows",
    [
        [1, 3, 5],
        [1, 3, -1],
        [1, 3, 2**70],
        [1, 3, 0.5],
        [1, 3, "4"],
        [[1, 3, 4]],
        3,
        MASK[:4],
        MASK[None],
        [True] * 6,
    ],
    ids=repr,
)
@pytest.mark.parametrize("call", CALLS)
def test_a_bad_row_changes_nothing(call, rows):
    stream = started()
    with pytest.raises((TypeError, ValueError), match="rows"):
        CALLS[call](stream, rows)
    assert_all_equal(named(stream.state), named(started().state))


@pytest.mark.parametrize("rows", [[1, 3, 1], [1, 1, 3], np.array([4, 3, 4])], ids=repr)
@pytest.mark.parametrize("call", ["step", "run", "reset to a state"])
def test_a_row_cannot_advance_twice_at_once(call, rows):
    stream = started()
    with pytest.raises(ValueError, match="rows must not repeat"):
        CALLS[call](stream, rows)
    assert_all_equal(named(stream.state), named(started().state))


def test_no_rows_at_all():
    stream = started()
    for rows in [], np.zeros(5, bool):
        assert stream.step(X[0, :0], rows=rows).shape == (0, 3)
        assert stream.run(X[:, :0], rows=rows).shape == (4, 0, 3)
        stream.reset(rows)
    assert_all_equal(named(stream.state), named(started().state))


@pytest.mark.parametrize("batch", [0, 2, 5, 9])
def test_resize_keeps_the_first_rows_and_adds_zeros(engine, batch):
    stream = started()
    stream.resize(batch)
    want = {name: np.pad(a, [(0, 0), (0, 4), (0, 0)])[:, :batch] for name, a in named(PROBLEM.state).items()}
    assert stream.batch == batch
    assert_all_close(named(stream.state), want, 0)
    x = np.ones((2, batch, 5), np.float32)
    assert_close(stream.run(x), PROBLEM.layer()(x, (want["h"], want["c"]))[0], 1e-5)
    stream.resize(1)
    assert stream.state[0].any() == (batch > 0)


def test_resize_where_numpy_counts_in_32_bits(monkeypatch):
    """NumPy 1 does on Windows, and the engine reads indices of 64."""
    stream, arange = started(), np.arange
    monkeypatch.setattr(np, "arange", lambda stop, dtype=np.int32: arange(stop, dtype=dtype))
    stream.resize(7)
    monkeypatch.undo()
    want = {name: np.pad(a, [(0, 0), (0, 2), (0, 0)]) for name, a in named(PROBLEM.state).items()}
    assert_all_close(named(stream.state), want, 0)


@pytest.mark.parametrize(("batch", "error"), [(-1, ValueError), (1.5, TypeError), (2**50, MemoryError)])
def test_a_bad_size_changes_nothing(batch, error):
    stream = started()
    with pytest.raises(error, match="batch"):
        stream.resize(batch)
    assert_all_equal(named(stream.state), named(started().state))


def test_an_idle_stream_holds_no_weights():
    layer = PROBLEM.layer()
    stream = layer.stream(5)
    for change in lambda: layer.load_state_dict(PROBLEM.weights), layer.close:
        stream.step(X[0])
        stream.run(X)
        old = weakref.ref(layer._current().arrays["weight_hh_l0"])
        change()
        gc.collect()
        assert old() is None


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("hidden", [1, 12, 16, 20, 33, 40, 49, 56])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_tiny_cell_alone_has_the_bits_that_it_has_in_a_batch(native, kind, hidden, reverse):
    layer = getattr(mp, kind)(1, hidden, 2, reverse=reverse, rng=0)
    x = np.random.default_rng(0).standard_normal((131, 2, 1), np.float32)
    (y, state), (y_alone, state_alone) = layer(x), layer(x[:, 0])
    assert_all_equal({"y": y_alone, **named(state_alone)}, {"y": y[:, 0], **named(rows_of(state, 0))})
