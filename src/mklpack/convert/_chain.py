"""A stack whose layers differ, which no one layer can hold."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from .._base.arrays import Array
from ..recurrent.base import Recurrent


class Chain(tuple[Recurrent, ...]):
    """A tuple of recurrent layers that is called as one, for a stack whose layers differ.

    Make one as you make any tuple: `Chain([first, second])`. `mklpack.save` takes it as it does a layer. To
    train, stream or quantise, use the layers in it: `Chain(layer.quantize("int16") for layer in chain)`.
    """

    __slots__ = ()

    def __call__(
        self, x: ArrayLike, state: Any = None, *, lengths: Any = None, resets: Any = None
    ) -> tuple[Array, tuple[Any, ...]]:
        """Run the layers in turn, for inference.

        Parameters
        ----------
        x : array_like
            The first layer's input: (T, N, I), or (N, T, I) if the layers are `batch_first`.
        state : tuple, optional
            The initial state of each layer.
        lengths, resets : array_like, optional
            Passed to every layer.

        Returns
        -------
        y : ndarray
            The last layer's output.
        state : tuple
            The final state of each layer.
        """
        starts = [None] * len(self) if state is None else state
        if not isinstance(starts, (tuple, list)):
            raise TypeError(f"state must be a tuple of the layers' states, got {type(state).__name__}")
        if len(starts) != len(self):
            raise ValueError(f"state must have an entry for each of {len(self)} layers, got {len(starts)}")
        y: Any = x
        finals = []
        for layer, start in zip(self, starts, strict=True):
            y, final = layer(y, start, lengths=lengths, resets=resets)
            finals.append(final)
        return y, tuple(finals)
