"""Overlapping calls on live weights share their packs, yet each answers from the weights as it finds them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from probes import signal_after_working
from torch import nn

from mklpack.torch import accelerate


@pytest.fixture
def gru():
    torch.manual_seed(0)
    return accelerate(nn.GRU(160, 160).requires_grad_(False))


def test_threads_get_the_bits_of_a_lone_call(best_engine, gru):
    x = torch.randn(40, 2, 160)
    alone = gru(x)[0]
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, alone) for y in pool.map(lambda _: gru(x)[0], range(24)))


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0"])
def test_one_changed_weight_is_seen_while_another_call_holds_a_pack(best_engine, gru, name):
    """A signal handler runs in the middle of the long call, so the overlap is certain."""
    x, answers = torch.randn(40, 2, 160), []

    def call_change_and_call():
        answers.append(gru(x)[0])
        getattr(gru, name).data[-1, -1] += 1
        answers.append(gru(x)[0])
        raise InterruptedError

    before, long = gru(x)[0], torch.ones(1, 1, 160).expand(200_000, 1, 160)
    with pytest.raises(InterruptedError), signal_after_working(0.15, call_change_and_call):
        gru(long)
    assert torch.equal(answers[0], before)
    assert torch.equal(answers[1], gru(x)[0])
    assert not torch.equal(answers[1], before)
