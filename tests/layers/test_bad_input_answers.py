"""Nearly right arguments: exactly the valid ones are accepted, with the float64 reference's answers."""

import numpy as np
import pytest
from hostile import CLEAR, OUT_LAYOUTS, arrays_near, examples, layouts_of, values
from hypothesis import given
from hypothesis import strategies as st
from reference import CELLS, Problem, assert_all_close, named, outputs_of, run, state_of
from support import assert_close

import mklpack as mp

TOLERANCE = 1e-5
cells = st.sampled_from(list(CELLS))
integer_types = st.sampled_from([list, np.int8, np.int32, ">i8"])


def as_type(integers, kind):
    return integers if kind is list else np.array(integers, kind)


def is_real(array):
    return array.dtype.kind in "fiub"


def expect(valid, call):
    """The call's result if it is valid. Otherwise it must raise."""
    if valid:
        return call()
    with pytest.raises(CLEAR):
        call()
    return None


@examples(40)
@given(
    cell=cells,
    lengths=st.lists(st.integers(-1, 4), min_size=2, max_size=4),
    kind=integer_types,
    data=st.data(),
)
def test_lengths(engine, cell, lengths, kind, data):
    problem = Problem.of(cell, lengths=[3, 3, 3], bidirectional=data.draw(st.booleans()))
    if data.draw(st.booleans()):
        lengths = [abs(length) % 4 for length in (lengths * 2)[:3]]
    x = data.draw(layouts_of(problem.x))
    valid = len(lengths) == 3 and all(0 <= length <= 3 for length in lengths)
    if result := expect(valid, lambda: problem.layer()(x, problem.state, lengths=as_type(lengths, kind))):
        want = run(problem.kind, problem.options, problem.arrays, lengths)
        want.pop("cells", None)
        assert_all_close(outputs_of(result), want, TOLERANCE)


@examples(40)
@given(cell=cells, offsets=st.lists(st.integers(-1, 6), max_size=4), kind=integer_types, data=st.data())
def test_offsets(engine, cell, offsets, kind, data):
    if data.draw(st.booleans()):
        offsets = [0, *sorted(offsets), 5]
    problem, x = Problem.of(cell, reverse=data.draw(st.booleans())), values((5, 5))
    valid = offsets[:1] == [0] and offsets[-1] == 5 and offsets == sorted(offsets)
    if result := expect(valid, lambda: problem.layer()(x, offsets=as_type(offsets, kind))):
        zeros = {name: np.zeros_like(part[:, :1]) for name, part in named(problem.state).items()}
        for n, (start, end) in enumerate(zip(offsets, offsets[1:], strict=False)):  # noqa: RUF007
            arrays = problem.weights | zeros | {"x": x[start:end, None]}
            want = run(problem.kind, problem.options, arrays, [end - start])
            assert_close(result[0][start:end], want["y"][:, 0], TOLERANCE)
            assert_close(named(result[1])["h"][:, n], want["h"][:, 0], TOLERANCE)


@examples(40)
@given(cell=cells, name=st.sampled_from("xhc"), data=st.data())
def test_shapes_of_input_and_state(engine, cell, name, data):
    problem = Problem.of(cell, lengths=[3, 3])
    name = name if name in problem.data else "h"
    good = problem.data[name].shape
    array = data.draw(arrays_near(good))
    arrays = problem.data | {name: array}
    free = name == "x"  # any number of steps will do
    valid = is_real(array) and array.ndim == 3 and array.shape[free:] == good[free:]
    if result := expect(valid, lambda: problem.layer()(arrays["x"], state_of(arrays))):
        wide = {key: np.asarray(part, np.float64) for key, part in arrays.items()}
        want = run(problem.kind, problem.options, problem.weights | wide, [len(arrays["x"])] * 2)
        want.pop("cells", None)
        assert_all_close(outputs_of(result), want, TOLERANCE)


def square_maps(size):
    """Calls from (rows, size) to (rows, size) that take `out`, each with its float64 formula."""
    weight, bias = values((size, size), 1), values(size, 2)
    linear, bn = mp.Linear(size, size), mp.BatchNorm(size, axis=-1)
    linear.load_state_dict({"weight": weight, "bias": bias})
    bn.load_state_dict({"running_mean": bias}, strict=False)
    rnn = mp.RNN(size, size, bias=False)
    rnn.load_state_dict({"weight_ih_l0": weight, "weight_hh_l0": weight})
    return {
        "matmul": (mp.PackedWeight(weight).matmul, lambda x: x @ weight),
        "Linear": (linear, lambda x: x @ weight.T + bias),
        "BatchNorm": (bn, lambda x: (x - bias) / np.sqrt(1 + 1e-5)),
        "step": (lambda x, out: rnn.stream(len(x)).step(x, out), lambda x: np.tanh(x @ weight.T)),
        "tanh": (mp.tanh, np.tanh),
        "tanh_backward": (lambda x, out: mp.tanh_backward(x, x, out), lambda x: x / np.cosh(x) ** 2),
        "softmax": (mp.softmax, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    }


MAPS = ["matmul", "Linear", "BatchNorm", "step", "tanh", "tanh_backward", "softmax"]


@pytest.mark.parametrize("name", MAPS)
@examples(12)
@given(rows=st.integers(1, 9), size=st.sampled_from([1, 5, 33]), data=st.data())
def test_out_anywhere_in_the_inputs_buffer(engine, name, rows, size, data):
    call, formula = square_maps(size)[name]
    buffer, count = values(3 * rows * size), rows * size
    start = count + data.draw(st.integers(-count, count))
    x, out = buffer[count : 2 * count].reshape(rows, size), buffer[start : start + count].reshape(rows, size)
    out = data.draw(st.sampled_from([out, out[::-1], out.reshape(size, rows).T]))
    want, before = formula(x.astype(np.float64)), buffer.copy()
    assert call(x, out=out) is out
    assert_close(out, want, TOLERANCE)
    out[...] = before[start : start + count] = buffer[start : start + count] = 0
    assert np.array_equal(buffer, before)


@pytest.mark.parametrize("name", MAPS)
@examples(12)
@given(out=arrays_near((3, 5)) | layouts_of(values((3, 5)), OUT_LAYOUTS))
def test_out_of_any_shape_type_and_layout(engine, name, out):
    call, formula = square_maps(5)[name]
    x = values((3, 5), 7)
    valid = out.shape == x.shape and out.dtype == np.float32 and out.flags.writeable
    if expect(valid, lambda: call(x, out=out)) is not None:
        assert_close(out, formula(x.astype(np.float64)), TOLERANCE)


@examples(20)
@given(
    cell=cells,
    actions=st.lists(
        st.tuples(st.sampled_from(["step", "reset", "select"]), st.lists(st.integers(-1, 3), max_size=4)),
        max_size=8,
    ),
)
def test_a_stream_under_any_series_of_rows(engine, cell, actions):
    problem = Problem.of(cell, lengths=[1, 1, 1], num_layers=2)
    stream, state = problem.layer().stream(3, problem.state), named(problem.state)
    for seed, (action, rows) in enumerate(actions):
        valid = all(0 <= row < stream.batch for row in rows) and (
            action != "step" or len({*rows}) == len(rows)
        )
        x = values((len(rows), 5), seed)
        arguments = {"x": x, "rows": rows} if action == "step" else {"rows": rows}
        y = expect(valid, lambda: getattr(stream, action)(**arguments))  # noqa: B023
        if valid:
            chosen = {name: part[:, rows] for name, part in state.items()}
            if action == "select":
                state = chosen
            else:
                want = run(
                    problem.kind, problem.options, problem.weights | chosen | {"x": x[None]}, [1] * len(rows)
                )
                for name, part in state.items():
                    part[:, rows] = want[name] if action == "step" else 0
                if action == "step":
                    assert_close(y, want["y"][0], TOLERANCE)
        assert_all_close(named(stream.state), state, TOLERANCE)
