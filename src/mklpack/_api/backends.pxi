# From a BACKEND_ constant to kernels, without the GIL.

cdef enum:
    UNAVAILABLE = -1
    NOT_ASKED = -2

# What "auto" and "mkl" come to. Only Python can find that out, and it never changes, so each is asked once.
cdef int automatic = NOT_ASKED, mkl = NOT_ASKED


cdef int ask_python(int* answer) noexcept with gil:
    cdef int backend
    try:
        backend = BACKEND_MKL if backends.resolve("mkl" if answer == &mkl else "auto") == "mkl" else BACKEND_NATIVE
    except RuntimeError:
        backend = UNAVAILABLE
    atomic_store(answer, backend, RELEASE)
    return backend


cdef int backend_resolve(int backend) noexcept nogil:
    cdef int* answer = &mkl
    cdef int chosen = core.default_backend()
    if backend == BACKEND_DEFAULT:
        if chosen != core.AUTOMATIC:
            return BACKEND_MKL if chosen == core.MKL else BACKEND_NATIVE
        answer = &automatic
    elif backend != BACKEND_MKL:
        return backend if backend == BACKEND_NATIVE else UNAVAILABLE
    if atomic_load(answer, ACQUIRE) == NOT_ASKED:
        ask_python(answer)
    return max(answer[0], <int>UNAVAILABLE)  # still NOT_ASKED if the loading was interrupted


cdef int find(core.Backend* found, int backend, Size itemsize) noexcept nogil:
    if not BACKEND_DEFAULT <= backend <= BACKEND_NATIVE:
        return STATUS_BAD_ARGUMENT
    backend = backend_resolve(backend)
    if backend == UNAVAILABLE:
        return STATUS_NO_MKL
    found[0] = core.find_backend(core.MKL if backend == BACKEND_MKL else core.NATIVE, itemsize, core.FULL)
    return STATUS_OK


# Settled while the GIL is at hand, so that a thread which only uses the default never waits for it.
backend_resolve(BACKEND_DEFAULT)
