from typing import Any

import numpy as np

from ..arrays import Array

def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...
