// The sum of a convolution as it is defined, with time along the vector lanes. The weights need no packing.
#pragma once

#include "_engine/kernels/convolution/strips.h"

namespace MKLPACK_ISA {
namespace {

// For a tile that overhangs y, or whose outputs lie apart.
template <class T>
MKLPACK_INLINE void finish_singly(const DirectSum& s, const T* sums, Size unit, Size output, Size count) {
    const Finish f = s.finish;
    const T unit_scale = value_or<T>(f.unit_scales, unit, 1), bias = value_or<T>(f.bias, unit, 0);
    char* to = row_of<char>(s.y, unit) + output * s.output_bytes;
    for (Size i = 0, apart = s.output_bytes; i < count; ++i) {
        T sum = sums[i] * unit_scale + bias;
        if (f.addend.data) sum += row_of<const T>(f.addend, unit)[output + i];
        *reinterpret_cast<T*>(to + i * apart) = sum;
    }
}

template <class T, int units, int vectors, bool share_frames>
MKLPACK_OUT_OF_LINE void direct_tile(const DirectSum& s, Size unit, Size output) {
    constexpr Size width = vectors * lanes<T>;
    const char *strips[units], *weights[units];
    MKLPACK_UNROLL
    for (int u = 0; u < units; ++u) {
        strips[u] = s.strip + (share_frames ? 0 : (unit + u) * s.unit_frames) + output * Size(sizeof(T));
        weights[u] = s.weights + (unit + u) * s.unit_weights;
    }
    Vec<T> sums[units][vectors];
    MKLPACK_UNROLL
    for (int i = 0; i < units * vectors; ++i) sums[i / vectors][i % vectors] = Vec<T>{};

    for (const Term *term = s.terms, *end = s.terms_end; term < end; ++term) {
        Vec<T> frames[vectors];
        MKLPACK_UNROLL
        for (int u = 0; u < units; ++u) {
            const Vec<T> weight = splat(*values_at<T>(weights[u] + term->weight));
            MKLPACK_UNROLL
            for (int v = 0; v < vectors; ++v) {
                if (u == 0 || !share_frames) frames[v] = load(values_at<T>(strips[u] + term->frame) + v * lanes<T>);
                if (share_frames) frames[v] = in_register(frames[v]);
                sums[u][v] = fma(weight, frames[v], sums[u][v]);
            }
        }
    }

    if (s.output_bytes != sizeof(T) || output + width > s.outputs) {
        alignas(64) T spare[units][width];
        MKLPACK_UNROLL
        for (int i = 0; i < units * vectors; ++i)
            store(spare[i / vectors] + i % vectors * lanes<T>, sums[i / vectors][i % vectors]);
        MKLPACK_KEEP_ROLLED
        for (int u = 0; u < units; ++u) finish_singly(s, spare[u], unit + u, output, lesser(width, s.outputs - output));
        return;
    }
    const Finish f = s.finish;
    const Rows y = s.y;
    MKLPACK_UNROLL
    for (int u = 0; u < units; ++u) {
        const T unit_scale = value_or<T>(f.unit_scales, unit + u, 1), bias = value_or<T>(f.bias, unit + u, 0);
        T* to = row_of<T>(y, unit + u) + output;
        MKLPACK_UNROLL
        for (int v = 0; v < vectors; ++v) {
            Vec<T> sum = sums[u][v] * unit_scale + bias;
            if (f.addend.data) sum += load(row_of<const T>(f.addend, unit + u) + output + v * lanes<T>);
            store(to + v * lanes<T>, sum);
        }
    }
}

// Covers the outputs with tiles of one height, narrower ones at the end.
template <class T, int units, int vectors, bool share_frames>
MKLPACK_INLINE void direct_row(const DirectSum& s, Size unit, Size output = 0) {
    for (; output + (vectors - 1) * lanes<T> < s.outputs; output += vectors * lanes<T>)
        direct_tile<T, units, vectors, share_frames>(s, unit, output);
    if constexpr (vectors > 1) direct_row<T, units, vectors / 2, share_frames>(s, unit, output);
}

template <class T>
void direct_sum(const DirectSum& s) {
    constexpr int height = 4, sums = registers * 3 / 4;
    Size unit = 0;
    // Units with frames of their own share a tile only to keep enough sums in flight.
    for (; unit + height <= s.units && (!s.unit_frames || s.outputs < 4 * lanes<T>); unit += height) {
        if (s.unit_frames) direct_row<T, height, 1, false>(s, unit);
        else direct_row<T, height, sums / height, true>(s, unit);
    }
    for (; unit < s.units; ++unit) direct_row<T, 1, 8, false>(s, unit);
}

}  // namespace
}  // namespace MKLPACK_ISA
