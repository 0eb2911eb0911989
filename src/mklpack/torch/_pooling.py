"""The swaps of pooling."""

from ._swap import Swap

KINDS: tuple[type[Swap], ...] = ()
