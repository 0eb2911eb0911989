"""These tests make many small calls, for which threads only wait on each other."""

import pytest
import torch

from mklpack.onnx._tuning import profiling, tune


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    options_for, before = profiling.options_for, torch.get_num_threads()
    for module in profiling, tune:
        monkeypatch.setattr(module, "options_for", lambda threads=0: options_for(1))
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
