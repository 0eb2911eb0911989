// The sum of a convolution as it is defined, with time along the vector lanes. The weights need no packing.
#pragma once

#include "_engine/kernels/convolution/strips.h"

namespace MKLPACK_ISA {
namespace {

template <class T, int units, int vectors>
__attribute__((noinline)) void direct_tile(const DirectSum& s, Size unit, Size output) {
    const char *strip = s.strip + output * Size(sizeof(T)), *weights[units];
    MKLPACK_UNROLL
    for (int u = 0; u < units; ++u) weights[u] = s.weights + (unit + u) * s.unit_bytes;
    Vec<T> sums[units][vectors];
    MKLPACK_UNROLL
    for (int i = 0; i < units * vectors; ++i) sums[i / vectors][i % vectors] = Vec<T>{};

    for (const Term *term = s.terms, *end = s.terms_end; term < end; ++term) {
        const T* frames = values_at<T>(strip + term->frame);
        Vec<T> held[vectors];
        MKLPACK_UNROLL
        for (int v = 0; v < vectors; ++v) held[v] = load(frames + v * lanes<T>);
        MKLPACK_UNROLL
        for (int u = 0; u < units; ++u) {
            const Vec<T> weight = splat(*values_at<T>(weights[u] + term->weight));
            MKLPACK_UNROLL
            for (int v = 0; v < vectors; ++v)
                sums[u][v] = fma(weight, units > 1 ? held[v] = in_register(held[v]) : held[v], sums[u][v]);
        }
    }

    constexpr Size width = vectors * lanes<T>;
    alignas(64) T spare[units * width];
    const bool contiguous = s.output_bytes == sizeof(T);
    const Rows place{row_of<char>(s.sums, unit) + output * s.output_bytes, s.sums.stride};
    const Rows to = contiguous ? place : Rows{reinterpret_cast<char*>(spare), width * sizeof(T)};
    MKLPACK_UNROLL
    for (int i = 0; i < units * vectors; ++i)
        store(row_of<T>(to, i / vectors) + i % vectors * lanes<T>, sums[i / vectors][i % vectors]);
    if (contiguous) return;
    for (Size u = 0, count = lesser(width, s.outputs - output), apart = s.output_bytes; u < units; ++u)
        for (Size i = 0; i < count; ++i) memcpy(row_of<char>(place, u) + i * apart, spare + u * width + i, sizeof(T));
}

// Covers the outputs with tiles of one height, narrower ones at the end.
template <class T, int units, int vectors = int(lesser(8, registers * 3 / 4 / units))>
MKLPACK_INLINE void direct_row(const DirectSum& s, Size unit, Size output = 0) {
    for (; output + (vectors - 1) * lanes<T> < s.outputs; output += vectors * lanes<T>)
        direct_tile<T, units, vectors>(s, unit, output);
    if constexpr (vectors > 1) direct_row<T, units, vectors / 2>(s, unit, output);
}

template <class T>
void direct_sum(const DirectSum& s) {
    Size unit = 0;
    for (; unit + 4 <= s.units; unit += 4) direct_row<T, 4>(s, unit);
    for (; unit < s.units; ++unit) direct_row<T, 1>(s, unit);
}

}  // namespace
}  // namespace MKLPACK_ISA
