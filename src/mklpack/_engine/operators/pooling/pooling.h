/* The greatest or the mean of each window of some images. Part of engine.h.
 *
 * x is (images, height.inputs, width.inputs, depth) and y is (images, height.outputs, width.outputs, depth), both
 * contiguous. With channels first, each channel is an image of depth 1. A signal is an image of height 1. */
#pragma once

/* Output i has the inputs i * stride - padding + j * dilation, for j below taps. Only those that exist count. */
typedef struct {
    ptrdiff_t inputs, outputs, taps, stride, padding, dilation;
} PoolingAxis;

enum {
    POOL_MAX,         /* NaN if any input is */
    POOL_MEAN,        /* a mean has no dilation */
    POOL_PADDED_MEAN  /* the padding counts as zeros, but not what a last window has beyond it */
};

typedef struct PoolingDescription {
    int kind;
    ptrdiff_t images, depth;
    PoolingAxis height, width;
} PoolingDescription;

int mp_pooling_forward(const Backend* backend, const PoolingDescription* pooling, const void* x, void* y,
                       const Threads* threads);
