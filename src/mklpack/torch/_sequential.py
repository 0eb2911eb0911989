"""The swaps of nn.Sequential, which runs neighbouring layers as one."""

from ._swap import Swap

KINDS: tuple[type[Swap], ...] = ()
