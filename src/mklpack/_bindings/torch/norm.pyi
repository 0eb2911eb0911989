from collections.abc import Sequence

from torch import Tensor

_Activation = tuple[int, float, float] | None

class BatchNormCall:
    def __init__(self, x: Tensor, of_batch: bool, eps: float) -> None: ...
    @property
    def of_batch(self) -> bool: ...
    @property
    def eps(self) -> float: ...
    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None,
        var: Tensor | None,
        momentum: float,
        activation: _Activation = None,
        in_place: bool = False,
    ) -> Tensor: ...
    def backward(
        self, dy: Tensor, x: Tensor, weight: Tensor | None, needed: Sequence[bool]
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]: ...

def instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, activation: _Activation, in_place: bool
) -> Tensor: ...
