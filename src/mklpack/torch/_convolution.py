"""The swaps of 1-D convolutions."""

from ._swap import Swap

KINDS: tuple[type[Swap], ...] = ()
