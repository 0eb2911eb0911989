"""The one module that links MKL. It is imported on first use, and hands its table to the backend module."""

from cpython.pycapsule cimport PyCapsule_New

from .kernels cimport MklKernels


cdef extern from *:
    """extern const MklKernels mklpack_mkl_kernels;"""
    const MklKernels mklpack_mkl_kernels

cdef extern from "mkl.h" nogil:
    enum:
        CblasRowMajor, CblasNoTrans
    void cblas_sgemm_64(int, int, int, long long, long long, long long, float, const float*, long long,
                        const float*, long long, float, float*, long long)
    void mkl_get_version_string(char*, int)

kernels = PyCapsule_New(<void*>&mklpack_mkl_kernels, b"mklpack.MklKernels", NULL)


def version():
    cdef char text[256]
    mkl_get_version_string(text, sizeof(text))
    return text.decode().strip()


def plain_gemm(const float[:, ::1] a not None, const float[:, ::1] b not None, float[:, ::1] out not None):
    """out = a @ b with no packing and MKL's own threads: the benchmark's baseline."""
    cdef Py_ssize_t rows = a.shape[0], k = a.shape[1], m = b.shape[1]
    if b.shape[0] != k or out.shape[0] != rows or out.shape[1] != m or not rows * k * m:
        raise ValueError("a, b and out must be (rows, K), (K, M) and (rows, M), and not empty")
    with nogil:
        cblas_sgemm_64(CblasRowMajor, CblasNoTrans, CblasNoTrans, rows, m, k, 1, &a[0, 0], k, &b[0, 0], m, 0,
                       &out[0, 0], m)
