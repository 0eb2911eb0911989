"""The one module that links MKL. It is imported on first use, and hands its table to the engine."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_New


cdef extern from *:
    """#include "_engine/kernels/kernels.h"
    extern const MklKernels* const mklpack_mkl_kernels[2];"""
    const char mklpack_mkl_kernels

cdef extern from "mkl_service.h" nogil:
    void mkl_get_version_string(char*, int)

cdef extern from "mkl_cblas.h" nogil:
    enum:
        CblasRowMajor, CblasNoTrans
    void cblas_sgemm_64(int, int, int, long long, long long, long long, float, const float*, long long,
                        const float*, long long, float, float*, long long)

kernels = PyCapsule_New(<void*>&mklpack_mkl_kernels, b"mklpack.MklKernels", NULL)


def version():
    cdef char text[256]
    mkl_get_version_string(text, sizeof(text))
    return text.decode().strip()


cdef float* address_of(object array) except? NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef float* address = <float*>view.buf
    PyBuffer_Release(&view)
    return address


def plain_gemm(a, b, out):
    """out = a @ b, for float32 matrices, with no packing and MKL's own threads: the benchmark's baseline."""
    cdef Py_ssize_t rows = len(a), k = len(b), m = out.shape[1]
    cblas_sgemm_64(CblasRowMajor, CblasNoTrans, CblasNoTrans, rows, m, k, 1, address_of(a), k, address_of(b), m, 0,
                   address_of(out), m)
