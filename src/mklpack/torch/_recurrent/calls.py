"""What a recurrent call is given and returns, and PyTorch's dropout between its layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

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


def count_of(x: Tensor, call: Call) -> int:
    """How many sequences a call has."""
    if call.batch_sizes is not None:
        return int(call.batch_sizes[0])
    if x.dim() == (1 if call.cell else 2):
        return 1
    return x.shape[0 if call.cell or call.batch_first else 1]


def reorder(part: Any, indices: Tensor | None) -> Any:
    """Part of a state, with its sequences in another order."""
    return part if part is None or indices is None else part.index_select(1, indices)


def returned(results: Results, packed: PackedSequence | None) -> tuple[Any, Any]:
    """y and the state, as a module returns them."""
    y: Any
    y, h, c = results
    if packed is not None:
        y = PackedSequence(y, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices)
        h, c = reorder(h, packed.unsorted_indices), reorder(c, packed.unsorted_indices)
    return y, h if c is None else (h, c)


def draw_seed() -> Tensor:
    """From PyTorch's generator, so that `manual_seed` and checkpointing repeat the engine's masks."""
    return torch.randint(2**62, (), device="cpu")


def with_dropout(
    runs: Sequence[Callable[..., Results]],
    layers: Sequence[tuple[str, int]],
    share: float,
    weights: list[Tensor],
    x: Any,
    h: Tensor | None,
    c: Tensor | None,
    call: Call,
) -> Results:
    """Run a stack layer by layer with PyTorch's dropout between, which draws the masks that `nn.LSTM` would.

    `layers` has the design of each, and how many of the weights are its own. `runs` has what runs each.
    """
    starts = [[None] * len(layers) if part is None else part.chunk(len(layers)) for part in (h, c)]
    swapped = call.batch_first and x.dim() == 3
    hs, cs = [], []
    for index, (design, count) in enumerate(layers):
        if index and swapped:
            x = functional.dropout(x.transpose(0, 1), share).transpose(0, 1)
        elif index:
            x = functional.dropout(x, share)
        x, last_h, last_c = runs[index](design, weights[:count], x, starts[0][index], starts[1][index], call)
        weights = weights[count:]
        hs.append(last_h)
        if last_c is not None:
            cs.append(last_c)
    return x, torch.cat(hs), torch.cat(cs) if cs else None
