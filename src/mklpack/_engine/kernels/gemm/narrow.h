// Makes a Format of a Scheme whose weights are narrower than float32. Beyond what panels.h asks, the Scheme supplies:
//   round_unit   writes one output's weights in order of k, and its lane of the panel's header
//   round_row    writes one row of the left operand, and the header in front of it
#pragma once

#include "_engine/kernels/gemm/panels.h"
#include "_engine/kernels/gemm/rounding.h"

namespace MKLPACK_ISA {

using Singles = Vec<float>;
using Words = Vec<int32_t>;

template <class T>
MKLPACK_INLINE T read(const char* p) {
    T value;
    memcpy(&value, p, sizeof value);
    return value;
}

// Copies four bytes to every lane: as a float, which takes no arithmetic unit on AMD processors.
template <size_t... i>
MKLPACK_INLINE Words splat_word(float word, std::index_sequence<i...>) {
    return Words(in_register(Singles{(void(i), word)...}));
}

// What most of these Schemes share: a lane is a word of Scheme::depth values, and so is a row's part of a line.
struct NarrowScheme {
    using Out = float;
    static constexpr bool cached = false;
    static constexpr Size left_bytes = 4;
    static constexpr int parts = 1;

    static MKLPACK_INLINE Words left(const char* p) {
#ifdef __aarch64__
        Words first;  // Arm's products name the lane that they take. GCC would spend two more instructions on this.
        asm("ldr %s0, %1" : "=w"(first) : "m"(*reinterpret_cast<const char(*)[4]>(p)));
        return first;
#else
        return splat_word(read<float>(p), std::make_index_sequence<lanes<float>>{});
#endif
    }
    static MKLPACK_INLINE Words right(const char* p, int) { return read<Words>(p); }
    // Puts a word of weights into its lane of a line.
    static MKLPACK_INLINE void place(const char* word, char* line, Size lane) { memcpy(line + lane * 4, word, 4); }
};

// Narrow weights come as PyTorch keeps them: transposed, with each output's weights in one row.
template <class Scheme>
int pack_narrow(Rows b, int, Size k, Size m, void* packed) {
    constexpr Size wide = panel_columns<float>;
    const Size lines = divide_up(k, Scheme::depth), stride = panel_bytes<Scheme>(k);
    char* values = static_cast<char*>(__builtin_malloc(size_t(padded_count(k)) * 2));
    if (!values) return 1;
    memset(packed, 0, packed_bytes<Scheme>(k, m));
    for (Size column = 0; column < m; ++column) {
        char* panel = static_cast<char*>(packed) + column / wide * stride;
        Scheme::round_unit(row_of<const float>(b, column), k, values, panel + column % wide * 4);
        for (Size line = 0; line < lines; ++line)
            Scheme::place(values + line * 4, panel + Scheme::header + line * line_bytes, column % wide);
    }
    __builtin_free(values);
    return 0;
}

template <class Scheme>
Size narrow_stride(Size k) {
    const Size bytes = Scheme::left_header + padded_count(k) / Scheme::depth * Scheme::left_bytes;
    return (divide_up(bytes, line_bytes) | 1) * line_bytes;
}

template <class Scheme>
void narrow_rows(Rows a, Size rows, Size k, Rows narrowed) {
    for (Size r = 0; r < rows; ++r)
        Scheme::round_row(row_of<const float>(a, r), k, row_of<char>(narrowed, r) + Scheme::left_header);
}

// `Multiplier` is another Scheme with the same layout.
template <class Scheme, class Multiplier = Scheme>
constexpr Format narrow_format{block_columns<float>, packed_bytes<Scheme>, pack_narrow<Scheme>, narrow_stride<Scheme>,
                               narrow_rows<Scheme>, multiply<Multiplier>, 0, 1};

}  // namespace MKLPACK_ISA
