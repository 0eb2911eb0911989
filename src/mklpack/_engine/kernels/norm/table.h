/* The passes of batch norm and instance norm over one tile of an array.
 *
 * Each row of a tile is `slots` runs of `run` elements, and a slot has the same coefficients in every row. With long
 * runs a slot is a channel. With a run of one a slot is a column, and vectors reach across slots. */
#ifndef MKLPACK_NORM_H
#define MKLPACK_NORM_H

#include "_engine/kernels/kernels.h"

typedef struct {
    ptrdiff_t rows, slots, run;
    ptrdiff_t stride; /* between rows, in every array */
    const char *x, *dy;
    char *out, *copy;
} NormTile;

/* The rows of a matrix of coefficients, which has a column for each slot and the element type of the data.
 * x - centre is exact, or nearly, however far the data lie from zero. The rest of each mean is in an offset. */
enum {
    NORM_CENTRE, NORM_SCALE, NORM_OFFSET,
    NORM_INV_STD, NORM_DY_CENTRE, NORM_DY_SLOPE, NORM_DX_OFFSET,
    NORM_COEFFICIENTS
};

typedef struct {
    double count, mean, squares; /* the last is the sum of (x - mean)^2 */
} Moments;

struct NormKernels {
    /* For each slot, the sums of a and of a (x - shift), where a is dy or, if that is NULL, x - shift. */
    void (*sums)(const NormTile* tile, const double* shift, double* plain, double* products);
    /* out = (x - centre) scale + offset, and copy = x unless it is NULL. out may be x. */
    void (*affine)(const NormTile* tile, Rows coefficients);
    /* out = (dy - dy_centre - (x - centre) inv_std dy_slope) scale + dx_offset. out may be x or dy. */
    void (*input_gradient)(const NormTile* tile, Rows coefficients);
    /* Of a few thousand values at most. */
    Moments (*moments)(const void* x, ptrdiff_t count);
};

#endif
