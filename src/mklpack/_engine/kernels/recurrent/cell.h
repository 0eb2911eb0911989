/* How a recurrent cell describes itself to the engine, which knows no cell by name. */
#ifndef MKLPACK_CELL_H
#define MKLPACK_CELL_H

#include <stdint.h>

#include "_engine/kernels/kernels.h"

/* A stack's options. */
typedef struct RecurrentDescription {
    const char* kind; /* "rnn", "lstm" or "gru"; see cells.cpp */
    ptrdiff_t inputs; /* 0 if the input is already projected */
    ptrdiff_t hidden, projection, layers;
    int bidirectional, reverse, bias, peepholes, reset_first, layer_norm;
    double clip; /* 0 for none */
    Activation gate, candidate, output;
} RecurrentDescription;

/* In the order of a state dict. */
typedef enum {
    WEIGHT_IH, WEIGHT_HH, BIAS_IH, BIAS_HH, WEIGHT_HR, WEIGHT_PEEPHOLE, GAIN_IH, GAIN_HH, GAIN_CELL, BIAS_CELL,
    PARAMETER_COUNT
} Parameter;

typedef struct {
    ptrdiff_t rows, columns;
} Shape;

/* ---- What a step computes on ----
 *
 * Every row but STEP_OUTPUT's is padded to whole vectors. "Interleaved" rows have their gates alternate vector by
 * vector; the others have them one after another, as PyTorch does. */

/* The buffers of a step. Going back, each holds the gradient of what it held, unless it says otherwise. */
typedef enum {
    STEP_H,       /* the state, updated in place */
    STEP_C,
    STEP_OPERAND, /* what W_hh multiplies: h under its mask; going back, the gradient of the later step's product */
    STEP_NEXT,    /* the operand of the step that comes next */
    STEP_MASK,    /* of recurrent dropout; absent without */
    STEP_PRODUCT, /* of the current stage; interleaved going forward */
    STEP_INNER,   /* the operand of a second matrix */
    STEP_PARKED,  /* a value that waits for a later stage */
    STEP_INPUT,   /* the input's product with its biases, interleaved; going back dy, which may be absent */
    STEP_OUTPUT,  /* it may be the caller's y, so nothing may be written beyond its units */
    STEP_CELLS,   /* c again, if the caller wants it */
    STEP_BUFFERS
} StepBuffer;

/* The fields of a tape, which have a row for each step of each sequence. */
typedef enum {
    TAPE_X,
    TAPE_Z,                       /* the pre-activations, interleaved */
    TAPE_H, TAPE_OPERAND,         /* as the step found them; one array if there is no mask */
    TAPE_NORMAL_IH, TAPE_NORMAL_HH, /* the normalised products, then the inverse of their deviation */
    TAPE_OWN,                     /* a cell names these four itself */
    TAPE_KEPT = TAPE_OWN + 4,     /* backward derives the rest */
    TAPE_DZ = TAPE_KEPT,
    TAPE_DPRODUCT_HH,             /* the gradient of the state's product, where that is not dz */
    TAPE_OWN_DERIVED,             /* and these two */
    TAPE_FIELDS = TAPE_OWN_DERIVED + 2,
    TAPE_NONE = -1
} TapeField;

/* What stays the same through a sweep. */
typedef struct {
    ptrdiff_t hidden;
    int projects;
    double clip;
    Activation activations[3]; /* the options's gate, candidate and output */
    VectorMath math;
    /* The parameters that are no matrix, interleaved. Biases are never NULL, and BIAS_IH has the early gates of
     * BIAS_HH added. */
    const void* vectors[PARAMETER_COUNT];
} Constants;

/* The context of a cell's Pointwise functions. Row r belongs to the r-th live sequence; absent data are NULL. */
typedef struct {
    const Constants* constants;
    Rows buffers[STEP_BUFFERS];
    const Rows* tape; /* its fields, or NULL */
    ptrdiff_t ahead;  /* from a row of the tape to one that will soon be wanted */
} Step;

/* ---- The description ---- */

enum { MOST_MATRICES = 2, MOST_STAGES = 6, MOST_GRADIENTS = 16, WHOLE_ROWS = -1, LONE_MOST_BYTES = 48 * 1024 };

/* Rows [first, first + gates * units) of a parameter. Backward multiplies by their transpose. */
typedef struct {
    int parameter;
    ptrdiff_t first, gates, units;
} Slice;

/* STEP_PRODUCT = `operand` times one of the cell's matrices, and then `pointwise`, if any, on each finished tile.
 * Or with WHOLE_ROWS for a matrix, only `pointwise`, on tiles that have every unit. */
typedef struct {
    int matrix, operand;
    Pointwise pointwise;
} Stage;

/* The first stage multiplies STEP_OPERAND. */
typedef struct {
    int count;
    Stage stages[MOST_STAGES];
} Stages;

typedef enum {
    GRADIENT_OUTER, /* the sum over all rows of left's outer product with the whole of right */
    GRADIENT_SUM,   /* the sum over all rows of left, times right's columns from right_first unless that is TAPE_NONE */
    GRADIENT_COPY   /* the same as BIAS_IH's, which comes earlier */
} GradientKind;

/* How to get rows [first, first + count) of a parameter's gradient from columns [left_first, left_first + count). */
typedef struct {
    int kind, parameter;
    ptrdiff_t first, count;
    int left;
    ptrdiff_t left_first;
    int right;
    ptrdiff_t right_first;
} Gradient;

typedef struct {
    ptrdiff_t gates, outputs;
    ptrdiff_t early_gates; /* those whose two biases are simply added */
    int has_c;
    Shape shapes[PARAMETER_COUNT];
    int matrix_count;
    Slice matrices[MOST_MATRICES];
    Stages forward, backward;
    /* NULL, or a quicker way through `steps` steps of one sequence, with no tape, mask or cells. `packed` is the only
     * matrix, in the kernels' own format and of at most LONE_MOST_BYTES. Each step's rows lie `rows_on` further. */
    void (*lone)(const Step* first, const void* packed, ptrdiff_t steps, ptrdiff_t rows_on);
    /* Unless these have a pointwise, the input's product just gets its bias. They see whole rows: of STEP_INPUT, and of
     * the tape. The second comes after the GRADIENT_SUMs, and turns TAPE_DZ into the gradient of that product. */
    Stage finish_input, finish_input_backward;
    ptrdiff_t widths[TAPE_FIELDS]; /* 0 for a field that is not used */
    int gradient_count;
    Gradient gradients[MOST_GRADIENTS];
} Cell;

typedef struct RecurrentKernels {
    /* A layer that has `inputs`, 0 if they are already projected. Returns 0 for an unknown kind. */
    int (*describe)(const RecurrentDescription* options, ptrdiff_t inputs, Cell* cell);
    /* out = x, interleaved, plus the first `added` gates of `add`, which is already. A NULL x is zeros. */
    void (*interleave)(const void* x, ptrdiff_t gates, ptrdiff_t units, const void* add, ptrdiff_t added, void* out);
    /* out = a + b, or a * b. It may be either. */
    void (*add)(const void* a, const void* b, ptrdiff_t n, void* out);
    void (*scale)(const void* a, const void* b, ptrdiff_t n, void* out);
    /* out = x, or ones if that is NULL, under units [first, first + n) of the dropout mask that `key` stands for. */
    void (*drop)(const void* x, uint64_t key, double share, ptrdiff_t first, ptrdiff_t n, void* out);
} RecurrentKernels;

#endif
