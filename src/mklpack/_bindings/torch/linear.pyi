from typing import Any

from torch import Tensor

_Activation = tuple[int, float, float] | None

def reason_to_leave_linear(
    x: Any, weight: Any, frozen: bool, precision: str | None, raw: bool | None, saves_more: bool
) -> str | None: ...
def linear_backward(
    dy: Tensor, x: Tensor | None, weight: Tensor | None, inputs: int, wants_bias: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]: ...

class LiveLinear:
    def forward(self, x: Tensor, weights: list[Tensor], activation: _Activation = None) -> Tensor: ...

class PackedLinear:
    def __init__(self, weights: list[Tensor], precision: str) -> None: ...
    def forward(self, x: Tensor, activation: _Activation = None) -> Tensor: ...
