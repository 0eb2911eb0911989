// The register-tiled product on packed panels, for every precision.
//
// A packed block is a run of panels. A panel is one cache line wide (16 floats) and holds its lines in order of k,
// so a tile reads each of its panels as one straight stream. A lane of a line holds Scheme::depth consecutive k.
//
// Each output is summed in order of k, in spans whose ends depend on k alone. So its bits are the same in any tile,
// and whatever the rows around it.
//
// A Scheme supplies the arithmetic:
//   Out, Sum        the output element and the accumulator vector
//   depth, span     the k in one lane, and the lines summed before the accumulators are added to the output
//   sums, rows      the accumulators and the rows that a tile has registers for
//   cached          whether the panels are in cache already
//   header          bytes in front of each panel, such as scales
//   left_bytes, left_header   bytes of a row for each line, and in front of the row
//   parts           the multiply-adds that a line's vector is taken apart into
//   left, right     load a row's values, and a vector of weights, for one part
//   step, result    multiply-add them, and turn an accumulator into output
#pragma once

#include "_engine/kernels/simd/vec.h"

namespace MKLPACK_ISA {

constexpr Size line_bytes = 64;
constexpr int line_vectors = line_bytes / vector_bytes;
template <class T> constexpr Size panel_columns = line_bytes / Size(sizeof(T));

// An odd count of lines keeps the streams of neighbouring panels out of each other's cache sets.
template <class Scheme>
constexpr Size panel_bytes(Size k) {
    return ((divide_up(k, Scheme::depth) + Scheme::header / line_bytes) | 1) * line_bytes;
}

template <class Scheme>
size_t packed_bytes(Size k, Size m) {
    return size_t(panel_bytes<Scheme>(k)) * size_t(divide_up(m, panel_columns<typename Scheme::Out>));
}

// What all tiles of one span share.
struct Span {
    Size first, lines;
    Size a_stride, panel_stride, c_stride;
    Size add_stride;  // 0 when adding a bias
    Size ahead, ahead_step;  // where prefetching starts, from the tile's first line, and how it moves with each
};

// Stores the first columns of a tile that overhangs c.
template <class T>
MKLPACK_OUT_OF_LINE void finish_edge(const Span& span, const T* results, Size width, Size rows, Size columns,
                                           char* c, const char* add) {
    for (Size r = 0; r < rows; ++r) {
        for_vectors<T>(columns, [&](Size i, auto count) MKLPACK_LAMBDA {
            Vec<T> sum = load(results + r * width + i);
            if (add) sum += load(reinterpret_cast<const T*>(add + r * span.add_stride) + i, count);
            store(reinterpret_cast<T*>(c + r * span.c_stride) + i, sum, count);
        });
    }
}

// Whether a Scheme has a loop of its own, sum_span, for a tile of this shape.
template <class Scheme, int rows, int panels> constexpr bool has_own_loop = false;

// c = a times `panels` panels, plus add if there is one; only the first `columns` are stored.
template <class Scheme, int rows, int panels>
MKLPACK_OUT_OF_LINE void tile(const Span& span, const char* a, const char* b, char* c, const char* add,
                                    Size columns) {
    using T = typename Scheme::Out;
    constexpr int width = panels * line_vectors;
    const Size a_stride = span.a_stride, panel_stride = span.panel_stride;
    typename Scheme::Sum sums[rows][width];
    MKLPACK_UNROLL
    for (int r = 0; r < rows; ++r) {
        MKLPACK_UNROLL
        for (int v = 0; v < width; ++v) sums[r][v] = typename Scheme::Sum{};
        if constexpr (rows > 3) __builtin_prefetch(c + r * span.c_stride, 1);
    }
    const auto offset = [&](int v) MKLPACK_LAMBDA {
        return v / line_vectors * panel_stride + v % line_vectors * vector_bytes;
    };

    const char* line = b + Scheme::header + span.first * line_bytes;
    const char* values = a + span.first * Scheme::left_bytes;
    const char* ahead = line + span.ahead;
    const Size ahead_step = span.ahead_step;
    [[maybe_unused]] const auto add_line = [&]() MKLPACK_LAMBDA {
        if constexpr (rows > 1 && panels < 8 && !Scheme::cached) {  // the widest keep memory busy by themselves
            MKLPACK_UNROLL
            for (int p = 0; p < panels; ++p) __builtin_prefetch(ahead + p * panel_stride);
            ahead += ahead_step;
        }
        MKLPACK_UNROLL
        for (int part = 0; part < Scheme::parts; ++part) {
            const auto value = [&](int r) MKLPACK_LAMBDA { return Scheme::left(values + r * a_stride + part * 4); };
            const auto weights = [&](int v) MKLPACK_LAMBDA {
                const auto vector = Scheme::right(line + offset(v), part);
                return rows > 1 ? in_register(vector) : vector;  // one row can take it straight from memory
            };
            // Whichever operand needs fewer registers is held while the other passes through one.
            if constexpr (rows < width) {
                decltype(value(0)) held[rows];
                MKLPACK_UNROLL
                for (int r = 0; r < rows; ++r) held[r] = value(r);
                MKLPACK_UNROLL
                for (int v = 0; v < width; ++v) {
                    const auto passing = weights(v);
                    MKLPACK_UNROLL
                    for (int r = 0; r < rows; ++r) sums[r][v] = Scheme::step(sums[r][v], held[r], passing);
                }
            } else {
                decltype(weights(0)) held[width];
                MKLPACK_UNROLL
                for (int v = 0; v < width; ++v) held[v] = weights(v);
                MKLPACK_UNROLL
                for (int r = 0; r < rows; ++r) {
                    const auto passing = value(r);
                    MKLPACK_UNROLL
                    for (int v = 0; v < width; ++v) sums[r][v] = Scheme::step(sums[r][v], passing, held[v]);
                }
            }
            // Read again, a line need not keep registers from one part to the next.
            if constexpr (Scheme::parts > 1) asm("" : "+r"(line));
        }
        line += line_bytes, values += Scheme::left_bytes;
    };
    if constexpr (has_own_loop<Scheme, rows, panels>) {
        Scheme::sum_span(sums, span, a, b);
    } else if constexpr (rows * width > 16 && std::is_integral_v<Element<typename Scheme::Sum>>) {
        // Copies of so large a tile of dot products only make it slower.
        MKLPACK_KEEP_ROLLED
        for (Size left = span.lines; left > 0; --left) add_line();
    } else {
        _Pragma("GCC unroll 4")
        for (Size left = span.lines; left > 0; --left) add_line();
    }

    // All before any store, after which a Scheme's scales would have to be read again.
    Vec<T> results[rows][width];
    MKLPACK_UNROLL
    for (int v = 0; v < width; ++v) {
        MKLPACK_UNROLL
        for (int r = 0; r < rows; ++r)
            results[r][v] = in_register(Scheme::result(sums[r][v], a + r * a_stride, b + offset(v)));
    }
    // Calls body(result, its place) over a matrix. Left to itself, GCC works out every address first, and spills them.
    const auto over = [&](auto* row, Size stride, auto body) MKLPACK_LAMBDA {
        MKLPACK_UNROLL
        for (int r = 0; r < rows; ++r, row += stride) {
            asm volatile("" : "+r"(row));
            MKLPACK_UNROLL
            for (int v = 0; v < width; ++v) body(results[r][v], row + v * vector_bytes);
        }
    };
    const bool whole = columns >= width * lanes<T>;
    alignas(64) T spare[rows * width * lanes<T>];
    if (whole && add) {
        over(add, span.add_stride, [](Vec<T>& sum, const char* p) MKLPACK_LAMBDA {
            sum += load(reinterpret_cast<const T*>(p));
        });
    }
    over(whole ? c : reinterpret_cast<char*>(spare), whole ? span.c_stride : width * vector_bytes,
         [](Vec<T>& sum, char* p) MKLPACK_LAMBDA { store(reinterpret_cast<T*>(p), sum); });
    if (!whole) finish_edge(span, spare, width * lanes<T>, rows, columns, c, add);
}

// The fewer the rows, the more panels a tile takes, to keep enough independent sums in flight.
template <class Scheme>
constexpr int panels_for(Size rows) {
    int panels = 1;
    while (2 * panels * line_vectors <= 8 && rows * 2 * panels * line_vectors <= Scheme::sums) panels *= 2;
    return panels;
}

// A Scheme's tiles, by rows - 1 and by the logarithm of their panels, up to `widest`.
template <class Scheme, int widest>
struct Tiles {
    decltype(&tile<Scheme, 1, 1>) of[Scheme::rows][4] = {};
    int widest_of[Scheme::rows] = {};

    constexpr Tiles() { add<Scheme::rows, 0>(); }

    template <int rows, int logarithm>
    constexpr void add() {
        of[rows - 1][logarithm] = tile<Scheme, rows, 1 << logarithm>;
        widest_of[rows - 1] = logarithm;
        if constexpr (2 << logarithm <= lesser(widest, panels_for<Scheme>(rows))) add<rows, logarithm + 1>();
        else if constexpr (rows > 1) add<rows - 1, 0>();
    }
};

// As tile_row, for one row. In a stream's step, calls through the table would cost a tenth of the time.
template <class Scheme, int panels>
MKLPACK_INLINE void tile_one_row(const Span& span, const char* a, const char* b, char* c, const char* add,
                                 Size columns) {
    constexpr Size each = panel_columns<typename Scheme::Out>;
    for (; columns > (panels - 1) * each; columns -= panels * each) {
        tile<Scheme, 1, panels>(span, a, b, c, add, columns);
        b += panels * span.panel_stride;
        c += panels * line_bytes;
        if (add) add += panels * line_bytes;
    }
    if constexpr (panels > 1) tile_one_row<Scheme, panels / 2>(span, a, b, c, add, columns);
}

// Covers `columns` with tiles of one height, narrower ones at the end.
template <class Scheme, int widest = panels_for<Scheme>(1)>
MKLPACK_INLINE void tile_row(Size rows, const Span& span, const char* a, const char* b, char* c, const char* add,
                             Size columns) {
    if (rows == 1) return tile_one_row<Scheme, lesser(widest, panels_for<Scheme>(1))>(span, a, b, c, add, columns);
    static constexpr Tiles<Scheme, widest> tiles;
    constexpr Size each = panel_columns<typename Scheme::Out>;
    // With a short sum, looking up the commonest tile would cost a few per cent.
    constexpr int usual = panels_for<Scheme>(Scheme::rows);
    if (rows == Scheme::rows && columns == usual * each)
        return tile<Scheme, Scheme::rows, usual>(span, a, b, c, add, columns);
    for (int logarithm = tiles.widest_of[rows - 1]; columns > 0; --logarithm) {
        for (const Size panels = 1 << logarithm; columns > (panels - 1) * each; columns -= panels * each) {
            tiles.of[rows - 1][logarithm](span, a, b, c, add, columns);
            b += panels * span.panel_stride;
            c += panels * line_bytes;
            if (add) add += panels * line_bytes;
        }
    }
}

template <class Scheme>
void multiply(const Product* product) {
    const Product& p = *product;
    using T = typename Scheme::Out;
    // Rows are shared out evenly: 7 are 4 + 3, which are both fast, not 6 + 1.
    const Size tiles = divide_up(p.rows, Scheme::rows);
    Size height = Scheme::rows;  // found without a division, which a small product would feel
    while (height * tiles > p.rows) --height;
    const Size taller = p.rows - height * tiles;
    const Size group = panels_for<Scheme>(height), group_columns = group * panel_columns<T>;
    const Size groups = (p.m + group_columns - 1) >> __builtin_ctzll(group_columns);
    const Size lines = divide_up(p.k, Scheme::depth);
    const Size span_lines = even_share(lines, Scheme::span);  // int16's scales rely on these spans

    Span span{0, 0, p.a.stride, panel_bytes<Scheme>(p.k), p.c.stride, 0, 0, line_bytes};
    if (tiles > 1) span.ahead_step /= tiles;
    const Size next_group = (p.descending ? -group : group) * span.panel_stride;
    do {
        const bool onto_c = p.accumulate || span.first > 0;
        span.lines = lesser(span_lines, lines - span.first);
        span.add_stride = onto_c ? span.c_stride : 0;
        for (Size g = 0; g < groups; ++g) {
            const Size panel = (p.descending ? groups - 1 - g : g) * group;
            const Size columns = lesser(group_columns, p.m - panel * panel_columns<T>);
            const char* b = static_cast<const char*>(p.packed) + panel * span.panel_stride;
            const char* bias = p.bias ? static_cast<const char*>(p.bias) + panel * line_bytes : nullptr;
            // A lone tile fetches just ahead of itself. Several share out the fetching of what they read next.
            if (tiles == 1) span.ahead = 24 * line_bytes;
            else if (g < groups - 1) span.ahead = next_group;
            else if (span.first + span_lines < lines) span.ahead = span_lines * line_bytes - g * next_group;
            else span.ahead = next_group - span.first * line_bytes;  // the next block follows this one
            for (Size t = 0, row = 0; t < tiles; ++t, span.ahead += span.lines * span.ahead_step) {
                const Size rows = height + (t < taller);
                char* c = p.c.data + row * span.c_stride + panel * line_bytes;
                tile_row<Scheme>(rows, span, p.a.data + row * span.a_stride + Scheme::left_header, b, c,
                                 onto_c ? c : bias, columns);
                row += rows;
            }
        }
        span.first += span_lines;
    } while (span.first < lines);
}

// A tile's width at several rows.
template <class T> constexpr Size block_columns = 4 * panel_columns<T>;

}  // namespace MKLPACK_ISA
