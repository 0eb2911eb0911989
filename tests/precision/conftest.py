"""These tests make many small calls, for which threads only wait on each other."""

import pytest
import torch

from mklpack.onnx import _profile, _tune


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    options_for, before = _profile.options_for, torch.get_num_threads()
    for module in _profile, _tune:
        monkeypatch.setattr(module, "options_for", lambda threads=0: options_for(1))
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
