from typing import Any

from torch import Tensor

def pool(x: Tensor, kind: str, windows: list[tuple[Any, ...]], round_up: bool) -> Tensor: ...
