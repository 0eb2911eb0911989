"""What a packed convolution holds in memory."""

import subprocess
import sys

import pytest

GROWTH = """
import resource, sys
import torch
from mklpack._bindings.torch.door import ConvolutionOptions, PackedConvolution

torch.set_num_threads(1)
stride, transposed = int(sys.argv[1]), sys.argv[2] == "True"
options = ConvolutionOptions(stride, 0, 1, 1, *[0] * transposed)
weight = torch.ones(1024, 1024, 8)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
packs = [PackedConvolution(weight, options, "float32", weight.nbytes) for _ in range(3)]
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / len(packs) / weight.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is in other units")
@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (4, True)])
def test_a_pack_keeps_only_the_transformed_weights_that_it_has_room_for(stride, transposed):
    pytest.importorskip("torch")
    command = [sys.executable, "-c", GROWTH, str(stride), str(transposed)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert float(result.stdout) < 2.3  # with all its weights transformed, it would hold 2.75 or 3.5
