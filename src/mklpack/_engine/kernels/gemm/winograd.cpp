// int16 for AMD's AVX-512, where two of the four vector pipes can add but not multiply. Winograd's inner product
// (1968) puts them to work. For a row's words x and y, and a unit's words u and v, in two neighbouring lines:
//
//     x u + y v = (x + v)(y + u) - x y - u v
//
// The last two terms are each summed once, when the row or the unit is rounded. All of it is exact modulo 2^32, so the
// bits are the same in any tile. Half of a tile's sums are taken this way, which keeps all four pipes busy.
//
// x + v must fit 16 bits, so a peak gets half the range. A stack's states do not miss that bit, but raw features do.
#include "_engine/kernels/gemm/vnni.h"

namespace MKLPACK_ISA {
namespace {

using Wrapping = Vec<uint32_t>;

MKLPACK_INLINE Words plus(Words a, Words b) { return Words(Vec<int16_t>(a) + Vec<int16_t>(b)); }

// Each span's own terms go in a slot, counted back from the end of the panel. All spans but the last are more than
// half full, so they never share one. A row has a word for each line of a panel, so its slots lie likewise.
constexpr Size slot_of(Size first_line) { return 1 + first_line / (int16_most_pairs / 2); }
constexpr Size row_bytes(Size panel_stride) { return panel_stride / line_bytes * 4; }
constexpr Size slots_for(Size lines) { return lines > int16_most_pairs ? slot_of(lines) : 1; }

// Writes minus the sum of x y over each span of k values. A span's odd last line takes no part.
void write_own_terms(const char* values, Size k, char* end, Size slot_bytes) {
    const Size lines = divide_up(k, 2), span = int16_span(k) / 2;
    for (Size first = 0; first < lines; first += span) {
        const int32_t* words = reinterpret_cast<const int32_t*>(values) + first;
        Words sums{};
        for_vectors<int32_t>(lesser(span, lines - first) & -2, [&](Size i, auto count) MKLPACK_LAMBDA {
            const Words both = load(words + i, count);
            sums = VnniInt16::step(sums, both, Words(Vec<uint64_t>(both) >> 32));
        });
        const uint32_t total = -sum_of_lanes(Wrapping(sums));
        memcpy(end - slot_of(first) * slot_bytes, &total, 4);
    }
}

struct Winograd : VnniInt16 {
    static constexpr float most = int16_most / 2 - 1;

    static void round_unit(const float* weights, Size k, char* values, char* lane);
    static void round_row(const float* row, Size k, char* out);

    template <int height>
    static MKLPACK_INLINE void sum_span(Words (&sums)[height][4], const Span& span, const char* a, const char* b) {
        const Size a_stride = span.a_stride, panel_stride = span.panel_stride, slot = slot_of(span.first);
        const auto each = [](auto body) MKLPACK_LAMBDA {
            MKLPACK_UNROLL
            for (int r = 0; r < height; ++r) {
                MKLPACK_UNROLL
                for (int v = 0; v < 4; ++v) body(r, v);
            }
        };
        each([&](int r, int v) MKLPACK_LAMBDA {
            if (v >= 2) return;
            sums[r][v] = Words(Wrapping(left(a + r * a_stride + row_bytes(panel_stride) - slot * 4)) +
                               read<Wrapping>(b + (v + 1) * panel_stride - slot * line_bytes));
        });

        const char* line = b + header + span.first * line_bytes;
        const char* values = a + span.first * left_bytes;
        static_assert(height <= 6);
        const char* lower = values + 3 * a_stride;  // so that every row is one addressing mode away from a pointer
        const char* ahead = line + span.ahead;
        const Size ahead_step = span.ahead_step;
        const auto add_pairs = [&](auto fetches_both) MKLPACK_LAMBDA {
            for (const char* end = line + (span.lines & -2) * line_bytes; line < end;) {
                constexpr int passes = height == 6 ? 2 : 1;  // six rows leave registers for the weights of two panels
                MKLPACK_UNROLL
                for (int pass = 0; pass < passes; ++pass) {
                    // Else GCC keeps each address in a register of its own, or the rows from one pass to the next.
                    asm volatile("" : "+r"(values), "+r"(lower), "+r"(line), "+r"(ahead));
                    Words first[4], second[4];
                    MKLPACK_UNROLL
                    for (int v = pass; v < 4; v += passes) {
                        const char *weights = line + v * panel_stride, *next = ahead + v * panel_stride;
                        __builtin_prefetch(next);
                        if (fetches_both) __builtin_prefetch(next + line_bytes);
                        first[v] = in_register(read<Words>(weights));
                        second[v] = in_register(read<Words>(weights + line_bytes));
                    }
                    MKLPACK_UNROLL
                    for (int r = 0; r < height; ++r) {
                        const char* row = (r < 3 ? values : lower) + r % 3 * a_stride;
                        const Words x = left(row), y = left(row + left_bytes);
                        MKLPACK_UNROLL
                        for (int v = pass; v < 4; v += passes) {
                            Words& sum = sums[r][v];
                            if (v < 2) sum = step(sum, plus(x, second[v]), plus(y, first[v]));
                            else sum = step(step(sum, x, first[v]), y, second[v]);
                        }
                    }
                }
                line += 2 * line_bytes, values += 2 * left_bytes, lower += 2 * left_bytes, ahead += 2 * ahead_step;
            }
        };
        if (ahead_step == line_bytes) add_pairs(std::true_type{});
        else add_pairs(std::false_type{});
        if (span.lines % 2) {
            each([&](int r, int v) MKLPACK_LAMBDA {
                sums[r][v] = step(sums[r][v], left(values + r * a_stride), read<Words>(line + v * panel_stride));
            });
        }
    }
};

}  // namespace

template <int rows> constexpr bool has_own_loop<Winograd, rows, 4> = rows >= 4;

// With room for the slots.
template <>
constexpr Size panel_bytes<Winograd>(Size k) {
    return panel_bytes<Int16>(k + 2 * slots_for(divide_up(k, 2)));
}

template <>
Size narrow_stride<Winograd>(Size k) {
    return narrow_stride<Int16>(row_bytes(panel_bytes<Winograd>(k)) / 2);
}

void Winograd::round_unit(const float* weights, Size k, char* values, char* lane) {
    Int16::round_unit(weights, k, values, lane, most);
    write_own_terms(values, k, lane + panel_bytes<Winograd>(k), line_bytes);
}

void Winograd::round_row(const float* row, Size k, char* out) {
    Int16::round_row(row, k, out, most);
    write_own_terms(out, k, out + row_bytes(panel_bytes<Winograd>(k)), 4);
}

extern const Format winograd_format = narrow_format<Winograd>;

}  // namespace MKLPACK_ISA
