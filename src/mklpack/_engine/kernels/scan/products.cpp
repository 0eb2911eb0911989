#include "_engine/kernels/scan/products.h"

namespace MKLPACK_ISA::scans {
namespace {

constexpr Size tall_tile = registers == 32 ? 8 : 6;

template <class T, Size height>
struct Sums {
    Vec<T> left[height] = {}, right[height] = {};

    // Adds a column of a times a row of b, to the rows from `first` on.
    MKLPACK_INLINE void add(const T* a, Size a_stride, const T* b, Size first = 0) {
        const Vec<T> b_left = in_register(load(b)), b_right = in_register(load(b + lanes<T>));
        MKLPACK_UNROLL
        for (Size r = 0; r < height; ++r) {
            if (r < first) continue;
            const Vec<T> factor = splat(a[r * a_stride]);
            left[r] = fma(factor, b_left, left[r]), right[r] = fma(factor, b_right, right[r]);
        }
    }

    MKLPACK_INLINE void write(T* c, Size c_stride, const T* keep, Size keep_stride) const {
        MKLPACK_UNROLL
        for (Size r = 0; r < height; ++r, c += c_stride) {
            if (keep) {
                const Vec<T> factor = splat(keep[r * keep_stride]);
                store(c, fma(factor, load(c), left[r]));
                store(c + lanes<T>, fma(factor, load(c + lanes<T>), right[r]));
            } else {
                store(c, left[r]), store(c + lanes<T>, right[r]);
            }
        }
    }
};

template <class T, Size height>
MKLPACK_INLINE void multiply_tile(T* c, Size c_stride, LeftOperand<T> a, const T* b, Size b_stride, Size k,
                                  const T* keep) {
    Sums<T, height> sums;
    _Pragma("GCC unroll 2") for (; k > 0; --k, a.data += a.column, b += b_stride) sums.add(a.data, a.row, b);
    if (keep) sums.write(c, c_stride, keep, 0);
    else sums.write(c, c_stride, nullptr, 0);
}

}  // namespace

template <class T>
void multiply(Sheet<T> c, LeftOperand<T> a, Sheet<T> b, Size rows, Size k, const T* keep) {
    // As many tall tiles as leave a whole number of short ones.
    Size tall_rows = rows / tall_tile * tall_tile;
    if (tall_rows % band) tall_rows -= tall_tile;
    for (Size column = 0; column < c.width; column += tile_width<T>) {
        const auto left = [=](Size row) MKLPACK_LAMBDA {
            return LeftOperand<T>{a.data + row * a.row, a.row, a.column};
        };
        for (Size row = 0; row < tall_rows; row += tall_tile)
            multiply_tile<T, tall_tile>(c[row] + column, c.stride, left(row), b.data + column, b.stride, k, keep);
        for (Size row = tall_rows; row < rows; row += band)
            multiply_tile<T, band>(c[row] + column, c.stride, left(row), b.data + column, b.stride, k, keep);
    }
}

template <class T>
void multiply_lower(Sheet<T> c, Sheet<T> a, Sheet<T> b, Size rows, const T* keep) {
    for (Size row = 0; row < rows; row += band) {
        for (Size column = 0; column < c.width; column += tile_width<T>) {
            Sums<T, band> sums;
            for (Size s = 0; s < row; ++s) sums.add(a[row] + s, a.stride, b[s] + column);
            MKLPACK_UNROLL
            for (Size i = 0; i < band; ++i) sums.add(a[row] + row + i, a.stride, b[row + i] + column, i);
            sums.write(c[row] + column, c.stride, keep + row, 1);
        }
    }
}

template void multiply(Sheet<float>, LeftOperand<float>, Sheet<float>, Size, Size, const float*);
template void multiply(Sheet<double>, LeftOperand<double>, Sheet<double>, Size, Size, const double*);
template void multiply_lower(Sheet<float>, Sheet<float>, Sheet<float>, Size, const float*);
template void multiply_lower(Sheet<double>, Sheet<double>, Sheet<double>, Size, const double*);

}  // namespace MKLPACK_ISA::scans
