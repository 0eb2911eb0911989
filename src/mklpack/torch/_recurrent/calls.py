"""What a recurrent call is given, apart from its weights, input and state."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

# y, h and c. A cell has no y, and only an LSTM has c.
Results = tuple[Tensor | None, Tensor, Tensor | None]


class Call(NamedTuple):
    """x is (T, N, I) unless one of the first three says otherwise. One sequence alone may lack N."""

    batch_first: bool = False
    cell: bool = False  # x has no T, and a state no axis of layers
    batch_sizes: Tensor | None = None  # x is the data of a PackedSequence, and states are in its sorted order
    lengths: Tensor | None = None  # (N), int64
    resets: Tensor | None = None  # booleans, shaped as x without I
    recurrent_dropout: float = 0.0
    seed: int = 0  # of its masks


CELL, TIME_FIRST, BATCH_FIRST = Call(cell=True), Call(), Call(batch_first=True)
