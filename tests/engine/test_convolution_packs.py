"""What a packed convolution holds in memory."""

import pytest
from workload import run

GROWTH = """
import sys
import torch
from mklpack._bindings.torch.door import ConvolutionOptions, PackedConvolution
from probes import peak_bytes

torch.set_num_threads(1)
stride, transposed = int(sys.argv[1]), sys.argv[2] == "True"
options = ConvolutionOptions(stride, 0, 1, 1, *[0] * transposed)
weight = torch.ones(1024, 1024, 8)
before = peak_bytes()
packs = [PackedConvolution(weight, options, "float32", weight.nbytes) for _ in range(3)]
print((peak_bytes() - before) / len(packs) / weight.nbytes)
"""


@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (4, True)])
def test_a_pack_keeps_only_the_transformed_weights_that_it_has_room_for(stride, transposed):
    pytest.importorskip("torch")
    copies = float(run(GROWTH, stride, transposed))
    assert 1.5 < copies < 2.3  # with all its weights transformed, it would hold 2.75 or 3.5
