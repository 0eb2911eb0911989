"""Sizes that cannot be had, and memory that runs out part of the way, under a cap on the address space."""

import pytest
import workload
from workload import SANITIZED, run

pytestmark = pytest.mark.skipif(SANITIZED, reason="the sanitizer ends a process whose mappings are refused")

CAP = """
import contextlib, sys
import numpy as np
import mklpack as mp
import workload
from probes import peak_bytes, resident_bytes, room_for

backend = sys.argv[1]
mp.set_backend(backend)
mp.set_num_threads(2)
want = workload.results(backend)
"""

IMPOSSIBLE = [
    *(
        f"mp.{kind}(4, {size})"
        for kind in ("RNN", "LSTM", "GRU")
        for size in ("2**40", "2**62", "2**64", "2**15")
    ),
    "mp.GRU(2**40, 4)",
    "mp.GRU(4, 4, 2**40)",
    "mp.LSTM(4, 2**32, proj_size=2**31)",
    "mp.Linear(2**32, 2**32)",
    "mp.Linear(2**14, 2**14)",
    "mp.BatchNorm(2**40)",
    "mp.BatchNorm(2**30)",
    "mp.PackedWeight(vast(2**30, 2**30))",
    "mp.PackedWeight(vast(2**14, 2**14))",
    "mp.PackedWeight(vast(0, 2**58))",
    "mp.PackedWeight(vast(2**20, 0)).matmul(vast(2**20, 2**20))",
    "mp.PackedWeight(vast(0, 2**10)).matmul(vast(2**55, 0))",
    "gru(vast(2**40, 1, 4))",
    "gru(vast(1, 2**40, 4))",
    "gru(vast(0, 2**58, 4))",
    "gru(vast(2**20, 2**20, 4))",
    "gru(vast(2**40, 2, 4), lengths=[1, 2**40])",
    "gru(vast(2**40, 4), offsets=[0, 2**40])",
    "gru.forward(vast(2**40, 1, 4))",
    "gru.forward(vast(2**40, 2, 4), lengths=[1, 2**40])",
    "gru.stream(2**27)",
    "gru.stream(2**62)",
    "stream.run(vast(2**40, 1, 4))",
    "stream.select(np.broadcast_to(0, 2**40))",
    "mp.Linear(4, 4)(vast(2**40, 4))",
    "mp.Linear(1, 2**16).forward(np.zeros((2**16, 1)))",
    "mp.BatchNorm(4).forward(vast(2**40, 4))",
    "mp.tanh(vast(2**40))",
    "mp.softmax(vast(2**20, 2**20))",
]


@pytest.mark.parametrize("backend", workload.backends())
def test_impossible_sizes_raise_before_memory_is_used(backend):
    script = """
def vast(*shape):
    return np.broadcast_to(np.float32(1), shape)

gru = mp.GRU(4, 4)
stream = gru.stream()
peak = peak_bytes()
for call in sys.argv[2:]:
    with room_for(512), contextlib.suppress(MemoryError, ValueError):
        eval(call)
        print("accepted:", call)
    if peak_bytes() > peak + 30e6:
        print("used memory:", call)
        peak = peak_bytes()
assert not stream.state.any()
workload.assert_results(workload.results(backend), want)
"""
    assert run(CAP + script, backend, *IMPOSSIBLE) == ""


@pytest.mark.parametrize("backend", workload.backends())
def test_memory_that_runs_out_anywhere_gives_memory_error_or_the_right_answer(backend):
    script = """
layer, x = mp.LSTM(512, 256, 2, rng=0), np.ones((8, 32, 512), np.float32)
weights, y = layer.state_dict(), layer(x)[0]
halved = {name: array / 2 for name, array in weights.items()}

def train(layer):
    (y, _), tape = layer.forward(x)
    return layer.backward(tape, y).params

def attempt(megabytes):
    with contextlib.suppress(MemoryError):
        mp.tanh(np.broadcast_to(np.float32(0), 2**50))  # a refused request empties the cache of freed blocks
    with room_for(megabytes):
        layer.load_state_dict(halved)
        changed.append(True)
        return train(layer)

megabytes, failures = 0, 0
while True:
    changed = []
    try:
        got = attempt(megabytes)
        break
    except MemoryError:
        megabytes, failures = 1.2 * megabytes + 1, failures + 1
    if changed:
        layer.load_state_dict(weights)
    np.testing.assert_allclose(layer(x[:1])[0], y[:1], atol=1e-5)

fresh = mp.LSTM(512, 256, 2)
fresh.load_state_dict(halved)
workload.assert_results(got, train(fresh))
print(failures)
"""
    assert int(run(CAP + script, backend)) >= 3


def test_saving_copies_at_most_one_array_and_loading_may_fail_cleanly(tmp_path):
    script = """
path, layer = sys.argv[2], mp.Linear(2048, 2048, rng=0)
array = np.arange(2**22, dtype=np.float32).reshape(2048, 2048)  # 16 MB, as the layer is
mp.save(path, {"row": array[0]})  # for what it imports
with room_for(4):
    mp.save(path, {"layer": layer, "array": array})
    for call in lambda: mp.save(path, {"turned": array.T}), lambda: mp.load(path):
        try:
            call()
        except MemoryError:
            print("refused")
np.testing.assert_equal(mp.load(path)["layer"].state_dict(), layer.state_dict())
with room_for(20):
    mp.save(path, {"turned": array.T, "swapped": array.view(">f4")})
np.testing.assert_equal(mp.load(path), {"turned": array.T, "swapped": array.view(">f4")})
"""
    # With one arena, malloc has no address space in reserve.
    printed = run(CAP + script, "native", tmp_path / "file", MALLOC_ARENA_MAX="1")
    assert printed.split() == ["refused"] * 2


@pytest.mark.parametrize("backend", workload.backends())
def test_empty_cache_gives_back_what_closed_layers_held(backend):
    script = """
mp.empty_cache()
before = resident_bytes()
for layer in [mp.LSTM(512, 512) for _ in range(3)]:
    layer.close()
kept = resident_bytes() - before
mp.empty_cache()
print(kept, resident_bytes() - before)
workload.assert_results(workload.results(backend), want)
"""
    kept, left = map(int, run(CAP + script, backend).split())
    assert kept > 20_000 * 1024
    assert left < 4_000 * 1024
