/* Stacks of RNN, LSTM and GRU layers. Part of engine.h. */
#pragma once

/* A RecurrentDescription (kernels/recurrent/cell.h) on a backend: all that a call needs but the values of the
 * weights. It never changes. */
typedef struct RecurrentStack RecurrentStack;

/* first_input is the format of the first layer's input product. NULL if there is no memory. */
RecurrentStack* mp_stack_new(const RecurrentDescription* description, Backend backend, const Format* first_input);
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
 * With `pack`, the arrays are packed now, and read again only by the first backward pass. Without, every call reads
 * them afresh, and packs for itself those that meet enough rows to pay for it; the precision must then be full. */
RecurrentWeights* mp_weights_new(const RecurrentStack* stack, const void* const* arrays, int pack,
                                 const Threads* threads);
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

/* The first sequence whose length is not from 0 to `steps`, or -1. Every door refuses such a batch. */
ptrdiff_t mp_first_bad_length(const Batch* batch);

/* With `tape`, which receives one on success, this is a training pass. With `scratch`, which has the size given by
 * mp_scratch_bytes and is aligned to 64 bytes, a call without lengths runs on this thread, and allocates nothing. */
int mp_recurrent_forward(const RecurrentWeights* weights, const RecurrentCall* call, RecurrentTape** tape,
                         void* scratch, const Threads* threads);
size_t mp_scratch_bytes(const RecurrentWeights* weights, ptrdiff_t count);
void mp_tape_free(RecurrentTape* tape);

/* The gradients, laid out by the forward call's batch. NULL data is as in RecurrentCall. */
typedef struct {
    Series dy, dx;
    State final[2], initial[2]; /* the first pair is read, and the second written */
    void* const* parameters;    /* as the arrays of mp_weights_new, and overwritten; NULL if none is wanted */
} RecurrentGradients;

/* `weights` have the stack and the values that made the tape, and are in full precision. */
int mp_recurrent_backward(const RecurrentWeights* weights, const RecurrentTape* tape, const RecurrentGradients* call,
                          const Threads* threads);

/* How threads would share a call on sequences of one length, given a core's L2 cache: for tests. */
typedef struct {
    ptrdiff_t workers;
    double longest; /* the multiply-adds of the busiest worker */
    size_t scratch_bytes;
} Outline;

Outline mp_outline(const RecurrentStack* stack, ptrdiff_t count, ptrdiff_t steps, int training, int threads,
                   ptrdiff_t cache_bytes);
