from torch import Tensor

from ..numpy.engine import Backend

class PackedLinear:
    def __init__(self, backend: Backend, weights: list[Tensor]) -> None: ...
    def forward(self, x: Tensor) -> Tensor: ...
