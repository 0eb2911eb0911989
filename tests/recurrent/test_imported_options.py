"""initial_states and flip_output, against a plain layer that is given the state, or has y flipped."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_close

import mklpack as mp

RNG = np.random.default_rng(0)
X, DY = RNG.standard_normal((6, 3, 4)), RNG.standard_normal((6, 3, 5))


def twins(cls=mp.LSTM, count=1, **options):
    """A layer with a learned state, a plain one with its weights, and that state for three sequences."""
    learned, plain = cls(4, 5, 2, initial_states=count, rng=0, **options), cls(4, 5, 2, **options)
    with learned.edit() as weights:
        parts = [weights[name] for name in ("initial_h", "initial_c") if name in weights]
        for part in parts:
            assert not part.any()
            part[...] = np.random.default_rng(part.size + len(parts)).standard_normal(part.shape)
        parts[0] *= 0.5
        state = tuple(np.broadcast_to(part, (2, 3, 5)).copy() for part in parts)
    plain.load_state_dict(learned.state_dict(), strict=False)
    return learned, plain, state if cls is mp.LSTM else state[0]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("cls", [mp.RNN, mp.GRU, mp.LSTM])
def test_calls_and_gradients(engine, cls, count):
    learned, plain, state = twins(cls, count)
    np.testing.assert_equal(learned(X, lengths=[6, 0, 2]), plain(X, state, lengths=[6, 0, 2]))
    got, want = learned.backward(learned.forward(X)[1], DY), plain.backward(plain.forward(X, state)[1], DY)
    assert list(got.params) == list(learned.state_dict())
    for name, part in zip(
        ("initial_h", "initial_c"), want.state if cls is mp.LSTM else [want.state], strict=False
    ):
        assert_close(got.params.pop(name), part if count == 3 else part.sum(1, keepdims=True), 1e-6)
    np.testing.assert_equal(tuple(got), tuple(want))


def test_a_given_part_replaces_the_learned_one():
    learned, plain, (_, c) = twins()
    h = np.ones((2, 3, 5))
    np.testing.assert_equal(learned(X, (h, None)), plain(X, (h, c)))
    np.testing.assert_equal(learned(X[:, 0], (h[:, 0], None)), plain(X[:, 0], (h[:, 0], c[:, 0])))
    gradients = learned.backward(learned.forward(X, (h, None))[1], DY).params
    assert (gradients["initial_h"].any(), gradients["initial_c"].all()) == (False, True)


def test_a_stream_starts_every_row_from_it(engine):
    learned, plain, state = twins()
    want, stream = plain(X, state)[0], learned.stream(2)
    assert_close(stream.run(X[:, :2]), want[:, :2], 1e-5)
    stream.resize(3)
    stream.reset([0])
    assert_close(stream.step(X[0])[::2], want[0, ::2], 1e-5)
    stream.reset()
    assert_close(copy.deepcopy(stream).run(X), want, 1e-5)


def test_copies_files_and_quantising_keep_it(tmp_path):
    learned, plain, state = twins()
    mp.save(tmp_path / "file", learned)
    for other in copy.copy(learned), pickle.loads(pickle.dumps(learned)), mp.load(tmp_path / "file"):
        np.testing.assert_equal(other(X), plain(X, state))
    np.testing.assert_equal(learned.quantize("int8")(X), plain.quantize("int8")(X, state))


def test_what_cannot_keep_it_refuses():
    with pytest.raises(ValueError, match="resets cannot be combined with initial_states"):
        twins()[0](X, resets=np.ones((6, 3), bool))
    learned = twins(count=3)[0]
    with pytest.raises(ValueError, match=r"state must be given for 2 sequences.*batch of 3"):
        learned(X[:, :2])
    with pytest.raises(ValueError, match="treats all sequences alike"):
        learned.stream(3)


def test_a_flipped_output(engine):
    plain, flipped = (mp.LSTM(4, 5, reverse=True, flip_output=flip, rng=0) for flip in (False, True))
    y, state, cells = plain(X, return_cells=True)
    np.testing.assert_equal(flipped(X, return_cells=True), (y[::-1], state, cells[::-1]))
    (got, _), tape = flipped.forward(X)
    assert_close(got, y[::-1], 1e-6)
    np.testing.assert_equal(
        tuple(flipped.backward(tape, DY)), tuple(plain.backward(plain.forward(X)[1], DY[::-1]))
    )
    y = plain(X[:, 0], offsets=[0, 2, 2, 6])[0]
    np.testing.assert_equal(flipped(X[:, 0], offsets=[0, 2, 2, 6])[0], y[[1, 0, 5, 4, 3, 2]])
    with pytest.raises(ValueError, match="flip_output needs reverse"):
        mp.GRU(4, 5, flip_output=True)
