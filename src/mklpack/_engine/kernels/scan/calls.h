/* The calls of the scan operators, as both the operators and their kernels see them.
 *
 * N is the sequences, T the steps, D the channels and S the states of a channel. Plain pointers are to contiguous
 * arrays. NULL is zeros, or an absent term, in what is read, and not wanted in what is written. Nothing that is written
 * may overlap anything, unless it says so. */
#ifndef MKLPACK_SCAN_CALLS_H
#define MKLPACK_SCAN_CALLS_H

#include <stdint.h>

#include "_engine/kernels/kernels.h"

/* (N, T, channels) or (N, T, groups, S), with any strides. It is quick if its channels or its steps are contiguous. */
typedef struct {
    char* data;
    ptrdiff_t sequence, step, group, channel;
} ScanArray;

/* ---- State-space scans ----
 *
 *     dt = clamp(softplus(step_size + step_bias), least_step, most_step)
 *     h[t] = exp(dt rate) h[t - 1] + dt x[t] b[t]
 *     y[t] = (h[t] . c[t] + skip x[t]) silu(gate[t])
 *
 * The channels of a head share dt, and the heads of a group share b and c. */
typedef struct {
    ptrdiff_t sequences, steps, heads, head_size, groups, states; /* only the first two may be 0 */
    int rate_per_state; /* Mamba's scan, whose heads have one channel. Otherwise Mamba-2's, with a rate for each head */
    int log_rates;      /* a rate is -exp of what is given */
    int skip_per_head;
    int softplus;
    double least_step, most_step;
} ScanDescription;

typedef struct {
    ScanArray x, gate, y;    /* (N, T, D) */
    ScanArray step_size;     /* (N, T, heads) */
    ScanArray b, c;          /* (N, T, groups, S) */
    const void* rates;       /* (D, S) or (heads) */
    const void* step_bias;   /* (heads) */
    const void* skip;        /* (D) or (heads) */
    const int64_t* segments; /* (N, T): the state is zero before each step whose number differs from the last */
    const void* initial;     /* (N, D, S) */
    void* final;             /* (N, D, S); it may be `initial` */
} ScanCall;

/* Each is shaped as its namesake, but `skip`, which is always (D). y and `final` are read, and the others written. Only
 * gate, initial and final may be NULL. */
typedef struct {
    ScanArray y, x, gate, step_size;
    void *b, *c, *rates, *step_bias, *skip, *initial;
    const void* final;
} ScanGradients;

/* ---- The short causal convolution: each channel alone, over its last `taps` steps ---- */

typedef struct {
    ptrdiff_t sequences, steps, channels, taps;
    int silu;
} CausalConvolutionDescription;

typedef struct {
    ScanArray x, y;
    const void* weight;      /* (D, taps), oldest step first */
    const void* bias;        /* (D) */
    const int64_t* segments; /* (N, T): a step sees only those of its own number, and is zero if that is negative */
    ScanArray past;          /* (N, past_steps, D): the steps before x */
    ptrdiff_t past_steps;    /* at least taps - 1 */
    int advance;             /* for one step without segments: `past` drops its oldest step, and takes x */
} CausalConvolutionCall;

/* y is read. `past` has taps - 1 steps, and may be NULL. */
typedef struct {
    ScanArray y, x, past;
    void *weight, *bias;
} CausalConvolutionGradients;

/* ---- The linear scan: h[t] = a[t] h[t - 1] + b[t] ---- */

typedef struct {
    ptrdiff_t sequences, steps, channels;
} LinearScanDescription;

typedef struct {
    ScanArray a, b, h;   /* the backward pass reads h, and not b */
    const void* initial; /* (N, D) */
} LinearScanCall;

/* h is read. */
typedef struct {
    ScanArray h, a, b;
    void* initial;
} LinearScanGradients;

/* ---- The gated RMS norm: norm(x silu(gate)) weight, or else norm(x) weight silu(gate) ---- */

typedef struct {
    ptrdiff_t rows, groups, group_size; /* each group of a row has a norm of its own */
    int norm_before_gate;
    double epsilon;
} GatedNormDescription;

typedef struct {
    Rows x, gate, y;
    const void* weight;
} GatedNormCall;

/* y is read. */
typedef struct {
    Rows y, x, gate;
    void* weight;
} GatedNormGradients;

#endif
