/* Softmax and its logarithm over the middle axis of a contiguous (outer, length, inner) array. */
#ifndef MKLPACK_SOFTMAX_H
#define MKLPACK_SOFTMAX_H

#include "_engine/kernels/kernels.h"

/* SOFTMAX_FROM_OUTPUT is for the gradient only: x then holds the softmax's output. */
enum { SOFTMAX_PLAIN, SOFTMAX_LOGARITHM, SOFTMAX_FROM_OUTPUT };

/* A line is the `length` values that are normalised together; line l starts at [l / inner, 0, l % inner]. */
typedef struct {
    ptrdiff_t length, inner;
    int form;
    VectorMath math;
    const void* x;
    const void* dy; /* NULL going forward */
    void* out;      /* y, or with dy the gradient of x; it may be x or dy */
} Softmax;

struct SoftmaxKernels {
    size_t (*scratch_bytes)(const Softmax* softmax);
    /* Lines [first, end). The scratch is aligned to 64 bytes. */
    void (*run)(const Softmax* softmax, ptrdiff_t first, ptrdiff_t end, void* scratch);
};

#endif
