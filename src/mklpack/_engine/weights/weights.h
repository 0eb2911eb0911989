/* The one owner of a matrix of weights, live or packed. Part of engine.h. */
#pragma once

/* How a (k, gates * units) matrix lies in memory: in blocks of whole units. With several gates, their columns alternate
 * vector by vector, and the last vector is padded. Only the engine computes with one; see matrix.h. */
typedef struct {
    Backend backend;
    ptrdiff_t k, units, gates;
    ptrdiff_t block_units, blocks, block_bytes;
    char* packed; /* NULL while it is live */
    Rows plain;   /* (k, units), or if transposed (gates * units, k); only then may there be several gates */
    int transposed;
} Matrix;

/* The weights of a product from `matrix.k` inputs to `matrix.units` outputs. Any number of threads may share it. */
typedef struct {
    Matrix matrix;
    Matrix* for_backward; /* the other way round, packed by the first backward pass through packed weights */
    int packing_process;  /* of `for_backward`; see once.h */
    int descending;       /* the order of the last product. Each takes the other, and so starts in the cache. */
} WeightMatrix;

/* Live weights: every call reads `values` afresh, in full precision. They are (outputs, inputs) if `transposed`, as
 * PyTorch's are, and else (inputs, outputs). This allocates nothing, so it may be made for one call and dropped. */
WeightMatrix mp_weight_matrix(Backend backend, Rows values, int transposed, ptrdiff_t inputs, ptrdiff_t outputs);
/* Packs live weights in their backend's precision, before they are shared. `values` are read again only by the first
 * backward pass. After a failure they are still live. */
int mp_weight_matrix_pack(WeightMatrix* weights, const Threads* threads);
size_t mp_weight_matrix_bytes(const WeightMatrix* weights);
/* Frees the packs. It takes live weights too, and a struct of zeros. */
void mp_weight_matrix_free(WeightMatrix* weights);
