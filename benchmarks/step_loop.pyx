# cython: language_level=3
"""The Cython side of cython_step.py."""

cimport mklpack.cython_api as mp

from time import perf_counter


def time_steps(layer, const float[::1] x, float[::1] y, Py_ssize_t steps):
    """The seconds that a new stream of one sequence takes for that many steps. y receives the last output."""
    cdef mp.Stream* stream = mp.stream_new(layer, 1)
    cdef const float* source = &x[0]
    cdef float* target = &y[0]
    cdef int status = mp.STATUS_OK
    start = perf_counter()
    with nogil:
        for _ in range(steps):
            status = status or mp.stream_step_f32(stream, source, x.shape[0], target, y.shape[0])
    seconds = perf_counter() - start
    mp.stream_free(stream)
    if status:
        raise ValueError(mp.status_message(status).decode())
    return seconds
