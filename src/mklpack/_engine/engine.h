/* The engine's interface. Python, cimport, PyTorch and ONNX Runtime all come in through it.
 *
 * Nothing here needs the GIL, and nothing checks its arguments: that is the job of each way in. Strides count bytes,
 * and the values along an array's last axis are contiguous. docs/architecture.md explains the words. */
#ifndef MKLPACK_ENGINE_H
#define MKLPACK_ENGINE_H

#include <stdint.h>

#include "_engine/kernels/kernels.h"
#include "_engine/kernels/recurrent/cell.h"
#include "_engine/system/team.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* What a call returns. After a failure its results may be partly written. */
enum { MP_OK = 0, MP_NO_MEMORY = 1, MP_STOPPED = -1 };

/* ---- Backends ---- */

enum { MP_NATIVE, MP_MKL };

/* Everything that computes for one backend, instruction set, element type and precision. */
typedef struct {
    const Kernels* kernels;
    const Format* format;
    OuterProduct outer;
    VectorMath math;
    ptrdiff_t weight_bytes;  /* of one packed value */
    const Format* of_states; /* what a stack takes for `format`: its own rows are tamer than raw features */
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

/* ---- Matrices ---- */

/* A (k, gates * units) matrix, in blocks of whole units. With several gates, their columns alternate vector by vector,
 * and the last vector is padded. It is packed, or else read where its owner keeps it. */
typedef struct {
    Backend backend;
    ptrdiff_t k, units, gates;
    ptrdiff_t block_units, blocks, block_bytes;
    char* packed;
    Rows plain; /* (k, units), or if transposed (gates * units, k); only then may there be several gates */
    int transposed;
} Matrix;

/* A matrix that multiplies straight from b, in full precision: the quickest way for a few rows. It needs no freeing. */
Matrix mp_matrix(Backend backend, Rows b, int transposed, ptrdiff_t k, ptrdiff_t units, ptrdiff_t gates);
/* Packs it, in the backend's precision; a narrow one needs it transposed. b is not read after this. A narrow precision needs it transposed. */
int mp_matrix_pack(Matrix* matrix, const Threads* threads);
void mp_matrix_free(Matrix* matrix);

/* c = a times a matrix of one gate, plus c or else a bias; then y = activation(c). */
typedef struct {
    ptrdiff_t rows;
    Rows a, c, y; /* y may be c; with NULL data there is no activation */
    const void* bias;
    Activation activation;
    int accumulate;
    int descending; /* walk the matrix from its end. Alternate calls that do so begin with what the cache kept. */
} Dense;

int mp_multiply(const Matrix* matrix, const Dense* dense, const Threads* threads);

/* weight (m, n) = the transpose of a (rows, m) times b (rows, n), and bias (m), unless NULL, = the sum of a's rows. */
int mp_dense_gradients(const Backend* backend, ptrdiff_t rows, ptrdiff_t m, ptrdiff_t n, Rows a, Rows b, void* weight,
                       void* bias, const Threads* threads);

/* ---- Recurrent stacks ---- */

/* A design on a backend: all that a call needs but the values of the weights. It never changes. */
typedef struct RecurrentStack RecurrentStack;

/* first_input is the format of the first layer's input product. NULL if there is no memory. */
RecurrentStack* mp_stack_new(const RecurrentDescription* design, Backend backend, const Format* first_input);
RecurrentStack* mp_stack_copy(const RecurrentStack* stack);
void mp_stack_free(RecurrentStack* stack);

typedef struct {
    ptrdiff_t layers, directions;
    ptrdiff_t inputs, outputs, cells; /* in a row of x, h and c; 0 if there is no c */
    ptrdiff_t itemsize;
} Sizes;

Sizes mp_stack_sizes(const RecurrentStack* stack);
/* One of a layer's parameters. Its rows are 0 if the layer has none such, and its columns 0 if it is a vector. */
Shape mp_stack_shape(const RecurrentStack* stack, ptrdiff_t layer, int parameter);

/* A stack with values. Any number of threads may share it. It must not outlive the stack. */
typedef struct RecurrentWeights RecurrentWeights;

/* `arrays` are contiguous, and ordered by layer, then direction, then Parameter, less those that the layer lacks: for a
 * PyTorch module that is its own order. The list is copied. NULL if there is no memory.
 *
 * With `pack`, the arrays are packed now, and read again only by the first mp_recurrent_backward. Without, every call reads them
 * afresh, and packs for itself those that meet enough rows to pay for it; the precision must then be full. */
RecurrentWeights* mp_weights_new(const RecurrentStack* stack, const void* const* arrays, int pack, const Threads* threads);
void mp_weights_free(RecurrentWeights* weights);

/* Which steps a call has, and where they lie. Every array may be NULL. */
typedef struct {
    ptrdiff_t count, steps;
    const ptrdiff_t* lengths;         /* (count), each from 0 to steps; NULL if all are `steps` */
    const ptrdiff_t* sequence_starts; /* (count): stands for n in a Series' address, for sequences laid end to end */
    const ptrdiff_t* step_starts;     /* (steps): stands for t there, for a PackedSequence */
    const ptrdiff_t* state_rows;      /* (count): stands for n in a State's address */
} Batch;

/* A row for each step t of each sequence n, at data + t * step + n * sequence. Where there is a row for each direction,
 * the second lies `direction` further on. In a batch without starts, results are zero beyond a sequence's length. */
typedef struct {
    char* data;
    ptrdiff_t step, sequence, direction;
} Series;

/* A row for each sweep (layer * directions + direction) and sequence. */
typedef struct {
    char* data;
    ptrdiff_t sweep, sequence;
} State;

/* NULL data is zeros in what is read, and not wanted in what is written. States are h, then c. Each final state may be
 * its initial one. Nothing else that is written may overlap anything. */
typedef struct {
    Batch batch;
    Series x, y;
    Series cells;  /* the last layer's c */
    Series resets; /* a byte for each step: the state is zero before those that are set. Not with a reverse sweep. */
    State initial[2], final[2];
    double dropout, recurrent_dropout;
    uint64_t seed; /* of both */
} RecurrentCall;

/* What a forward pass leaves for any number of backward ones. It has its own copy of all that it needs of the call. */
typedef struct RecurrentTape RecurrentTape;

/* With `tape`, which receives one on success, this is a training pass. With `scratch`, which has the size given by
 * mp_scratch_bytes and is aligned to 64 bytes, a call without lengths runs on this thread, and allocates nothing. */
int mp_recurrent_forward(const RecurrentWeights* weights, const RecurrentCall* call, RecurrentTape** tape, void* scratch, const Threads* threads);
size_t mp_scratch_bytes(const RecurrentWeights* weights, ptrdiff_t count);
void mp_tape_free(RecurrentTape* tape);

/* The gradients, laid out by the forward call's batch. NULL data is as in RecurrentCall. */
typedef struct {
    Series dy, dx;
    State final[2], initial[2]; /* the first pair is read, and the second written */
    void* const* parameters;    /* as the arrays of mp_weights_new, and overwritten; NULL if none is wanted */
} RecurrentGradients;

/* `weights` have the stack and the values that made the tape. */
int mp_recurrent_backward(const RecurrentWeights* weights, const RecurrentTape* tape, const RecurrentGradients* call, const Threads* threads);

/* How threads would share a call on sequences of one length, given a core's L2 cache: for tests. */
typedef struct {
    ptrdiff_t workers;
    double longest; /* the multiply-adds of the busiest worker */
    size_t scratch_bytes;
} Outline;

Outline mp_outline(const RecurrentStack* stack, ptrdiff_t count, ptrdiff_t steps, int training, int threads,
                   ptrdiff_t cache_bytes);

#include "_engine/operators/convolution/convolution.h"
#include "_engine/operators/pooling/pooling.h"
#include "_engine/operators/scan/scan.h"

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
