// What the convolution operator sees of its kernels. A strip is a matrix of scratch with a row for each channel and
// time along the rows. Kernels may read up to a cache line beyond the end of scratch that they are given.
#pragma once

#include "_engine/kernels/kernels.h"

// Toom-Cook works on the channels of a frame in slabs: one cache line of floats, and one panel of a packed matrix.
constexpr ptrdiff_t slab_channels = 16;
constexpr ptrdiff_t toom_cook_outputs = 4, toom_cook_least_taps = 2, toom_cook_most_taps = 5, toom_cook_most_points = 8;

// Four outputs of a filter from one product at each point. The last point needs only the filter's last tap.
// Every transform takes slabs and gives slabs: `count` times, from and to places that move on by their strides.
struct ToomCookKernels {
    ptrdiff_t taps, points;
    // From taps + 3 frames, `apart` bytes from each other, to a slab for each point, `point_bytes` from each other.
    void (*inputs)(Rows frames, ptrdiff_t apart, ptrdiff_t count, Rows points, ptrdiff_t point_bytes);
    // From the first `present` taps, the others being zeros. Each point has a place of its own, or NULL.
    void (*weights)(Rows taps, ptrdiff_t apart, ptrdiff_t present, ptrdiff_t count, char* const* points);
    // From the points' products to four frames.
    void (*outputs)(Rows points, ptrdiff_t point_bytes, ptrdiff_t count, Rows frames, ptrdiff_t apart);
};

// An array (channels, frames) with any strides, which may be zero or negative.
struct Strided {
    const char* data;
    ptrdiff_t channel, frame;
};

// Where a strip holds the value that each tap meets, for each output.
struct Taps {
    const char* data;
    ptrdiff_t channel, tap, output;
};

// One product in a direct sum: the offsets of its first frame and of its weight.
struct Term {
    ptrdiff_t frame, weight;
};

// y = unit_scales * sums + bias + addend. The three arrays may be absent.
struct Finish {
    const char *unit_scales, *bias;
    Rows addend;
};

// y (units, outputs) = the finished sum of the terms, in order.
struct DirectSum {
    const Term *terms, *terms_end;
    const char *strip, *weights;
    ptrdiff_t unit_frames, unit_weights;  // the bytes from one unit's to the next one's. They may share their frames.
    ptrdiff_t units, outputs;
    Finish finish;
    Rows y;
    ptrdiff_t output_bytes;  // with an addend, the outputs are contiguous
};

struct ConvolutionKernels {
    void (*read)(Strided x, ptrdiff_t channels, ptrdiff_t frames, Rows strip);
    // Multiplies each channel by its scale.
    void (*scale)(Rows strip, ptrdiff_t channels, ptrdiff_t frames, const char* scales);
    void (*finish)(Rows sums, ptrdiff_t units, ptrdiff_t frames, const Finish& finish, Rows y);
    // The same for a few frames, whose sums have a row each, of whole vectors. It changes them.
    void (*finish_frames)(Rows sums, ptrdiff_t frames, ptrdiff_t units, const Finish& finish, Rows y);
    void (*direct_sum)(const DirectSum& sum);
    // windows (outputs, channels * taps). Up to a vector more is written after each row.
    void (*windows)(Taps from, ptrdiff_t channels, ptrdiff_t taps, ptrdiff_t outputs, Rows windows);
    // Adds up products (frames, units * taps) into strip (units, steps * stride), where a frame's first tap falls on
    // step `first` + frame. Up to a vector more is written after each row.
    void (*overlap_add)(Rows products, ptrdiff_t frames, ptrdiff_t units, ptrdiff_t taps, ptrdiff_t stride,
                        ptrdiff_t dilation, ptrdiff_t first, ptrdiff_t steps, Rows strip);
    // scales (rows) = gains / the Euclidean lengths of the rows.
    void (*weight_norm)(Rows weights, ptrdiff_t rows, ptrdiff_t length, const char* gains, char* scales);

    // The rest is for float32 alone.
    // Raises each frame's peak to the size of its values. As integers, these order like the floats, with NaN on top.
    void (*raise_peaks)(Rows strip, ptrdiff_t channels, ptrdiff_t frames, int* peaks);
    // Stands for `narrow` of the native int16 format, on rows of up to 512 values.
    void (*narrow_short_rows)(Rows a, ptrdiff_t rows, ptrdiff_t k, Rows narrowed);
    const ToomCookKernels* toom_cook;  // by taps, from the least
};
