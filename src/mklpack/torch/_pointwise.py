"""The swaps of activations and padding."""

from ._swap import Swap

KINDS: tuple[type[Swap], ...] = ()
