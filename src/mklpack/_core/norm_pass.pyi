from .._base.arrays import Array
from .backend import Engine

class Running:
    mean: Array
    var: Array
    batches: Array
    def __init__(self, mean: Array, var: Array, batches: Array) -> None: ...
    def copies(self) -> list[Array]: ...

class Pass:
    def __init__(
        self,
        engine: Engine,
        shape: tuple[int, int, int],
        eps: float,
        weight: Array | None,
        bias: Array | None,
        activation: tuple[int, float, float],
        running: Running | None,
    ) -> None: ...
    def statistic(self, which: int) -> Array: ...
    def forward(self, x: Array, y: Array, copy: Array | None = ...) -> None: ...
    def backward(
        self, x: Array, dy: Array, dx: Array | None, dweight: Array | None, dbias: Array | None
    ) -> None: ...
    def update(self, running: Running, momentum: float | None, unbiased: bool) -> None: ...
