// Turns a whole matrix.
#include "_engine/kernels/exports.h"

namespace MKLPACK_ISA {

// It is quick where both axes are at least a vector long.
template <class T>
void transpose_matrix(Rows from, Size rows, Size columns, Rows to) {
    constexpr Size side = lanes<T>;
    const auto in = [=](Size r, Size c) MKLPACK_LAMBDA { return row_of<const T>(from, r) + c; };
    const auto out = [=](Size r, Size c) MKLPACK_LAMBDA { return row_of<T>(to, c) + r; };
    const auto value = [=](Size r, Size c) MKLPACK_LAMBDA { *out(r, c) = *in(r, c); };
    // The last square of each axis overlaps the one before it.
    const auto square = [=](Size r, Size c) MKLPACK_LAMBDA {
        r = lesser(r, rows - side), c = lesser(c, columns - side);
        Vec<T> vectors[side];
        MKLPACK_UNROLL
        for (Size i = 0; i < side; ++i) vectors[i] = load(in(r + i, c));
        transpose<T>(vectors);
        MKLPACK_UNROLL
        for (Size i = 0; i < side; ++i) store(out(r, c + i), vectors[i]);
    };
    const auto walk = [=](auto visit, Size step, bool along_rows) MKLPACK_LAMBDA {
        for (Size i = 0; i < (along_rows ? rows : columns); i += step)
            for (Size j = 0; j < (along_rows ? columns : rows); j += step)
                visit(along_rows ? i : j, along_rows ? j : i);
    };
    // Rows that lie far apart may share their cache sets, so each is finished before the next is begun.
    if (rows >= side && columns >= side) walk(square, side, from.stride > to.stride);
    else if (rows < columns) walk(value, 1, true);
    else walk(value, 1, false);
}

template void transpose_matrix<float>(Rows, Size, Size, Rows);
template void transpose_matrix<double>(Rows, Size, Size, Rows);

}  // namespace MKLPACK_ISA
