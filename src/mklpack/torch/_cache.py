"""Pickles from version 0.1 name this module."""

from __future__ import annotations


class LayerCache:
    """All that such a pickle holds of how its module was accelerated."""

    precision = None

    def __init__(self, frozen: bool) -> None:
        self.frozen = frozen
