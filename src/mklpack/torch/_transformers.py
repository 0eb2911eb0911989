"""The swaps of the state-space layers of transformers."""

from ._swap import Swap

KINDS: tuple[type[Swap], ...] = ()
