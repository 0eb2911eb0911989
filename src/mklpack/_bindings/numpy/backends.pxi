# The kernel builds, and the backends that are made of them.

NATIVE, MKL = c.MP_NATIVE, c.MP_MKL

ACTIVATIONS = {
    "identity": c.ACT_IDENTITY, "relu": c.ACT_RELU, "tanh": c.ACT_TANH, "sqrt": c.ACT_SQRT, "abs": c.ACT_ABS,
    "sigmoid": c.ACT_SIGMOID, "silu": c.ACT_SILU, "softplus": c.ACT_SOFTPLUS, "leaky_relu": c.ACT_LEAKY_RELU,
    "elu": c.ACT_ELU, "hard_sigmoid": c.ACT_HARD_SIGMOID, "gelu": c.ACT_GELU, "gelu_tanh": c.ACT_GELU_TANH,
}

cdef int chosen = c.MP_NATIVE


cdef dict runnable():
    cdef const c.InstructionSet* builds = c.mp_instruction_sets()
    cdef int i = 0
    found = {}
    while builds[i].name:
        if builds[i].supported():
            found[builds[i].name.decode()] = i
        i += 1
    return found


def instruction_sets():
    """The builds that this processor can run, best first."""
    return list(runnable())


def set_instruction_set(name):
    """Chooses the build for new objects. Those that exist keep theirs."""
    c.mp_set_instruction_set(c.mp_instruction_sets() + <int>runnable()[name])


def get_instruction_set():
    return c.mp_instruction_set().name.decode()


def install_mkl(capsule):
    c.mp_install_mkl(<const c.MklKernels**>PyCapsule_GetPointer(capsule, b"mklpack.MklKernels"))


def set_default_backend(int which):
    """Repeats set_backend's choice for callers that do not hold the GIL."""
    global chosen
    chosen = which


cdef int default_backend() noexcept nogil:
    return chosen


def fma_peak(Size iterations):
    """Runs float32 multiply-adds on registers alone, and returns the floating-point operations done."""
    cdef double operations
    with nogil:
        operations = c.mp_instruction_set().fma_peak(iterations)
    return operations


@cython.auto_pickle(False)
cdef class Backend:
    """The kernels of one backend, element type and precision, on the current instruction set."""

    def __cinit__(self, int which, Size itemsize, int precision=c.MP_FULL):
        if which == c.MP_MKL and not c.mp_has_mkl():
            raise RuntimeError("MKL has not been loaded")
        self.backend = c.mp_backend(which, itemsize, precision)
