"""Four threads call one object while a fifth changes or closes it: each answer is from one set of weights."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hostile import values

import mklpack as mp

CALLERS, SETS, CHANGES = 4, 3, 12
X = values((4, 6, 48))


def train(layer, **options):
    result, tape = layer.forward(X, **options)
    y = result[0] if isinstance(result, tuple) else result
    g = layer.backward(tape, y)
    return np.concatenate([array.ravel() for array in (y, g.input, *g.params.values())])


def lstm():
    return mp.LSTM(48, 40, 2, bidirectional=True)


# What to make, and what each caller does with it.
USES = {
    "inference": (lstm, lambda layer: layer(X)[0]),
    "training": (lstm, train),
    "step": (lambda: mp.GRU(48, 40, 3), lambda layer: layer.stream(6).step(X[0])),
    "chunk": (lambda: mp.GRU(48, 40, 3), lambda layer: layer.stream(6).run(X)),
    "Linear": (lambda: mp.Linear(48, 900, activation="tanh"), train),
    "BatchNorm": (lambda: mp.BatchNorm(48, axis=-1), lambda layer: train(layer, use_global_stats=True)),
    "state_dict": (lstm, lambda layer: np.concatenate([a.ravel() for a in layer.state_dict().values()])),
    "PackedWeight": (lambda: mp.PackedWeight(np.ones((48, 900), np.float32)), lambda weight: X @ weight),
}


@pytest.fixture(autouse=True)
def switch_often():
    interval, count = sys.getswitchinterval(), mp.get_num_threads()
    sys.setswitchinterval(1e-5)
    mp.set_num_threads(2)
    yield
    sys.setswitchinterval(interval)
    mp.set_num_threads(count)


def install(owner, seed, *, by_edit=False):
    """Replaces every array by that of one set."""
    if isinstance(owner, mp.PackedWeight):
        owner.repack(values(owner.shape, seed))
        return
    arrays = {name: values(array.shape, seed) / 4 for name, array in owner.state_dict().items()}
    if isinstance(owner, mp.BatchNorm):
        arrays |= {"running_var": arrays["running_var"] + 1, "num_batches_tracked": np.array(seed)}
    if not by_edit:
        owner.load_state_dict(arrays)
        return
    with owner.edit() as p:
        for name, array in arrays.items():
            p[name][...] = array


@pytest.mark.parametrize(("make", "use"), USES.values(), ids=USES)
def test_four_callers_and_an_editor_who_then_closes(engine, make, use):
    owner, answers = make(), []
    for seed in range(SETS):
        install(owner, seed)
        answers.append(use(owner))
    seen = [threading.Event() for _ in answers]

    def call_until_closed():
        while True:
            try:
                got = use(owner)
            except ValueError as error:
                assert "closed" in str(error)
                return
            (match,) = (i for i, a in enumerate(answers) if np.abs(got - a).max() <= 1e-4 * np.abs(a).max())
            seen[match].set()

    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(call_until_closed) for _ in range(CALLERS)]
        try:
            for change, seed in zip(range(CHANGES), itertools.cycle(range(SETS))):
                seen[seed].clear()
                install(owner, seed, by_edit=change % 2)
                while not seen[seed].wait(0.1) and not any(caller.done() for caller in callers):
                    pass
            ended_early = any(caller.done() for caller in callers)
        finally:
            owner.close()
        for caller in callers:
            caller.result()
    assert not ended_early


def test_no_editor_revives_a_layer_that_is_being_closed():
    def load_until_closed(layer, arrays, started):
        with pytest.raises(ValueError, match="closed"):
            while True:
                started.set()
                layer.load_state_dict(arrays)

    with ThreadPoolExecutor(1) as pool:
        for _ in range(100):
            layer, started = mp.Linear(2, 2), threading.Event()
            editor = pool.submit(load_until_closed, layer, layer.state_dict(), started)
            started.wait()
            layer.close()
            editor.result()
            assert layer.closed


def test_edits_from_many_threads_are_refused_or_counted_but_never_lost():
    layer = mp.Linear(2, 2)
    layer.load_state_dict({"bias": np.zeros(2)}, strict=False)

    def add_one(_):
        try:
            with layer.edit() as p:
                p["bias"] += 1
        except RuntimeError:
            return 0
        return 1

    with ThreadPoolExecutor(CALLERS) as pool:
        accepted = sum(pool.map(add_one, range(400)))
    assert layer.state_dict()["bias"].tolist() == [accepted] * 2
    assert accepted
