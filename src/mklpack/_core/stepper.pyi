from typing import Any

from numpy.typing import ArrayLike

from .._base.arrays import Array

class Stepper:
    weights: Any
    h: Array
    c: Array | None
    def __init__(self, weights: object, inputs: int, h: Array, c: Array | None) -> None: ...

class StreamBase:
    _layer: Any
    _stepper: Stepper
    def _step(self, x: Array, y: Array, rows: Array | None) -> None: ...
    def step(self, x: ArrayLike, out: Array | None = None, *, rows: ArrayLike | None = None) -> Array: ...

class Use:
    def __init__(self, stream: StreamBase) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
