"""Arrays that touch an unreadable page."""

import mmap

import numpy as np
from probes import make_unreadable


class Guarded:
    """Makes arrays whose end, or whose start, lies against an unreadable page."""

    def __init__(self, side):
        self.side = side

    def empty(self, shape, dtype):
        page, size = mmap.PAGESIZE, int(np.prod(shape)) * np.dtype(dtype).itemsize
        inside = -(-size // page) * page
        block = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
        block[:] = 255  # NaN, so that reading what was never written shows too
        for start in 0, page + inside:
            make_unreadable(block.ctypes.data + start, page)
        start = page + (inside - size if self.side == "end" else 0)
        return block[start : start + size].view(dtype).reshape(shape)

    def __call__(self, array, dtype=None):
        result = self.empty(array.shape, dtype or array.dtype)
        result[...] = array
        return result
