"""A matrix packed once for many products."""

import math
from typing import Any

from numpy.typing import ArrayLike

from ._base import backends, checks
from ._base.arrays import Array, DType, as_real, check_shape, compute_into, contiguous, copy_of, natural_dtype
from ._base.closing import Closeable
from ._bindings.numpy.engine import PackedMatrix


class PackedWeight(Closeable[PackedMatrix]):
    """A matrix that is packed once, for many products `a @ w`.

    A product first copies its right-hand side into the order in which its kernel reads. When `a` has few
    rows, that copy is a large share of the work, and packing does it only once. Threads may share the result.

    Parameters
    ----------
    b : array_like
        (K, M), or (M, K) with `transpose`. It is copied. Float64 stays float64, and other real types become
        float32.
    transpose : bool
        Whether `b` is (M, K), as the weight of a `Linear` is.
    backend : {"native", "mkl"}, optional
        The default is `get_backend()`.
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
        """The type of the matrix and of its products: float32 or float64."""
        return self._dtype

    @property
    def backend(self) -> str:
        """The backend that the matrix is packed for: `"native"` or `"mkl"`."""
        return self._backend

    @property
    def nbytes(self) -> int:
        """The size of the packed buffer. MKL asks for megabytes that it never touches; they count here."""
        return self._current().nbytes

    def matmul(self, a: ArrayLike, *, out: Array | None = None, accumulate: bool = False) -> Array:
        """Multiply `a` by the matrix, as `a @ w` does.

        Parameters
        ----------
        a : array_like
            (..., K), with any number of rows.
        out : ndarray, optional
            Receives the result. It must be writable, with the result's shape and dtype, and may overlap `a`.
        accumulate : bool
            Whether to add the product to `out`.

        Returns
        -------
        ndarray
            (..., M), in the matrix's dtype.
        """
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
        """Replace the matrix's values.

        Parameters
        ----------
        b : array_like
            Shaped as it was for the constructor: (K, M), or (M, K) with `transpose`.
        """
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
