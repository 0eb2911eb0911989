from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..numpy.engine import RecurrentStack

# The stubs of each operator lie beside its .pxi file.
from .convolution import *  # noqa: F403
from .layouts import *  # noqa: F403
from .linear import *  # noqa: F403
from .norm import *  # noqa: F403
from .pointwise import *  # noqa: F403
from .pooling import *  # noqa: F403
from .refusals import *  # noqa: F403
from .scan import *  # noqa: F403
from .strides import has_channels_last as has_channels_last

Call = tuple[Any, ...]
Results = tuple[Tensor | None, Tensor, Tensor | None]

def find_threads(library: str) -> None: ...
def dtype_of(tensor: Any) -> torch.dtype: ...
def need_gradient(weights: list[Tensor], *others: Tensor | None) -> bool: ...
def stored_weights(module: Any, names: Sequence[str]) -> list[Any] | None: ...
def are_same(first: list[Any], second: Sequence[Any]) -> bool: ...
def are_parameters(tensors: list[Any]) -> bool: ...
def is_usual_call(
    module: Any, methods: list[tuple[str, Any]], probes: tuple[Callable[[], Any], ...]
) -> bool: ...
def call_swap(swap: Any, *arguments: Any) -> Any: ...
def compute_or_leave(swap: Any, module: Any, arguments: tuple[Any, ...]) -> Any: ...
def packed_for_swap(
    swap: Any, sources: list[Tensor], rows: int, key: Any = None, folded: bool = False
) -> Any: ...
def parts_of(state: Any, has_c: bool) -> tuple[Any, Any]: ...
def count_of(tensor: Any) -> int: ...
def rows_of(tensor: Any) -> int: ...
def use_dlpack(wanted: bool) -> bool: ...

class Derived:
    def __init__(self, function: Callable[..., Any], names: tuple[str, ...]) -> None: ...
    def of(self, module: Any) -> Any: ...

class Fingerprint:
    values: tuple[Any, ...]

class PackEntry:
    pack: Any
    key: Any
    fingerprints: list[Fingerprint]
    lines: int
    def __init__(self, sources: list[Tensor], key: Any) -> None: ...
    def is_current(self, sources: list[Tensor]) -> bool: ...

class PackCheck:
    entry: PackEntry | None
    suspect_calls: int
    calls: int
    def get(
        self, sources: list[Tensor], key: Any, rows: int, make: Callable[[list[Tensor], Any], Any]
    ) -> Any: ...

class StackTape:
    @property
    def runner(self) -> StackRunner: ...

class BoundStack:
    def forward(self, x: Tensor, h: Tensor | None, cell: Tensor | None, call: Call) -> Results: ...

class StackRunner:
    def __init__(self, stack: RecurrentStack, dtype: torch.dtype, shapes: list[tuple[int, ...]]) -> None: ...
    def check(
        self, weights: list[Tensor], x: Tensor, h: Tensor | None, cell: Tensor | None, call: Call
    ) -> None: ...
    def pack(self, weights: list[Tensor]) -> BoundStack: ...
    def forward(
        self, weights: list[Tensor], x: Tensor, h: Tensor | None, cell: Tensor | None, call: Call
    ) -> Results: ...
    def record(
        self, weights: list[Tensor], x: Tensor, h: Tensor | None, cell: Tensor | None, call: Call
    ) -> tuple[Results, StackTape]: ...
    def backward(
        self,
        tape: StackTape,
        weights: list[Tensor],
        upstream: Sequence[Tensor | None],
        needed: Sequence[bool],
    ) -> list[Tensor | None]: ...
