from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._base.arrays import Array

_Code = tuple[int, float, float]

NATIVE: int
MKL: int
PLAIN: int
LOGARITHM: int
FROM_OUTPUT: int
PRECISIONS: dict[str, int]
ACTIVATIONS: dict[str, int]
PARAMETERS: tuple[str, ...]

def instruction_sets() -> list[str]: ...
def set_instruction_set(name: str) -> None: ...
def get_instruction_set() -> str: ...
def install_mkl(capsule: object) -> None: ...
def set_default_backend(which: int) -> None: ...
def fma_peak(iterations: int) -> float: ...
def set_thread_count(count: int) -> None: ...
def get_thread_count() -> int: ...
def allow_processor(number: int) -> None: ...
def empty_cache() -> None:
    """Give back to the system the freed memory that mklpack keeps for reuse, which is at most 256 MB."""

def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...

class Edit:
    def __init__(self, layer: Any, open_edits: dict[int, Any]) -> None: ...
    def __enter__(self) -> dict[str, Array]: ...
    def __exit__(self, *exception: object) -> None: ...

def is_being_edited(open_edits: dict[int, Any], process: int) -> bool: ...

class Backend:
    def __init__(self, which: int, itemsize: int, precision: int = ...) -> None: ...

def choose_precision(
    kind: str,
    asked: str,
    inputs: int,
    outputs: int,
    *,
    raw: bool = ...,
    even_if_slower: bool = ...,
    window: tuple[int, int, int, bool] | None = ...,
) -> tuple[str, str | None]: ...
def reason_to_leave(
    host: str,
    kind: str,
    *,
    precision: str = ...,
    live: bool = ...,
    training: bool = ...,
    saves_more: bool = ...,
    rows: int = ...,
    inputs: int = ...,
    outputs: int = ...,
    taps: int = ...,
    stride: int = ...,
    dilation: int = ...,
    groups: int = ...,
    transposed: bool = ...,
) -> str | None: ...
def set_host_products_are_tuned(tuned: bool) -> bool: ...
def host_products_are_tuned() -> bool: ...

class PackedMatrix:
    values: Array
    def __init__(self, backend: Backend, values: Array, transposed: bool) -> None: ...
    @property
    def nbytes(self) -> int: ...
    def forward(
        self,
        x: Array,
        y: Array,
        bias: Array | None = ...,
        activation: _Code | None = ...,
        *,
        z: Array | None = ...,
        accumulate: bool = ...,
    ) -> None: ...
    def try_forward(
        self, x: object, out: object, bias: Array | None = ..., activation: _Code | None = ...
    ) -> Array | None: ...
    def backward(
        self,
        x: Array,
        z: Array | None,
        activation: _Code | None,
        dy: Array,
        dx: Array | None,
        dweight: Array | None,
        dbias: Array | None,
    ) -> None: ...

def try_activation(on_mkl: bool, code: _Code, x: object, dy: object, out: object) -> Array | None: ...
def try_from_output(on_mkl: bool, code: _Code, y: object, dy: object, out: object) -> Array | None: ...
def try_softmax(on_mkl: bool, code: tuple[int, int], x: object, dy: object, out: object) -> Array | None: ...

class RunningStatistics:
    mean: Array
    var: Array
    batches: Array
    def __init__(self, mean: Array, var: Array, batches: Array) -> None: ...
    def copies(self) -> list[Array]: ...

class BatchNormPass:
    def __init__(
        self,
        backend: Backend,
        shape: tuple[int, int, int],
        eps: float,
        weight: Array | None,
        bias: Array | None,
        activation: _Code,
        running: RunningStatistics | None,
    ) -> None: ...
    def statistic(self, which: int) -> Array: ...
    def forward(self, x: Array, y: Array, copy: Array | None = ...) -> None: ...
    def backward(
        self, x: Array, dy: Array, dx: Array | None, dweight: Array | None, dbias: Array | None
    ) -> None: ...
    def update(self, running: RunningStatistics, momentum: float | None, unbiased: bool) -> None: ...

class RecurrentStack:
    def __init__(
        self,
        backend: Backend,
        first_input: Backend,
        *,
        kind: bytes,
        inputs: int,
        hidden: int,
        layers: int,
        bidirectional: bool,
        reverse: bool,
        bias: bool,
        layer_norm: bool,
        clip: float,
        candidate: _Code,
        gate: _Code | None = ...,
        output: _Code | None = ...,
        projection: int = ...,
        peepholes: bool = ...,
        reset_first: bool = ...,
    ) -> None: ...
    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    @property
    def cells(self) -> int: ...
    def shapes(self, layer: int) -> dict[str, tuple[int, ...]]: ...
    def outline(
        self, count: int, steps: int, training: bool, threads: int, cache_bytes: int
    ) -> tuple[int, float, int]: ...

class PackedStack:
    stack: RecurrentStack
    arrays: tuple[Array, ...]
    def __init__(self, stack: RecurrentStack, arrays: tuple[Array, ...]) -> None: ...

class ArrayLayout:
    def __init__(
        self,
        count: int,
        steps: int,
        step_axis: int,
        sequence_axis: int,
        lengths: Array | None = ...,
        starts: Array | None = ...,
    ) -> None: ...

class EngineTape: ...

def forward(
    weights: PackedStack,
    layout: ArrayLayout,
    x: Array,
    y: Array,
    h: Array,
    cell: Array | None,
    resets: Array | None,
    cells: Array | None = ...,
    training: bool = ...,
    dropout: float = ...,
    recurrent_dropout: float = ...,
    seed: int = ...,
) -> EngineTape: ...
def backward(
    weights: PackedStack,
    record: EngineTape,
    layout: ArrayLayout,
    dy: Array | None,
    dx: Array | None,
    dh: Array,
    dcell: Array | None,
    parameters: tuple[Array, ...] | None,
) -> None: ...

class StreamBase:
    _layer: Any
    @property
    def batch(self) -> int:
        """N, the number of sequences."""
    def _open(self, layer: Any, batch: int) -> None: ...
    def _step(self, weights: PackedStack, x: Array, y: Array, index: Array | None) -> None: ...
    def _run(
        self,
        weights: PackedStack,
        layout: ArrayLayout,
        x: Array,
        y: Array,
        resets: Array | None,
        index: Array | None,
    ) -> None: ...
    def _read(self, h: Array, cell: Array | None) -> None: ...
    def _write(self, index: Array | None, h: Array, cell: Array | None) -> None: ...
    def _select(self, index: Array) -> None: ...
    def step(self, x: ArrayLike, out: Array | None = None, *, rows: ArrayLike | None = None) -> Array:
        """Advance by one step.

        Parameters
        ----------
        x : array_like
            (N, I), or (I,) for one sequence.
        out : ndarray, optional
            Receives the result. It must be writable, and have the result's exact shape and dtype.
        rows : array_like, optional
            The sequences that advance, as distinct indices or as a boolean mask of N entries. `x` and the
            result then hold only those, in that order.

        Returns
        -------
        ndarray
            The last layer's output: (N, P), or (P,) if `x` is (I,).
        """
    def run(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        rows: ArrayLike | None = None,
        resets: ArrayLike | None = None,
    ) -> Array:
        """Advance by a chunk of steps.

        Parameters
        ----------
        x : array_like
            (T, N, I), or (N, T, I) if the layer is `batch_first`, or (T, I) for one sequence.
        lengths : array_like, optional
            N integers from 0 to T: the steps by which each sequence advances.
        rows : array_like, optional
            The sequences that advance, as for `step`. The other arguments and the result hold only those.
        resets : array_like, optional
            Booleans, shaped as `x` without I. Where one is true, the state is zero before that step.

        Returns
        -------
        ndarray
            The last layer's output, laid out as `x` with P features.
        """
    def reset(self, rows: ArrayLike | None = None, state: Any = None) -> None:
        """Start some or all of the sequences afresh.

        Parameters
        ----------
        rows : array_like, optional
            The sequences to reset, as indices or as a boolean mask of N entries. The default is all.
        state : array_like or tuple, optional
            `h`, or `(h, c)` for an LSTM, each (L, number of rows, size). The default is the layer's initial
            state, which is zeros unless it is learned.
        """
    def select(self, rows: ArrayLike) -> None:
        """Reorder, repeat or drop sequences, as a beam search does.

        Parameters
        ----------
        rows : array_like
            The sequences to keep, as indices or as a boolean mask of N entries. Their number becomes N.
        """

class InUse:
    def __init__(self, owner: StreamBase, replaces_all: bool = ...) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
