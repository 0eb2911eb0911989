/* The dense layer: y = activation(x times the weights + bias). Part of engine.h. Its weights describe its sizes. */
#pragma once

/* Zeros in any field but the first three mean "none". Nothing that is written may overlap x. */
typedef struct {
    ptrdiff_t rows;
    Rows x, y;
    Rows z; /* receives what the activation takes, which backward needs */
    const void* bias;
    Activation activation;
    int accumulate; /* adds what y holds (or z, if there is one) in place of a bias */
} DenseCall;

int mp_dense_forward(const WeightMatrix* weights, const DenseCall* call, const Threads* threads);

/* dx, dweight and dbias are overwritten, and each is NULL if it is not wanted. */
typedef struct {
    ptrdiff_t rows;
    Rows x;  /* read only for dweight */
    Rows z;  /* read only if there is an activation */
    Rows dy, dx;
    Activation activation;
    void* dweight; /* contiguous (outputs, inputs) */
    void* dbias;
} DenseGradients;

/* It computes in full precision, from the values that the weights were made of. */
int mp_dense_backward(const WeightMatrix* weights, const DenseGradients* call, const Threads* threads);
