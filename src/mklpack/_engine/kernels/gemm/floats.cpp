// Float32 and float64 products: packing, and the sums that make weight gradients.
#include "_engine/kernels/exports.h"
#include "_engine/kernels/gemm/floats.h"

namespace MKLPACK_ISA {
namespace {

// For a left operand that is stored transposed: a tile's values for one k lie side by side.
template <class T>
struct Columns : Floats<T> {
    static constexpr int rows = lesser(6, Floats<T>::rows);
    static constexpr Size left_bytes = rows * sizeof(T);
    static constexpr bool cached = true;
};

// Copies k rows of m columns into the operands of Columns tiles, which are tile_bytes apart.
template <class T>
MKLPACK_INLINE void copy_strip(const char* a, Size stride, Size k, Size m, char* strip, Size tile_bytes) {
    constexpr Size bytes = Columns<T>::left_bytes;
    const Size tiles = m / Columns<T>::rows, rest = m % Columns<T>::rows;
    constexpr Size moved = bytes <= 16 ? 16 : bytes <= 32 ? 32 : 64, values = moved / Size(sizeof(T));
    const Size padded = moved <= vector_bytes && m >= values ? (m - values) / Columns<T>::rows + 1 : 0;
    for (Size line = 0; line < k; ++line, a += stride, strip += bytes) {
        // One move where the row has enough for it; the next line overwrites the excess.
        using Moved = typename VectorOf<T, moved>::unaligned;
        for (Size t = 0; t < padded; ++t)
            *reinterpret_cast<Moved*>(strip + t * tile_bytes) = *reinterpret_cast<const Moved*>(a + t * bytes);
        for (Size t = padded; t < tiles; ++t) memcpy(strip + t * tile_bytes, a + t * bytes, bytes);
        if (rest) memcpy(strip + tiles * tile_bytes, a + tiles * bytes, size_t(rest) * sizeof(T));
    }
}

// With so few rows, the time goes into writing c, which is quickest in the order of memory.
template <class T>
void outer_product_of_few(const Outer o) {
    for (Size i = 0; i < o.m; ++i) {
        T* c = row_of<T>(o.c, i);
        for_vectors<T>(o.n, [&](Size j, auto count) MKLPACK_LAMBDA {
            Vec<T> sum{};
            for (Size r = 0; r < o.rows; ++r)
                sum = fma(splat(row_of<const T>(o.a, r)[i]), load(row_of<const T>(o.b, r) + j, count), sum);
            store(c + j, o.accumulate ? sum + load(c + j, count) : sum, count);
        });
    }
}

// Writes the transpose of up to lanes<T> rows of `length` elements: `length` vectors, zero beyond `rows`.
template <class T>
MKLPACK_INLINE void transpose_strip(const char* from, Size from_stride, Size rows, Size length, char* to,
                                    Size to_stride) {
    Vec<T> square[lanes<T>];
    Size i = 0;
    for (; rows == lanes<T> && i + lanes<T> <= length; i += lanes<T>) {
        MKLPACK_UNROLL
        for (Size r = 0; r < lanes<T>; ++r) square[r] = load(reinterpret_cast<const T*>(from + r * from_stride) + i);
        transpose<T>(square);
        MKLPACK_UNROLL
        for (Size r = 0; r < lanes<T>; ++r) store(reinterpret_cast<T*>(to + (i + r) * to_stride), square[r]);
    }
    for (; i < length; i += lanes<T>) {
        const Size count = lesser(lanes<T>, length - i);
        for (Size r = 0; r < lanes<T>; ++r)
            square[r] = r < rows ? load(reinterpret_cast<const T*>(from + r * from_stride) + i, count) : Vec<T>{};
        transpose<T>(square);
        for (Size r = 0; r < count; ++r) store(reinterpret_cast<T*>(to + (i + r) * to_stride), square[r]);
    }
}

template <class T>
MKLPACK_OUT_OF_LINE void pack_transposed(const Plain& w, void* packed) {
    const Size padded = round_up(w.gates * round_up(w.units, lanes<T>), panel_columns<T>);
    for (Size column = 0, unit = 0; column < padded; unit += lanes<T>) {
        for (Size gate = 0; gate < w.gates && column < padded; ++gate, column += lanes<T>) {
            const Size row = gate * w.all_units + w.unit + lesser(unit, w.units - 1);
            transpose_strip<T>(row_of<char>(w.b, row), w.b.stride, lesser(lanes<T>, w.units - unit), w.k,
                               place_of<T>(packed, w.k, 0, column), line_bytes);
        }
    }
}

template <class T>
int pack(Rows b, int transposed, Size k, Size m, void* packed) {
    if (transposed) return pack_transposed<T>(Plain{b, 1, k, 1, m, 0, m}, packed), 0;
    const Size padded = round_up(m, panel_columns<T>);
    for (Size line = 0; line < k; ++line) {
        const T* row = row_of<const T>(b, line);
        const auto put = [&](Size i, Vec<T> v) { store(reinterpret_cast<T*>(place_of<T>(packed, k, line, i)), v); };
        for_vectors<T>(m, [&](Size i, auto count) { put(i, load(row + i, count)); });
        for (Size i = round_up(m, lanes<T>); i < padded; i += lanes<T>) put(i, Vec<T>{});
    }
    return 0;
}

}  // namespace

template <class T>
const Format* float_format() {
    static constexpr Format format{block_columns<T>, packed_bytes<Floats<T>>, pack<T>, nullptr, nullptr,
                                   multiply<Floats<T>>, 0, 1};
    return &format;
}

template <class T>
void pack_plain(const Plain* w, void* packed) {
    if (w->transposed) pack_transposed<T>(*w, packed);
    else pack<T>(Rows{w->b.data + w->unit * Size(sizeof(T)), w->b.stride}, 0, w->k, w->units, packed);
}

// A piece of b is packed to stay in L2, and strips of a's columns pass over it.
template <class T>
void outer_product(const Outer* outer, void* scratch) {
    using Scheme = Columns<T>;
    const Outer o = *outer;
    if (o.rows <= 2) return outer_product_of_few<T>(o);
    constexpr Size item = sizeof(T), depth = 256, width = 16 * panel_columns<T>, height = 48;
    constexpr Size piece_bytes = 16 * panel_bytes<Scheme>(depth), tile_bytes = depth * Scheme::left_bytes + line_bytes;
    constexpr Size group = panels_for<Scheme>(Scheme::rows), group_columns = group * panel_columns<T>;
    static_assert(piece_bytes + height / Scheme::rows * tile_bytes <= OUTER_SCRATCH_BYTES);
    char* strip = static_cast<char*>(scratch) + piece_bytes;

    const Size even_depth = even_share(o.rows, depth);
    const Size even_width = round_up(even_share(o.n, width), panel_columns<T>);
    for (Size row = 0; row < o.rows; row += even_depth) {
        const Size k = lesser(even_depth, o.rows - row);
        const Span span{0, k, item, panel_bytes<Scheme>(k), o.c.stride, o.c.stride, 0, 0};
        for (Size j = 0; j < o.n; j += even_width) {
            const Size n = lesser(even_width, o.n - j);
            pack<T>(Rows{o.b.data + row * o.b.stride + j * item, o.b.stride}, 0, k, n, scratch);
            const Size fetches = divide_up(k, divide_up(n, group_columns) * (height / Scheme::rows));
            for (Size i = 0; i < o.m; i += height) {
                const Size m = lesser(height, o.m - i);
                const char* a = o.a.data + row * o.a.stride + i * item;
                copy_strip<T>(a, o.a.stride, k, m, strip, tile_bytes);
                // A few rows of the next strip are fetched before each tile: the processor cannot guess them.
                Size fetched = i + height < o.m ? 0 : k;
                for (Size column = 0; column < n; column += group_columns) {
                    const char* b = static_cast<char*>(scratch) + column / panel_columns<T> * span.panel_stride;
                    for (Size r = 0; r < m; r += Scheme::rows) {
                        for (const Size end = lesser(fetched + fetches, k); fetched < end; ++fetched)
                            for (Size byte = height * item; byte < 2 * height * item; byte += line_bytes)
                                __builtin_prefetch(a + fetched * o.a.stride + byte, 0, 2);
                        char* c = o.c.data + (i + r) * o.c.stride + (j + column) * item;
                        const char* left = strip + r / Scheme::rows * tile_bytes;
                        tile_row<Scheme, group>(lesser(Scheme::rows, m - r), span, left, b, c,
                                                row || o.accumulate ? c : nullptr, lesser(group_columns, n - column));
                    }
                }
            }
        }
    }
}

// Short runs are summed as they are, and the runs in double.
template <class T>
void column_sums(Rows a, Rows b, Size rows, Size m, double* totals) {
    constexpr Size run = 32, width = 4096 / sizeof(T);
    // Along the rows, which is the order that memory serves best.
    for (Size first = 0; first < m; first += width) {
        const Size columns = lesser(width, m - first);
        for (Size start = 0; start < rows; start += run) {
            alignas(64) T sums[width];
            for_vectors<T>(columns, [&](Size i, auto) { store(sums + i, Vec<T>{}); });
            const auto add_rows = [&](Size r, auto height) MKLPACK_LAMBDA {
                const Size a_stride = a.stride, b_stride = b.stride;
                const char *left = row_of<char>(a, r), *right = b.data ? row_of<char>(b, r) : nullptr;
                for_vectors<T>(columns, [&](Size i, auto count) MKLPACK_LAMBDA {
                    const auto at = [&](const char* row) MKLPACK_LAMBDA {
                        return load(reinterpret_cast<const T*>(row) + first + i, count);
                    };
                    Vec<T> sum = load(sums + i);
                    MKLPACK_UNROLL
                    for (int j = 0; j < decltype(height)::value; ++j)
                        sum += right ? at(left + j * a_stride) * at(right + j * b_stride) : at(left + j * a_stride);
                    store(sums + i, sum);
                });
            };
            Size r = start;
            for (; r + 4 <= lesser(start + run, rows); r += 4) add_rows(r, std::integral_constant<int, 4>{});
            for (; r < lesser(start + run, rows); ++r) add_rows(r, std::integral_constant<int, 1>{});
            for_vectors<double>(columns, [&](Size i, auto count) {
                typename VectorOf<T, lanes<double> * sizeof(T)>::type part;
                memcpy(&part, sums + i, sizeof part);
                store(totals + first + i, load(totals + first + i, count) + __builtin_convertvector(part, Vec<double>),
                      count);
            });
        }
    }
}

template const Format* float_format<float>();
template const Format* float_format<double>();
template void outer_product<float>(const Outer*, void*);
template void outer_product<double>(const Outer*, void*);
template void column_sums<float>(Rows, Rows, Size, Size, double*);
template void column_sums<double>(Rows, Rows, Size, Size, double*);
template void pack_plain<float>(const Plain*, void*);
template void pack_plain<double>(const Plain*, void*);

}  // namespace MKLPACK_ISA
