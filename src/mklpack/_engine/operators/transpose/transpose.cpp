#include "_engine/operators/array_pass.h"

int mp_transpose(const Backend* backend, Size count, Size rows, Size columns, const void* x, void* y,
                 const Threads* threads) {
    // A square and its transpose stay in the L2 cache. The last of each axis takes what is left over.
    constexpr Size side = 128;
    const Size down = std::max<Size>(rows / side, 1), across = std::max<Size>(columns / side, 1);
    const Size item = backend->kernels->itemsize;
    char* source = static_cast<char*>(const_cast<void*>(x));
    ArrayPass pass(threads, count * down * across, rows / down * (columns / across));
    return pass.run([&](Size first, Size end, int) {
        for (Size index = first; index < end; ++index) {
            const Size start = index / (down * across) * rows * columns, i = index / across % down, j = index % across;
            const Rows from{source + (start + i * side * columns + j * side) * item, columns * item};
            const Rows to{bytes_on(y, (start + j * side * rows + i * side) * item), rows * item};
            backend->kernels->transpose(from, i + 1 < down ? side : rows - i * side,
                                        j + 1 < across ? side : columns - j * side, to);
        }
    });
}
