"""Work large enough to be split between threads, and the promise of the same bits on `native`."""

import functools

import numpy as np
import pytest
from reference import (
    CELLS,
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Problem,
    assert_all_close,
    assert_all_equal,
    assert_slopes,
    named,
    outputs_of,
    rows_of,
)


@functools.cache
def large(cell, split):
    """Enough work for three threads, forward and backward, in a shape that the core divides by `split`.

    Units are divided when the weights outgrow a core's cache and few sequences are live on average.
    """
    hidden = {"directions": 90, "sequences": 70, "units": 333}[split] * (2 if cell == "rnn" else 1)
    options = {"proj_size": hidden - 21} if cell == "lstm-projection" else {}
    if split == "directions":
        return Problem.of(cell, 33, hidden, [20, 9, 17], bidirectional=True, **options)
    if split == "sequences":
        return Problem.of(cell, 33, hidden, [3, 0, 5, 1, 4] * 14, **options)
    return Problem.of(cell, 33, hidden, [2, 4, 3] + [1] * 6, **options)


each_cell = pytest.mark.parametrize("cell", CELLS)
each_split = pytest.mark.parametrize("split", ["directions", "sequences", "units"])


@each_cell
@each_split
def test_forward_and_backward_on_several_threads(engine, on_threads, cell, split):
    problem = large(cell, split)
    layers = {dtype: problem.layer(dtype) for dtype in OUTPUT_TOLERANCE}
    want = on_threads(1, problem.train, layers["float64"])[1]
    assert_slopes(want, problem.slopes)
    for dtype, count in [("float32", 2), ("float32", 3), ("float64", 2)]:
        outputs, gradients = on_threads(count, problem.train, layers[dtype])
        assert_all_close(outputs, problem.expected, OUTPUT_TOLERANCE[dtype])
        assert_all_close(problem.infer(layers[dtype]), problem.expected, OUTPUT_TOLERANCE[dtype])
        assert_all_close(gradients, want, GRADIENT_TOLERANCE[dtype])


UNEVEN = {
    "units-of-both-directions": Problem.of(
        "gru-reset-first", 9, 200, [6, 3], num_layers=2, bidirectional=True
    ),
    "one-long-among-many": Problem.of("lstm-peepholes", 9, 170, [1] * 30 + [8], reverse=True),
    "one-long-among-empty": Problem.of("lstm", None, 60, [0, 0, 70, 0]),
    "fewer-units-than-threads": Problem.of("rnn", 2000, 2, [300, 200, 400, 1]),
    "narrow-projection": Problem.of("lstm", 400, 300, [3, 2], proj_size=1),
}


@pytest.mark.parametrize("problem", UNEVEN.values(), ids=UNEVEN)
def test_work_that_divides_unevenly(engine, on_threads, problem):
    layer = problem.layer("float64")
    for count in (2, 3, 16):
        outputs, gradients = on_threads(count, problem.train, layer)
        assert_all_close(outputs, problem.expected, OUTPUT_TOLERANCE["float64"])
        assert_slopes(gradients, problem.slopes)


@each_cell
@each_split
def test_same_bits_on_any_number_of_threads(native, on_threads, cell, split):
    problem = large(cell, split)
    layer = problem.layer()
    want = on_threads(1, problem.infer, layer)
    for count in (2, 3, 7):
        assert_all_equal(on_threads(count, problem.infer, layer), want)


def assert_same_bits_alone(problem, layer):
    together = problem.infer(layer)
    for n, length in enumerate(problem.lengths):
        alone = outputs_of(layer(problem.x[:length, n], rows_of(problem.state, n)))
        assert_all_equal(
            alone, {name: a[:, n] for name, a in together.items()} | {"y": together["y"][:length, n]}
        )


def assert_same_bits_in_pieces(problem, layer):
    """In chunks with the state carried by hand, in chunks on a stream, and step by step."""
    want = problem.infer(layer)
    batch = len(problem.lengths)
    state, stream = problem.state, layer.stream(batch, problem.state)
    for start, stop in [(0, 1), (1, 3), (3, len(problem.x))]:
        lengths = np.clip(np.array(problem.lengths) - start, 0, stop - start)
        y, state = layer(problem.x[start:stop], state, lengths=lengths)
        streamed = stream.run(problem.x[start:stop], lengths=lengths)
        assert y.tobytes() == streamed.tobytes() == want["y"][start:stop].tobytes()
    for final in (state, stream.state):
        assert_all_equal(outputs_of((want["y"], final)), want)

    stream.reset(state=problem.state)
    y = np.zeros_like(want["y"])
    for t, live in enumerate(problem.live):
        y[t, live] = stream.step(problem.x[t, live], rows=None if live.all() else np.flatnonzero(live))
    assert_all_equal({"y": y, **named(stream.state)}, want)


@each_cell
@pytest.mark.parametrize("dtype", OUTPUT_TOLERANCE)
@pytest.mark.parametrize(
    "options",
    [{}, {"inputs": None, "clip": 0.9}, {"reverse": True}, {"bidirectional": True, "bias": False}],
    ids=["plain", "projected-input", "reverse", "bidirectional"],
)
def test_same_bits_alone_batched_chunked_and_streamed(native, cell, options, dtype):
    # The live rows shrink through every height of a register tile.
    problem = Problem.of(cell, hidden=37, lengths=[1, 5, 2, 8, 3, 7, 1, 4, 6], num_layers=2, **options)
    layer = problem.layer(dtype)
    assert_same_bits_alone(problem, layer)
    if not (layer.reverse or layer.bidirectional):
        assert_same_bits_in_pieces(problem, layer)


@each_cell
@pytest.mark.parametrize("split", ["sequences", "units"])
def test_same_bits_when_only_the_whole_batch_is_worth_threads(native, on_threads, cell, split):
    problem = large(cell, split)
    layer = problem.layer()
    on_threads(2, assert_same_bits_alone, problem, layer)
    on_threads(2, assert_same_bits_in_pieces, problem, layer)


@pytest.mark.parametrize("cell", ["lstm-projection", "gru", "gru-reset-first"])
@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
@pytest.mark.parametrize("split", ["sequences", "units"])
def test_same_bits_in_reduced_precision(native, on_threads, cell, precision, split):
    problem = large(cell, split)
    layer = problem.layer().quantize(precision)
    assert_all_equal(on_threads(3, problem.infer, layer), on_threads(1, problem.infer, layer))
    assert_same_bits_alone(problem, layer)
    assert_same_bits_in_pieces(problem, layer)


@pytest.mark.parametrize("name", ["gelu", "softplus", "elu", "silu"])
def test_same_bits_with_other_activations(native, name):
    problem = Problem.of("lstm", hidden=21, activations=("hard_sigmoid", name, name))
    assert_same_bits_alone(problem, problem.layer())
    assert_same_bits_in_pieces(problem, problem.layer())


@each_cell
def test_same_bits_for_long_inputs_and_sequences(native, cell):
    """Neither a blocked sum over the inputs nor the chunks of input products may depend on the row count."""
    problem = Problem.of(cell, 1100, 5, [140, 3, 70])
    assert_same_bits_alone(problem, problem.layer())
    assert_same_bits_in_pieces(problem, problem.layer())


@each_cell
def test_same_bits_in_a_batch_of_100_and_two_of_50(native, cell):
    problem = Problem.of(cell, 9, 20, [3] * 100)
    layer = problem.layer()
    halves = [outputs_of(layer(x)) for x in np.split(problem.x, 2, axis=1)]
    joined = {name: np.concatenate([half[name] for half in halves], axis=1) for name in halves[0]}
    assert_all_equal(joined, outputs_of(layer(problem.x)))
