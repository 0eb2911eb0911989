"""The swaps of batch norm and the other norms."""

from ._swap import Swap

KINDS: tuple[type[Swap], ...] = ()
