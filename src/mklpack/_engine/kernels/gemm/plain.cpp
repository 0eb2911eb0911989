// Products on weights as their owner keeps them. With a few rows, reading the weights once beats packing them first.
#include "_engine/kernels/exports.h"

namespace MKLPACK_ISA {
namespace {

constexpr int most_rows = registers / 8;

// Writes `count` of a row's results, onto the product's c or bias.
template <class T>
MKLPACK_INLINE void finish(const Product& p, Size row, Size column, Vec<T> sum, Size count) {
    T* c = row_of<T>(p.c, row) + column;
    const T* add = p.accumulate ? c : p.bias ? static_cast<const T*>(p.bias) + column : nullptr;
    if (count == lanes<T>) store(c, add ? sum + load(add) : sum);
    else store(c, add ? sum + load(add, count) : sum, count);
}

// Adds up the lanes of n vectors in part, so that lane i belongs to vector i / span % n.
template <Size span, Size n, class V>
MKLPACK_INLINE V fold(const V* vectors) {
    if constexpr (n == 1) {
        return vectors[0];
    } else {
        V low = fold<span, n / 2>(vectors), high = fold<span, n / 2>(vectors + n / 2);
        swap_blocks<span * n / 2>(low, high, std::make_index_sequence<lanes<Element<V>>>{});
        return low + high;
    }
}

// One vector of outputs in each of `rows` rows: the dot products with `units` rows of weights, a few at a time.
template <class T, int rows>
MKLPACK_OUT_OF_LINE void dot_tile(const Product& p, Size row, Size column, Rows weights, Size units, Size k,
                                        Size stored) {
    constexpr Size few = lesser(4, lanes<T>), groups = lanes<T> / few;
    Vec<T> folded[rows][groups];
    MKLPACK_KEEP_ROLLED
    for (Size group = 0; group < groups; ++group) {
        const T* w[few];
        MKLPACK_UNROLL
        for (Size u = 0; u < few; ++u) w[u] = row_of<const T>(weights, lesser(group * few + u, units - 1));
        Vec<T> sums[rows][few] = {};
        for_vectors<T>(k, [&](Size i, auto count) MKLPACK_LAMBDA {
            Vec<T> held[few];
            MKLPACK_UNROLL
            for (Size u = 0; u < few; ++u) held[u] = in_register(load(w[u] + i, count));
            MKLPACK_UNROLL
            for (int r = 0; r < rows; ++r) {
                const Vec<T> value = in_register(load(row_of<const T>(p.a, row + r) + i, count));
                MKLPACK_UNROLL
                for (Size u = 0; u < few; ++u) sums[r][u] = fma(value, held[u], sums[r][u]);
            }
        });
        MKLPACK_UNROLL
        for (int r = 0; r < rows; ++r) folded[r][group] = fold<1, few>(sums[r]);
    }
    MKLPACK_KEEP_ROLLED
    for (int r = 0; r < rows; ++r) finish<T>(p, row + r, column, fold<few, groups>(folded[r]), stored);
}

// `width` vectors of outputs in each of `rows` rows, from weights that have a row for each k.
template <class T, int rows, int width, class Count>
MKLPACK_OUT_OF_LINE void sum_tile(const Product& p, Size row, Size column, Rows weights, Size k, Count count) {
    Vec<T> sums[rows][width] = {};
    for (Size i = 0; i < k; ++i) {
        Vec<T> held[width];
        MKLPACK_UNROLL
        for (int v = 0; v < width; ++v) held[v] = load(row_of<const T>(weights, i) + column + v * lanes<T>, count);
        MKLPACK_UNROLL
        for (int r = 0; r < rows; ++r) {
            const Vec<T> value = splat(row_of<const T>(p.a, row + r)[i]);
            MKLPACK_UNROLL
            for (int v = 0; v < width; ++v) sums[r][v] = fma(value, held[v], sums[r][v]);
        }
    }
    Vec<T> results[rows * width];
    memcpy(results, sums, sizeof sums);
    MKLPACK_KEEP_ROLLED
    for (int i = 0; i < rows * width; ++i)
        finish<T>(p, row + i / width, column + i % width * lanes<T>, results[i], lanes_in<T>(count));
}

// Calls tile(height, row) to cover the rows, with heights that are powers of two.
template <int height = most_rows, class Tile>
MKLPACK_INLINE void cover_rows(Size row, Size rows, Tile tile) {
    for (; row + height <= rows; row += height) tile(std::integral_constant<int, height>{}, row);
    if constexpr (height > 1) cover_rows<height / 2>(row, rows, tile);
}

}  // namespace

template <class T>
void multiply_plain(const Plain* plain, const Product* product) {
    const Plain& w = *plain;
    const Product& p = *product;
    if (w.transposed) {
        const Size vectors = divide_up(w.units, lanes<T>), pieces = vectors * w.gates;
        for (Size i = 0; i < pieces; ++i) {  // in the order of memory, or against it
            const Size piece = p.descending ? pieces - 1 - i : i, gate = piece / vectors;
            const Size unit = piece % vectors * lanes<T>, units = lesser(lanes<T>, w.units - unit);
            const Rows weights{row_of<char>(w.b, gate * w.all_units + w.unit + unit), w.b.stride};
            cover_rows(0, p.rows, [&](auto height, Size row) {
                dot_tile<T, height>(p, row, unit * w.gates + gate * lanes<T>, weights, units, w.k,
                                    w.gates > 1 ? lanes<T> : units);
            });
        }
        return;
    }
    const Rows weights{w.b.data + w.unit * Size(sizeof(T)), w.b.stride};
    Size column = 0;
    for (; column + 4 * lanes<T> <= w.units; column += 4 * lanes<T>)
        cover_rows(0, p.rows,
                   [&](auto height, Size row) { sum_tile<T, height, 4>(p, row, column, weights, w.k, Whole{}); });
    for (; column < w.units; column += lanes<T>) {
        const Size count = lesser(lanes<T>, w.units - column);
        cover_rows(0, p.rows,
                   [&](auto height, Size row) { sum_tile<T, height, 1>(p, row, column, weights, w.k, count); });
    }
}

template void multiply_plain<float>(const Plain*, const Product*);
template void multiply_plain<double>(const Plain*, const Product*);

}  // namespace MKLPACK_ISA
