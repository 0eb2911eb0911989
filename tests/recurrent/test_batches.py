"""Ragged batches, layouts, default states, and values that must not leak between sequences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    CELLS,
    Problem,
    assert_all_close,
    assert_all_equal,
    gradients_of,
    named,
    outputs_of,
    rows_of,
    state_of,
)
from support import assert_close, unaligned

import mklpack as mp

each_cell = pytest.mark.parametrize("cell", CELLS)
DEEP = {"num_layers": 2, "bidirectional": True}


def train(layer, x, state, dy, dstate, **layout):
    """Everything that inference, forward and backward return, in one dict."""
    result, tape = layer.forward(x, state, **layout)
    gradients = gradients_of(layer.backward(tape, dy, dstate))
    inferred = outputs_of(layer(x, state, **layout))
    return (
        outputs_of(result)
        | {f"inferred {name}": a for name, a in inferred.items()}
        | {f"d{name}": a for name, a in gradients.items()}
    )


def baseline(problem, layer):
    return train(layer, problem.x, problem.state, problem.dy, problem.dstate, lengths=problem.lengths)


def rearranged(results, function):
    """`results`, with `function` applied to the arrays that have a time axis."""
    return results | {name: function(results[name]) for name in ("y", "inferred y", "dx")}


def test_reverse_gru_starts_at_each_sequences_own_end(engine):
    both = Problem.of("gru", lengths=[7, 4, 1], bidirectional=True)
    x = np.where(both.live[..., None], both.x, np.nan)
    layer = mp.GRU(5, 7, reverse=True)
    layer.load_state_dict({name: both.weights[f"{name}_reverse"] for name in layer.state_dict()})
    got = outputs_of(layer(x, both.state[1:], lengths=both.lengths))
    for whole in (both.expected, outputs_of(both.layer()(x, both.state, lengths=both.lengths))):
        assert_all_close(got, {"y": whole["y"][..., 7:], "h": whole["h"][1:]}, 1e-5)


@each_cell
@pytest.mark.parametrize("inputs", [5, None])
def test_padding_is_never_read(engine, cell, inputs):
    problem = Problem.of(cell, inputs, **DEEP)
    layer = problem.layer()
    x, dy = (np.where(problem.live[..., None], a, np.nan) for a in (problem.x, problem.dy))
    got = train(layer, x, problem.state, dy, problem.dstate, lengths=problem.lengths)
    assert_all_equal(got, baseline(problem, layer))


@each_cell
def test_padding_is_zero_right_after_a_larger_call(engine, cell):
    problem = Problem.of(cell, lengths=[5, 5], **DEEP)
    layer = problem.layer()
    baseline(Problem.of(cell, lengths=[9] * 4, **DEEP), layer)
    baseline(problem, layer)
    got = train(layer, problem.x, problem.state, problem.dy, problem.dstate, lengths=[2, 3])
    for name in ("y", "inferred y", "dx"):
        assert got[name].any(axis=2).T.tolist() == [[1, 1, 0, 0, 0], [1, 1, 1, 0, 0]]


@each_cell
@pytest.mark.parametrize(
    ("steps", "batch", "layout"),
    [
        (3, 2, {"lengths": [0, 3]}),
        (3, 2, {"lengths": [0, 0]}),
        (0, 2, {}),
        (0, 2, {"lengths": [0, 0]}),
        (3, 0, {}),
        (3, 0, {"lengths": []}),
        (0, 0, {}),
        (0, 2, {"offsets": [0, 0, 0]}),
        (0, 0, {"offsets": [0]}),
    ],
    ids=str,
)
def test_an_empty_sequence_returns_its_state_and_its_gradient(engine, cell, steps, batch, layout):
    problem = Problem.of(cell, lengths=[3, 3], **DEEP)
    cut = np.s_[:0, 0] if "offsets" in layout else np.s_[:steps, :batch]
    x, dy = problem.x[cut], problem.dy[cut]
    state, dstate = rows_of(problem.state, slice(batch)), rows_of(problem.dstate, slice(batch))
    got = train(problem.layer(), x, state, dy, dstate, **layout)

    empty = np.equal(layout.get("lengths", [steps] * batch), 0)
    assert (got["y"].shape, got["dx"].shape) == (dy.shape, x.shape)
    for name, initial in named(state).items():
        np.testing.assert_array_equal(got[name][:, empty], initial[:, empty])
        np.testing.assert_array_equal(got[f"inferred {name}"][:, empty], initial[:, empty])
        np.testing.assert_array_equal(got[f"d{name}"][:, empty], named(dstate)[name][:, empty])
    if empty.all():
        for name, weight in problem.weights.items():
            np.testing.assert_array_equal(got[f"d{name}"], np.zeros_like(weight))


@each_cell
@pytest.mark.parametrize("bias", [False, True])
def test_none_is_zeros_every_time(engine, cell, bias):
    problem = Problem.of(cell, lengths=[4] * 5, bias=bias)
    layer = problem.layer()
    zeros = state_of({name: np.zeros_like(a) for name, a in named(problem.state).items()})
    want = train(layer, problem.x, zeros, problem.dy, zeros)
    for _ in range(2):
        baseline(problem, layer)
        assert_all_close(train(layer, problem.x, None, problem.dy, None), want, 1e-6)
    assert_all_close(
        train(layer, problem.x, problem.state, None, problem.dstate),
        train(layer, problem.x, problem.state, np.zeros_like(problem.dy), problem.dstate),
        1e-6,
    )


@pytest.mark.parametrize("missing", ["h", "c", "hc"])
def test_either_part_of_an_lstm_state_may_be_none(engine, missing):
    problem = Problem.of("lstm-projection")
    layer = problem.layer()

    def run_with(blank):
        state, dstate = (
            state_of(arrays | {name: blank(arrays[name]) for name in missing})
            for arrays in (problem.data, problem.cotangents)
        )
        return train(layer, problem.x, state, problem.dy, dstate)

    assert_all_close(run_with(lambda _: None), run_with(np.zeros_like), 1e-6)


@each_cell
@pytest.mark.parametrize("lengths", [[4] * 4, [2, 4, 0, 3], [2, 5, 3]], ids=str)
def test_batch_first_transposes_data_and_not_states(engine, cell, lengths):
    problem = Problem.of(cell, lengths=lengths, **DEEP)
    x, dy = problem.x.swapaxes(0, 1).copy(), problem.dy.swapaxes(0, 1).copy()
    layout = {"lengths": lengths} if len(set(lengths)) > 1 else {}
    got = train(problem.layer(batch_first=True), x, problem.state, dy, problem.dstate, **layout)
    want = rearranged(baseline(problem, problem.layer()), lambda a: a.swapaxes(0, 1))
    assert_all_close(got, want, 1e-6)


@each_cell
@pytest.mark.parametrize("batch_first", [False, True])
def test_offsets_are_lengths_without_the_padding(engine, cell, batch_first):
    problem = Problem.of(cell, lengths=[0, 3, 1, 0, 5, 3, 0], **DEEP)

    def end_to_end(padded):
        return padded.swapaxes(0, 1)[problem.live.T]

    x, dy, offsets = end_to_end(problem.x), end_to_end(problem.dy), np.cumsum([0, *problem.lengths])
    got = train(problem.layer(batch_first=batch_first), x, problem.state, dy, problem.dstate, offsets=offsets)
    assert_all_close(got, rearranged(baseline(problem, problem.layer()), end_to_end), 1e-6)


@each_cell
@pytest.mark.parametrize("batch_first", [False, True])
def test_one_sequence_needs_no_batch_axis(engine, cell, batch_first):
    problem = Problem.of(cell, lengths=[4], **DEEP)
    layer = problem.layer(batch_first=batch_first)
    got = train(
        layer, problem.x[:, 0], rows_of(problem.state, 0), problem.dy[:, 0], rows_of(problem.dstate, 0)
    )
    want = {name: a[:, 0] if a.ndim == 3 else a for name, a in baseline(problem, problem.layer()).items()}
    assert_all_close(got, want, 1e-6)


STORAGES = {
    "fortran": np.asfortranarray,
    "transposed": lambda a: a.swapaxes(0, 1).copy().swapaxes(0, 1),
    "sliced": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "wide-rows": lambda a: np.concatenate([a, a], axis=-1)[..., : a.shape[-1]],
    "backwards": lambda a: np.flip(np.flip(a).copy()),
    "backwards-in-time": lambda a: a[::-1].copy()[::-1],
    "broadcast-batch": lambda a: np.broadcast_to(a[:, :1], a.shape),
    "broadcast-scalar": lambda a: np.broadcast_to(a.flat[0], a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "misaligned": unaligned,
    "list": np.ndarray.tolist,
    "float16": lambda a: a.astype(np.float16),
    "integers": lambda a: (3 * a).astype(np.int8),
    "booleans": lambda a: a > 0,
}


@pytest.mark.parametrize("store", STORAGES.values(), ids=STORAGES)
@pytest.mark.parametrize(("cell", "inputs"), [("lstm", 5), ("gru", None)])
def test_storage_makes_no_difference(engine, cell, inputs, store):
    problem = Problem.of(cell, inputs, **DEEP)
    layer = problem.layer()

    def run_with(convert):
        data, d = (
            {name: convert(a.astype(np.float32)) for name, a in arrays.items()}
            for arrays in (problem.data, problem.cotangents)
        )
        return train(layer, data["x"], state_of(data), d["y"], state_of(d), lengths=problem.lengths)

    assert_all_close(run_with(store), run_with(lambda a: np.array(store(a), np.float32, order="C")), 1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", ">i4", "int64", "uint64"])
def test_lengths_and_offsets_take_any_integers(engine, dtype):
    problem = Problem.of("gru")
    layer = problem.layer()
    lengths = np.repeat(problem.lengths, 2).astype(dtype)[::2]
    assert_all_close(outputs_of(layer(problem.x, problem.state, lengths=lengths)), problem.expected, 1e-5)
    offsets = np.cumsum([0, *problem.lengths]).astype(dtype)
    _, h = layer(problem.x.swapaxes(0, 1)[problem.live.T], problem.state, offsets=offsets)
    assert_close(h, problem.expected["h"], 1e-5)


def test_the_tape_keeps_its_own_lengths_and_state(engine):
    problem = Problem.of("lstm")
    layer = problem.layer("float64")
    lengths, state = np.array(problem.lengths), tuple(part.copy() for part in problem.state)
    (_, final), tape = layer.forward(problem.x, state, lengths=lengths)
    for array in (lengths, *state, *final):
        array[...] = 1
    assert_all_equal(gradients_of(layer.backward(tape, problem.dy, problem.dstate)), problem.train(layer)[1])


@each_cell
@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
def test_a_wild_value_stays_in_its_sequence(engine, cell, poison):
    problem = Problem.of(cell, hidden=19, **DEEP)
    layer = problem.layer()
    x, dy, state = problem.x.copy(), problem.dy.copy(), {k: a.copy() for k, a in named(problem.state).items()}
    x[1, 0] = dy[2, 0] = state["h"][:, 0] = poison
    got = train(layer, x, state_of(state), dy, problem.dstate, lengths=problem.lengths)
    want = baseline(problem, layer)
    assert_all_equal(*({name: a[:, 1:] for name, a in r.items() if a.ndim == 3} for r in (got, want)))
    if np.isnan(poison):
        assert np.isnan(got["y"][:4, 0]).all()


def subnormals_work():
    return np.array([1e-38], np.float32) * np.float32(0.01) * np.float32(1e30) > 0


@pytest.mark.parametrize(("dtype", "start"), [("float32", 1e-30), ("float64", 1e-300)])
def test_a_decaying_state_never_turns_subnormal(engine, dtype, start):
    layer = mp.RNN(1, 4, bias=False, dtype=dtype)
    layer.load_state_dict({"weight_ih_l0": np.ones((4, 1)), "weight_hh_l0": 0.99 * np.eye(4)})
    x, h = np.zeros((5000, 1)), np.full((1, 4), start)
    (trained, _), tape = layer.forward(x, h)
    for y in (layer(x, h)[0], trained, layer.stream(state=h[:, None]).run(x[:, None])[:, 0]):
        np.testing.assert_allclose(y[99], start * 0.99**100, rtol=1e-4)
        assert not y[-1].any()
        assert (y[y != 0] >= np.finfo(dtype).tiny).all()
    dx = layer.backward(tape, None, h).input
    assert dx[-1].all()
    assert (dx[dx != 0] >= np.finfo(dtype).tiny).all()


def test_numpy_keeps_its_subnormals_after_every_call(engine, threads):
    problem = Problem.of("lstm", 64, 64, [4] * 16)
    layer = problem.layer()
    for call in (problem.infer, problem.train, lambda layer: layer.stream(16).step(problem.x[0])):
        call(layer)
        assert subnormals_work()


def test_random_combinations_of_options(engine):
    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(
        cell=st.sampled_from(list(CELLS)),
        inputs=st.none() | st.integers(1, 40),
        hidden=st.integers(4, 40),
        lengths=st.lists(st.integers(0, 5), min_size=1, max_size=14),
        num_layers=st.integers(1, 2),
        direction=st.sampled_from([{}, {"reverse": True}, {"bidirectional": True}]),
        bias=st.booleans(),
        clip=st.sampled_from([None, 0.7]),
    )
    def check(direction, **options):
        problem = Problem.of(**options, **direction)
        assert_all_close(problem.infer(problem.layer()), problem.expected, 1e-5)

    check()
