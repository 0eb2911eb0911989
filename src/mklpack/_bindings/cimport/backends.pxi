# From a BACKEND_ constant to kernels, without the GIL.

cdef enum:
    UNAVAILABLE = -1
    NOT_ASKED = -2

# Whether MKL can be had. Only Python can find that out, and it never changes, so it is asked once.
cdef int mkl = NOT_ASKED


cdef int ask_python() noexcept with gil:
    cdef int backend = BACKEND_MKL
    try:
        backends.load_mkl()
    except RuntimeError:
        backend = UNAVAILABLE
    atomic_store(&mkl, backend, RELEASE)
    return backend


cdef int backend_resolve(int backend) noexcept nogil:
    if backend == BACKEND_DEFAULT:
        return BACKEND_MKL if engine.default_backend() == core.MP_MKL else BACKEND_NATIVE
    if backend != BACKEND_MKL:
        return backend if backend == BACKEND_NATIVE else UNAVAILABLE
    if atomic_load(&mkl, ACQUIRE) == NOT_ASKED:
        ask_python()
    return max(mkl, <int>UNAVAILABLE)  # still NOT_ASKED if the loading was interrupted


cdef int find_backend(core.Backend* found, int backend, Size itemsize) noexcept nogil:
    if not BACKEND_DEFAULT <= backend <= BACKEND_NATIVE:
        return STATUS_BAD_ARGUMENT
    backend = backend_resolve(backend)
    if backend == UNAVAILABLE:
        return STATUS_NO_MKL
    found[0] = core.mp_backend(core.MP_MKL if backend == BACKEND_MKL else core.MP_NATIVE, itemsize, core.MP_FULL)
    return STATUS_OK
