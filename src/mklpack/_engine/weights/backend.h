/* Backends, and the instruction sets that they run on. Part of engine.h. */
#pragma once

enum { MP_NATIVE, MP_MKL };

/* Everything that computes for one backend, instruction set, element type and precision. */
typedef struct {
    const Kernels* kernels;
    const Format* format;
    OuterProduct outer;
    VectorMath math;
    ptrdiff_t weight_bytes;   /* of one packed value */
    const Format* of_states;  /* as `format`, and perhaps faster, for rows whose values are all of a size */
    const Format* full;       /* `format` in full precision, which gradients always have */
    UnpackedProduct unpacked; /* NULL unless the backend has its own way with many rows on live weights */
} Backend;

/* The builds in this binary, best first, ending with a NULL name. */
const InstructionSet* mp_instruction_sets(void);
/* The build that mp_backend uses. It starts as the best that the processor supports. */
const InstructionSet* mp_instruction_set(void);
void mp_set_instruction_set(const InstructionSet* build);
/* Two tables: for any x86, and for AVX2 or better. */
void mp_install_mkl(const MklKernels* const* kernels);
int mp_has_mkl(void);
/* For MP_MKL, MKL must have been installed. */
Backend mp_backend(int which, ptrdiff_t itemsize, int precision);
