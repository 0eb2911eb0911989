"""A matrix packed once for many products."""

import math
from typing import Any

from numpy.typing import ArrayLike

from ._base import backends, checks
from ._base.arrays import Array, DType, as_real, check_shape, compute_into, contiguous, copy_of, natural_dtype
from ._base.closing import Closeable
from ._bindings.numpy.engine import PackedMatrix


class PackedWeight(Closeable[PackedMatrix]):
    """The right-hand side of `a @ b`, laid out for the processor.

    `b` is (K, M), or (M, K) with `transpose`. It is copied.
    float64 stays float64; any other real type is float32.
    """

    __array_ufunc__ = None  # makes NumPy leave `a @ w` to __rmatmul__

    def __init__(self, b: ArrayLike, *, transpose: bool = False, backend: str | None = None) -> None:
        self._require_new()
        b = as_real("b", b)
        if b.ndim != 2:
            raise ValueError(f"b must have two axes, got shape {b.shape}")
        with self._setting_up():
            self._transpose = checks.flag("transpose", transpose)
            self._backend = backends.resolve(backend)
            self._dtype = natural_dtype(b)
            self._shape: tuple[int, int] = b.T.shape if transpose else b.shape
            self._weights = self._pack(b)

    def _pack(self, b: Array) -> PackedMatrix:
        checks.fits_memory("b", 2 * b.size * self._dtype.itemsize)
        backend = backends.find(self._backend, self._dtype)
        return PackedMatrix(backend, copy_of(b, self._dtype), self._transpose)

    @property
    def shape(self) -> tuple[int, int]:
        """(K, M), with or without `transpose`."""
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def nbytes(self) -> int:
        """The size of the packed buffer. MKL asks for megabytes that it never touches; they count here."""
        return self._current().nbytes

    def matmul(self, a: ArrayLike, *, out: Array | None = None, accumulate: bool = False) -> Array:
        """(..., K) to (..., M). With `accumulate`, the product is added to `out`."""
        packed = self._current()
        if accumulate is False and (product := packed.try_forward(a, out)) is not None:
            return product
        k, m = self._shape
        a = as_real("a", a)
        if a.shape[-1:] != (k,):
            raise ValueError(f"a must have shape (..., {k}), got {a.shape}")
        if checks.flag("accumulate", accumulate) and out is None:
            raise ValueError("accumulate needs out, the array to add to")
        rows = math.prod(a.shape[:-1])
        left = contiguous(a, self._dtype).reshape(rows, k)

        def compute(target: Array) -> None:
            packed.forward(left, target.reshape(rows, m), accumulate=accumulate)

        return compute_into(out, (*a.shape[:-1], m), self._dtype, (left,), compute, reads_out=accumulate)

    def __rmatmul__(self, a: ArrayLike) -> Array:
        return self.matmul(a)

    def repack(self, b: ArrayLike) -> None:
        """Replaces the matrix with another of the same shape, laid out as the first was."""
        self._replace(self._pack(check_shape("b", as_real("b", b), self._current().values.shape)))

    def __getstate__(self) -> dict[str, Any]:
        return {
            "b": self._current().values.copy(),
            "transpose": self._transpose,
            "backend": self._backend,
            "attributes": self._user_attributes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        backend = backends.surviving(state["backend"])
        PackedWeight.__init__(self, state["b"], transpose=state["transpose"], backend=backend)
        self._set_user_attributes(state.get("attributes", {}))

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self._shape}, dtype={self._dtype}, backend={self._backend!r})"
