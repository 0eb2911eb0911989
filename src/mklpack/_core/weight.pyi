from .._base.arrays import Array
from .backend import Engine

class Packed:
    def __init__(self, engine: Engine, b: Array, transposed: bool, gates: int = ...) -> None: ...
    @property
    def nbytes(self) -> int: ...
