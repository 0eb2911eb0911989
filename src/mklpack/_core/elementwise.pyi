from .._base.arrays import Array
from .backend import Engine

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
def activation_gradient(engine: Engine, code: tuple[int, float, float], x: Array, dy: Array) -> Array: ...
