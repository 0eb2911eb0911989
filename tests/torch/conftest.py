"""Fixtures that look inside accelerated modules."""

import pytest
import torch

from mklpack._bindings.numpy import engine as core
from mklpack.torch._swaps.base import Swap


@pytest.fixture
def engine_only(monkeypatch):
    """Fails a test in which PyTorch answers a call to an accelerated recurrent module."""
    plain = Swap.plain

    def guarded(swap, *arguments):
        result = plain(swap, *arguments)
        assert not isinstance(swap.module(), (torch.nn.RNNBase, torch.nn.RNNCellBase)), (
            "PyTorch made the call"
        )
        return result

    monkeypatch.setattr(Swap, "plain", guarded)
    torch.manual_seed(0)


@pytest.fixture
def packs(monkeypatch):
    """The precision that was asked of each pack that frozen modules make during a test."""
    made, make = [], Swap._make_pack
    monkeypatch.setattr(
        Swap, "_make_pack", lambda swap, *rest: made.append(swap.precision) or make(swap, *rest)
    )
    return made


@pytest.fixture
def untuned_host():
    """Has the engine take the same Linears on every processor: all that it takes on any."""
    before = core.host_products_are_tuned()
    core.set_host_products_are_tuned(False)
    torch.manual_seed(0)
    yield
    core.set_host_products_are_tuned(before)
