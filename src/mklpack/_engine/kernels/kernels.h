/* What the engine sees of the kernels: plain C tables of single-threaded functions.
 *
 * A table serves one element type, so data travel as void pointers. Every stride counts bytes.
 * No kernel allocates, locks, or touches memory outside the extent that it is given. */
#ifndef MKLPACK_KERNELS_H
#define MKLPACK_KERNELS_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A matrix whose rows are contiguous. */
typedef struct {
    char* data;
    ptrdiff_t stride;
} Rows;

/* Rows [row, row + rows) by units [unit, unit + units); unit is a multiple of the vector width. */
typedef struct {
    ptrdiff_t row, rows, unit, units;
} Tile;

typedef void (*Pointwise)(const void* context, const Tile* tile);

/* ---- Activations ---- */

typedef enum {
    ACT_IDENTITY, ACT_RELU, ACT_TANH, ACT_SQRT, ACT_ABS, ACT_SIGMOID, ACT_SILU, ACT_SOFTPLUS,
    ACT_LEAKY_RELU, ACT_ELU, ACT_HARD_SIGMOID, ACT_GELU, ACT_GELU_TANH, ACT_COUNT
} ActivationKind;

typedef struct {
    int kind;
    double alpha, beta;
} Activation;

typedef enum { MATH_EXP, MATH_EXPM1, MATH_TANH, MATH_LOG1P, MATH_SQRT, MATH_INV_SQRT, MATH_NONE } MathFunction;

/* A backend's transcendental functions over an array; y may be x. NULL selects the kernels' own. */
typedef void (*VectorMath)(int function, const void* x, void* y, ptrdiff_t n);

typedef struct {
    /* y = f(x); y may be x. */
    void (*forward)(const Activation* f, VectorMath math, const void* x, void* y, ptrdiff_t n);
    /* dx = dy f'(x); dx may be x or dy. y is f(x) if the caller has it, else NULL. */
    void (*backward)(const Activation* f, VectorMath math, const void* x, const void* y, const void* dy,
                     void* dx, ptrdiff_t n);
} ActivationKernels;

/* ---- Matrix products ---- */

/* c (rows, m) = a (rows, k) times a packed (k, m) block, plus c itself or else a bias. */
typedef struct {
    const void* packed;
    ptrdiff_t rows, k, m;
    Rows a, c;
    const void* bias;
    int accumulate;
    int descending; /* a hint: walk the columns from last to first */
} Product;

/* What a product's weights are held in. Only the full one, float32 or float64, serves both element types. */
enum { MP_FULL, MP_BFLOAT16, MP_INT8, MP_INT16, MP_PRECISIONS };

/* One way of storing weights: a backend at a precision. */
typedef struct {
    ptrdiff_t block_columns; /* the narrowest block that this format runs well on */
    size_t (*packed_bytes)(ptrdiff_t k, ptrdiff_t m);
    /* b is (k, m), or (m, k) if transposed, which a narrow format needs. Returns non-zero if memory ran out. */
    int (*pack)(Rows b, int transposed, ptrdiff_t k, ptrdiff_t m, void* packed);
    /* Formats that need their left operand narrowed first; both NULL for the others. */
    ptrdiff_t (*narrow_stride)(ptrdiff_t k);
    void (*narrow)(Rows a, ptrdiff_t rows, ptrdiff_t k, Rows narrowed);
    void (*multiply)(const Product* product);
    int sparse;    /* packed_bytes is mostly address space, which must stay untouched */
    int sliceable; /* blocks that lie end to end are one wider block */
} Format;

/* Units [unit, unit + units) of a matrix as its owner keeps it: (k, all_units), or if transposed (gates * all_units,
 * k). In a product, and once packed, the columns of several gates alternate vector by vector. */
typedef struct {
    Rows b;
    int transposed;
    ptrdiff_t k, gates, all_units, unit, units;
} Plain;

/* A product on one gate's weights as they are. Its packed, k and m are not read. No size is 0. */
typedef void (*UnpackedProduct)(const Plain* plain, const Product* product);

/* c (m, n) = the transpose of a (rows, m) times b (rows, n), plus c itself with `accumulate`. No size is 0. */
typedef struct {
    ptrdiff_t rows, m, n;
    Rows a, b, c;
    int accumulate;
} Outer;

enum { OUTER_SCRATCH_BYTES = 448 * 1024 };
typedef void (*OuterProduct)(const Outer* outer, void* scratch);

/* What MKL supplies in place of the native kernels. Pairs are indexed by "is it float64". */
typedef struct {
    const Format* format[2];
    const Format* narrow[MP_PRECISIONS]; /* NULL for the full one */
    OuterProduct outer[2];
    VectorMath math[2];
    UnpackedProduct unpacked[2];
} MklKernels;

/* ---- One instruction set ---- */

/* The operators that have a table of kernels. Each is a member of Kernels, which name_kernels<T>() supplies. */
#define MKLPACK_OPERATOR_TABLES(each)        \
    each(ConvolutionKernels, convolution)    \
    each(CrossEntropyKernels, cross_entropy) \
    each(FormulaKernels, formula)            \
    each(NormKernels, norm)                  \
    each(PoolingKernels, pooling)            \
    each(RecurrentKernels, recurrent)        \
    each(ScanKernels, scan)                  \
    each(SoftmaxKernels, softmax)

typedef struct {
    ptrdiff_t itemsize, lanes;
    const Format* format;
    OuterProduct outer;
    /* As format->pack and ->multiply, on all gates at once. The product's packed, k and m are not read. */
    void (*pack_plain)(const Plain* plain, void* packed);
    void (*multiply_plain)(const Plain* plain, const Product* product);
    /* totals (m) += the sum of a's rows, each first multiplied by b's unless that has NULL data. */
    void (*column_sums)(Rows a, Rows b, ptrdiff_t rows, ptrdiff_t m, double* totals);
    /* to (columns, rows) = the transpose of from (rows, columns). */
    void (*transpose)(Rows from, ptrdiff_t rows, ptrdiff_t columns, Rows to);
    const ActivationKernels* activations;
#define MKLPACK_MEMBER(Table, name) const struct Table* name;
    MKLPACK_OPERATOR_TABLES(MKLPACK_MEMBER)
#undef MKLPACK_MEMBER
} Kernels;

typedef struct {
    const char* name;
    int (*supported)(void);
    const Kernels* (*kernels)(ptrdiff_t itemsize);
    const Format* narrow[MP_PRECISIONS]; /* NULL for the full one */
    const Format* int16_of_states;       /* a faster int16 for a stack's own rows, or NULL */
    double (*fma_peak)(ptrdiff_t iterations);
} InstructionSet;

/* The builds in this binary, best first, ending with a NULL name. */
extern const InstructionSet mklpack_instruction_sets[];

#ifdef __cplusplus
}
#endif
#endif
