# What convolution.pxi gives to Python.

from typing import Any

from torch import Tensor

class ConvolutionOptions:
    layer: tuple[bool, int, int, int]
    def __init__(
        self,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        output_padding: Any = None,
        edges: tuple[Any, ...] | None = None,
    ) -> None: ...
    def rows_of(self, x: Any) -> int: ...

class PackedConvolution:
    def __init__(self, weight: Tensor, options: ConvolutionOptions, precision: str) -> None: ...

def convolve(
    x: Any,
    weight: Tensor | PackedConvolution,
    gains: Tensor | None,
    bias: Tensor | None,
    options: ConvolutionOptions,
    before: tuple[int, float, float] | None = None,
    after: tuple[int, float, float] | None = None,
    saves_more: bool = False,
) -> Tensor: ...
