/* What the core sees of the kernels: plain C tables of single-threaded functions.
 *
 * A table serves one element type, so data travel as void pointers. Every stride counts bytes.
 * No kernel allocates, locks, or touches memory outside the extent that it is given. */
#ifndef MKLPACK_KERNELS_H
#define MKLPACK_KERNELS_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A matrix whose rows are contiguous. With an index, row r is stored at row index[r]. */
typedef struct {
    char* data;
    ptrdiff_t stride;
    const ptrdiff_t* index;
} Rows;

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
    int backwards; /* a hint: walk the columns from last to first */
} Product;

/* One way of storing weights: a backend at a precision. */
typedef struct {
    ptrdiff_t block_columns; /* the width of block that this format runs best on */
    size_t (*packed_bytes)(ptrdiff_t k, ptrdiff_t m);
    /* b is (k, m), or (m, k) if transposed. Returns non-zero if memory ran out. */
    int (*pack)(Rows b, int transposed, ptrdiff_t k, ptrdiff_t m, void* packed);
    /* Formats that need their left operand narrowed first; both NULL for the others. */
    ptrdiff_t (*narrow_stride)(ptrdiff_t k);
    void (*narrow)(Rows a, ptrdiff_t rows, ptrdiff_t k, Rows narrowed);
    void (*multiply)(const Product* product);
    int sparse; /* packed_bytes is mostly address space, which must stay untouched */
} Format;

/* c (m, n) = the transpose of a (rows, m) times b (rows, n). No size is 0. */
typedef struct {
    ptrdiff_t rows, m, n;
    Rows a, b, c;
} Outer;

enum { OUTER_SCRATCH_BYTES = 448 * 1024 };
typedef void (*OuterProduct)(const Outer* outer, void* scratch);

/* What MKL supplies in place of the native kernels. Pairs are indexed by "is it float64". */
typedef struct {
    const Format *format[2], *bfloat16, *int8;
    OuterProduct outer[2];
    VectorMath math[2];
} MklKernels;

/* ---- Recurrent cells ---- */

typedef struct {
    ptrdiff_t hidden;
    Activation gate, candidate, output;
    double clip;                /* 0 for none */
    const void* bias;           /* (gates * hidden): both biases summed */
    const void* candidate_bias; /* (hidden): the part that a GRU's reset gate scales */
    const void* peephole;       /* (3, hidden) or NULL */
    VectorMath math;
} Cell;

/* What a training pass keeps, and what backward derives from it, one row for each input row. */
typedef struct {
    Rows z;     /* pre-activations, in PyTorch's gate order */
    Rows h;     /* the previous output */
    Rows memo;  /* LSTM: the previous c. GRU: the hidden side of the candidate, or r * h if reset comes first */
    Rows inner; /* a projected LSTM's output before the projection */
    Rows dz;
    Rows dinner; /* the gradient of a projection's output, or of a GRU's memo */
} Tape;

/* One time step. Row r of each matrix belongs to the r-th live sequence; absent ones have NULL data. */
typedef struct {
    const Cell* cell;
    Rows product; /* this stage's product; forward, its gates alternate vector by vector */
    Rows relay;   /* the first stage's operand: h going forward, the hidden side of dz going back */
    Rows next;    /* the next step's relay */
    Rows inner;   /* the second stage's operand */
    Rows c;       /* c, or its gradient, updated in place; a reset-first GRU parks z here */
    Rows dh;
    Rows input; /* the projected input going forward, dy going back */
    Rows y, cells;
    Tape tape;
} Step;

/* Rows [row, row + rows) by units [unit, unit + units); unit is a multiple of the vector width. */
typedef struct {
    ptrdiff_t row, rows, unit, units;
} Tile;

typedef void (*Pointwise)(const void* context, const Tile* tile);

typedef enum { CELL_RNN, CELL_LSTM, CELL_LSTM_PROJECTED, CELL_GRU, CELL_GRU_RESET_FIRST, CELL_COUNT } CellKind;

/* The pointwise halves of a cell's one or two stages. Their context is a Step. */
typedef struct {
    Pointwise forward[2], backward[2];
} CellKernels;

/* ---- One instruction set ---- */

typedef struct {
    ptrdiff_t itemsize, lanes;
    const Format* format;
    OuterProduct outer;
    /* sums (m) = the sum of a's rows. */
    void (*column_sums)(Rows a, ptrdiff_t rows, ptrdiff_t m, void* sums);
    const ActivationKernels* activations;
    const CellKernels* cells;
    const struct SoftmaxKernels* softmax;
    const struct NormKernels* norm;
} Kernels;

typedef struct {
    const char* name;
    int (*supported)(void);
    const Kernels* (*kernels)(ptrdiff_t itemsize);
    const Format* (*bfloat16)(void);
    const Format* (*int8)(void);
    double (*fma_peak)(ptrdiff_t iterations);
} InstructionSet;

/* The builds in this binary, best first, ending with a NULL name. */
extern const InstructionSet mklpack_instruction_sets[];

#ifdef __cplusplus
}
#endif
#endif
