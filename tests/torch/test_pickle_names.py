"""What the pickle of an accelerated model names. Stored data depends on all of it."""

import io
import pickle

import pytest
import torch
from torch import nn

import mklpack.torch
from mklpack.torch import _pickles
from mklpack.torch._swaps.base import Swap


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated:FutureWarning")
def test_it_names_one_function_and_the_classes_of_our_modules():
    layers = [
        nn.Sequential(nn.utils.weight_norm(nn.Conv1d(4, 4, 3)), nn.BatchNorm1d(4), nn.ELU()),
        nn.LSTM(4, 4),
        mklpack.torch.GRU(4, 4),
        mklpack.torch.Mamba2(4, 2, headdim=2),
    ]
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    with torch.no_grad():
        model = mklpack.torch.accelerate(nn.ModuleList(layers), precision="int16")
        assert str(Reader(io.BytesIO(pickle.dumps(model))).load()) == str(model)
    assert {name.removeprefix("mklpack.torch.") for name in names if name.startswith("mklpack")} == {
        "_pickles.rebuild",
        "_layers.GRU",
        "ssm._modules.Mamba2",
        "ssm._modules.GatedRMSNorm",
    }


def test_what_that_function_is_given_may_only_grow():
    makers = (
        "module, tripwire, weight norm, recurrent, cell, linear, inner convolution, convolution, "
        "transposed convolution, batch norm, instance norm, activation, padding, pooling, cross entropy, "
        "sequential, mixer, rms norm, gated rms norm, functional"
    )
    assert set(makers.split(", ")) <= _pickles.MAKERS.keys()
    assert {"frozen", "precision", "raw_input", "minds_raw", "path", "removed"} <= set(Swap.settings)
