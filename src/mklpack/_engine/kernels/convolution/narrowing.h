// Rounds many short rows to int16. One at a time, a row of 64 spends most of its time waiting for its own scale.
#pragma once

#include "_engine/kernels/gemm/integers.h"

namespace MKLPACK_ISA {
namespace {

// Each lane finds the scale of one row, by the rule of round_to_int16. A row is at most one span long.
void narrow_short_rows(Rows a, Size rows, Size k, Rows narrowed) {
    constexpr Size side = lanes<float>;
    for (Size first = 0; first < rows; first += side) {
        const Size count = lesser(side, rows - first);
        Singles peaks[side], squares[side];
        for (Size r = 0; r < side; ++r) {
            const float* row = row_of<const float>(a, first + lesser(r, count - 1));
            Singles peak{}, sum{};
            for_vectors<float>(k, [&](Size i, auto some) MKLPACK_LAMBDA {
                const Singles values = load(row + i, some);
                peak = greater(peak, abs(values)), sum = fma(values, values, sum);
            });
            peaks[r] = peak, squares[r] = sum;
        }
        transpose<float>(peaks), transpose<float>(squares);
        Singles peak = peaks[0], sum = squares[0];
        MKLPACK_UNROLL
        for (Size i = 1; i < side; ++i) peak = greater(peak, peaks[i]), sum += squares[i];
        const Singles top = at_most(int16_longest * sqrt(peak * peak / sum), splat(int16_most)) + 0x1.8p23f - 0x1.8p23f;
        const Singles factors = top / peak, scales = peak / top;

        for (Size r = 0; r < count; ++r) {
            const float* row = row_of<const float>(a, first + r);
            char* out = row_of<char>(narrowed, first + r) + Int16::left_header;
            if (!has_plain_squares(peak[r])) {
                Int16::round_row(row, k, out);
                continue;
            }
            write_rounded(row, k, factors[r], 0, reinterpret_cast<int16_t*>(out));
            const float scale = scales[r];
            memcpy(out - sizeof scale, &scale, sizeof scale);
        }
    }
}

}  // namespace
}  // namespace MKLPACK_ISA
