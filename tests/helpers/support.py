"""Assertions that many tests share."""

import numpy as np


def assert_close(got, want, tol):
    """The same shape, and an error of at most tol relative to max(1, the largest wanted value)."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape, f"shape {got.shape}, wanted {want.shape}"
    error = np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1)
    assert error <= tol, f"relative error {error:.3g} exceeds {tol:.3g}"


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved
