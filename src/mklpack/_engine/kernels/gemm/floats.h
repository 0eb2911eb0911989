// The arithmetic of float32 and float64 tiles, and where their packed weights lie.
#pragma once

#include "_engine/kernels/gemm/panels.h"

namespace MKLPACK_ISA {

template <class T>
struct Floats {
    using Out = T;
    using Sum = Vec<T>;
    // Restarting the sum every 512 terms keeps the error of a long one near that of a short one.
    static constexpr Size depth = 1, span = 512, header = 0, left_bytes = sizeof(T), left_header = 0;
    static constexpr bool cached = false;
    static constexpr int parts = 1, sums = registers * 3 / 4,
                         rows = lesser(sizeof(T) == 4 ? 8 : 6, sums / line_vectors);

    static MKLPACK_INLINE Sum left(const char* p) { return splat(*reinterpret_cast<const T*>(p)); }
    static MKLPACK_INLINE Sum right(const char* p, int) { return load(reinterpret_cast<const T*>(p)); }
    static MKLPACK_INLINE Sum step(Sum sum, Sum a, Sum b) { return fma(a, b, sum); }
    static MKLPACK_INLINE Sum result(Sum sum, const char*, const char*) { return sum; }
};

template <class T>
MKLPACK_INLINE char* place_of(const void* packed, Size k, Size line, size_t column) {
    return static_cast<char*>(const_cast<void*>(packed)) + column / panel_columns<T> * panel_bytes<Floats<T>>(k) +
           line * line_bytes + column % panel_columns<T> * sizeof(T);
}

}  // namespace MKLPACK_ISA
