from typing import Any

import numpy as np

from .._base.arrays import Array

def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...
