"""Build mklpack layers from the trained layers of PyTorch and Keras."""

from ._keras import from_keras
from ._torch import from_torch

__all__ = ["from_keras", "from_torch"]
