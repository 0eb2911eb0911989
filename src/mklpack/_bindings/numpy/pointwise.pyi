from ..._base.arrays import Array
from .engine import Backend

PLAIN: int
LOGARITHM: int
FROM_OUTPUT: int

def try_activation(
    on_mkl: bool, code: tuple[int, float, float], x: object, dy: object, out: object
) -> Array | None: ...
def try_from_output(
    on_mkl: bool, code: tuple[int, float, float], y: object, dy: object, out: object
) -> Array | None: ...
def try_softmax(on_mkl: bool, code: tuple[int, int], x: object, dy: object, out: object) -> Array | None: ...
def activation_gradient(backend: Backend, code: tuple[int, float, float], x: Array, dy: Array) -> Array: ...

class Running:
    mean: Array
    var: Array
    batches: Array
    def __init__(self, mean: Array, var: Array, batches: Array) -> None: ...
    def copies(self) -> list[Array]: ...

class Pass:
    def __init__(
        self,
        backend: Backend,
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
