from collections.abc import Sequence

from .._base.arrays import Array
from .weight import Packed

class Direction:
    def __init__(
        self,
        *,
        cell: str,
        hidden: int,
        outputs: int,
        activations: Sequence[tuple[int, float, float]],
        clip: float,
        reverse: bool,
        gradient: bool,
        input: Packed | None,
        stages: tuple[Packed, ...],
        bias: Array | None,
        candidate_bias: Array | None,
        peephole: Array | None,
    ) -> None: ...
