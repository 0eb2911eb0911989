"""One pack for many threads and processes, while its weights change."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch_twins import agree, twins
from workload import run

from mklpack.torch._swaps.base import Swap
from mklpack.torch._swaps.packs import PackCache

X = torch.randn(1, 1, 128, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def held_pack(monkeypatch):
    """Holds the first pack back once it is made. Gives an event that says so, and one that lets it go."""
    made, go, make = threading.Event(), threading.Event(), Swap._make_pack

    def slow(*arguments):
        pack = make(*arguments)
        if not made.is_set():
            made.set()
            assert go.wait(60)
        return pack

    monkeypatch.setattr(Swap, "_make_pack", slow)
    yield made, go
    go.set()


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict({name: -value for name, value in m.state_dict().items()}),
    "one value through data": lambda m: m.weight_ih_l0.data[301, 77].fill_(9),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_pack_that_was_begun_before_a_change_is_not_kept(held_pack, change):
    made, go = held_pack
    ours, theirs = twins(nn.LSTM(128, 128), frozen=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ours, X)
        assert made.wait(60)
        change(ours), change(theirs)
        go.set()
    agree(ours(X), theirs(X))


def test_callers_who_arrive_together_wait_for_one_pack(packs, held_pack):
    made, go = held_pack
    ours, theirs = twins(nn.LSTM(128, 128), frozen=True)
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(ours, X) for _ in range(8)]
        assert made.wait(60)
        threading.Timer(0.1, go.set).start()
    for call in calls:
        agree(call.result(), theirs(X))
    assert len(packs) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_pack_makes_its_own(held_pack):
    made, go = held_pack
    ours, theirs = twins(nn.GRU(128, 8), frozen=True)
    want = theirs(X)[0].detach().numpy()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ours, X)
        assert made.wait(60)
        if not (child := os.fork()):
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                status = int(abs(ours(X)[0].detach().numpy() - want).max() > 1e-5)
            finally:
                os._exit(status)
        go.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_pack_that_fails_leaves_the_cache_usable():
    cache, source = PackCache(), torch.arange(5)
    with pytest.raises(ZeroDivisionError):
        cache.get([source], None, 1, lambda *_: 1 / 0)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(cache.get, [source], None, 1, lambda sources, _: sources[0].sum()).result(60) == 10


PEAK = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import torch
from mklpack.torch import accelerate
from probes import peak_bytes

torch.set_num_threads(1)
model = accelerate(torch.nn.GRU(768, 768, 3), frozen=sys.argv[1] == "frozen")
x, together = torch.randn(16, 4, 768), threading.Barrier(8)
before = peak_bytes()

@torch.no_grad()
def call(_):
    together.wait()
    model(x), model(x)

with ThreadPoolExecutor(8) as pool:
    list(pool.map(call, range(8)))
grown = peak_bytes() - before
print(grown / sum(4 * parameter.numel() for parameter in model.parameters()))
"""


@pytest.mark.parametrize("setting", ["default", "frozen"])
def test_eight_callers_add_less_than_two_copies_of_the_weights(setting):
    assert float(run(PEAK, setting)) < 2
