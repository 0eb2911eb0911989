"""Holds the kernel builds, and MKL's table once it is loaded, and combines them into backends."""

from cpython.pycapsule cimport PyCapsule_GetPointer

from . cimport kernels as k
from .kernels cimport InstructionSet, MklKernels


cdef extern from "_kernels/kernels.h":
    const InstructionSet mklpack_instruction_sets[]

ACTIVATIONS = {
    "identity": k.ACT_IDENTITY, "relu": k.ACT_RELU, "tanh": k.ACT_TANH, "sqrt": k.ACT_SQRT, "abs": k.ACT_ABS,
    "sigmoid": k.ACT_SIGMOID, "silu": k.ACT_SILU, "softplus": k.ACT_SOFTPLUS, "leaky_relu": k.ACT_LEAKY_RELU,
    "elu": k.ACT_ELU, "hard_sigmoid": k.ACT_HARD_SIGMOID, "gelu": k.ACT_GELU, "gelu_tanh": k.ACT_GELU_TANH,
}

cdef const InstructionSet* current = NULL
cdef const MklKernels* mkl = NULL
cdef int chosen = AUTOMATIC


cdef dict runnable():
    cdef int i = 0
    found = {}
    while mklpack_instruction_sets[i].name:
        if mklpack_instruction_sets[i].supported():
            found[mklpack_instruction_sets[i].name.decode()] = i
        i += 1
    return found


def instruction_sets():
    """The builds that this processor can run, best first."""
    return list(runnable())


def set_instruction_set(name):
    """Chooses the build for new objects. Those that exist keep theirs."""
    global current
    current = &mklpack_instruction_sets[<int>runnable()[name]]


def get_instruction_set():
    return current.name.decode()


set_instruction_set(instruction_sets()[0])


def install_mkl(capsule):
    global mkl
    mkl = <const MklKernels*>PyCapsule_GetPointer(capsule, b"mklpack.MklKernels")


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
        operations = current.fma_peak(iterations)
    return operations


cdef Backend find_backend(int which, Size itemsize, int precision) noexcept nogil:
    cdef const InstructionSet* isa = current
    cdef Backend backend
    cdef int wide = itemsize == 8
    backend.kernels = isa.kernels(itemsize)
    if which == MKL:
        backend.format = mkl.bfloat16 if precision == BFLOAT16 else mkl.int8 if precision == INT8 else mkl.format[wide]
        backend.outer, backend.math = mkl.outer[wide], mkl.math[wide]
    else:
        backend.format = backend.kernels.format
        if precision != FULL:
            backend.format = isa.bfloat16() if precision == BFLOAT16 else isa.int8()
        backend.outer, backend.math = backend.kernels.outer, NULL
    return backend


cdef class Engine:
    """A Backend for Python to pass around."""

    def __cinit__(self, int which, Size itemsize, int precision=FULL):
        if which == MKL and not mkl:
            raise RuntimeError("MKL has not been loaded")
        self.backend = find_backend(which, itemsize, precision)
