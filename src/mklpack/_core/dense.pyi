from .._base.arrays import Array
from .backend import Engine
from .weight import Packed

def matmul(
    packed: Packed,
    a: Array,
    out: Array,
    *,
    accumulate: bool = ...,
    bias: Array | None = ...,
    activation: tuple[int, float, float] | None = ...,
    activated: Array | None = ...,
    flush: bool = ...,
) -> None: ...
def outer(engine: Engine, a: Array, b: Array, out: Array, *, flush: bool = ...) -> None: ...
def column_sums(engine: Engine, a: Array, out: Array, *, flush: bool = ...) -> None: ...
def try_matmul(
    packed: Packed,
    a: object,
    out: object,
    bias: Array | None = ...,
    activation: tuple[int, float, float] | None = ...,
) -> Array | None: ...
