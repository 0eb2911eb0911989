from collections.abc import Mapping, Sequence

from .._base.arrays import Array
from .schedule import Schedule
from .sweep import Direction

def run(
    directions: tuple[Direction, ...],
    schedule: Schedule,
    x: Array | None,
    y: Array | None,
    h: Array,
    c: Array | None,
    first_state: int,
    cells: Array | None = ...,
    tapes: Sequence[Mapping[str, Array]] | None = ...,
) -> None: ...
