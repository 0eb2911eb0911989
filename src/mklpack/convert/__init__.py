"""Build mklpack layers from the trained layers of PyTorch and Keras."""

from ._chain import Chain
from ._keras import from_keras
from ._torch import from_torch

__all__ = ["Chain", "from_keras", "from_torch"]
