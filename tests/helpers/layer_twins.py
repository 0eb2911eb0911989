"""An accelerated module beside a plain one, for layers that are not recurrent."""

import copy

import torch

from mklpack.torch import accelerate
from mklpack.torch._swaps.base import installed_swap


def twins(module, **settings):
    """An accelerated copy of a module, and the module, whose norms are first given values that show."""
    with torch.no_grad():
        for layer in module.modules():
            if "Norm" in type(layer).__name__ and not hasattr(layer, "dim"):
                for tensor in layer.state_dict().values():
                    if tensor.is_floating_point():
                        tensor.uniform_(0.5, 1.5)
    return accelerate(copy.deepcopy(module), **settings), module


def ran_on_engine(module):
    """Of its last call."""
    return installed_swap(module).ran_in is not None


def assert_same(found, right, tolerance=None):
    """The same strides, NaNs and infinities, and values that are close, relative to the largest."""
    if not isinstance(right, torch.Tensor):
        for pair in zip(found, right, strict=True):
            assert_same(*pair, tolerance)
        return
    assert found.shape == right.shape
    if right.numel():
        assert _strides(found) == _strides(right)
        if tolerance is None:
            tolerance = {torch.float64: 1e-9, torch.bfloat16: 1e-2}.get(found.dtype, 2e-5)
        scale = float(right.detach().double().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(
            found.double(), right.double(), rtol=0, atol=tolerance * scale, equal_nan=True
        )


def _strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
