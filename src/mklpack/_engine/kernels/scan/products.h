// The small products of the chunked scan, on sheets.
#pragma once

#include "_engine/kernels/scan/sheets.h"

namespace MKLPACK_ISA::scans {

// Rows are a multiple of `band`, and widths a multiple of this.
template <class T> constexpr Size tile_width = 2 * lanes<T>;

// A left operand, whose values are read one at a time, and so in either order.
template <class T>
struct LeftOperand {
    const T* data;
    Size row, column;
};

template <class T> LeftOperand<T> as_it_is(Sheet<T> sheet) { return {sheet.data, sheet.stride, 1}; }
template <class T> LeftOperand<T> turned(Sheet<T> sheet) { return {sheet.data, 1, sheet.stride}; }

// c = a (rows, k) times b, plus *keep times c unless that is NULL.
template <class T>
void multiply(Sheet<T> c, LeftOperand<T> a, Sheet<T> b, Size rows, Size k, const T* keep = nullptr);

// Row t of c = keep[t] times itself, plus the sum over s <= t of a[t][s] times row s of b. Later rows of b are not
// even multiplied by zero, so a NaN cannot reach back in time.
template <class T>
void multiply_lower(Sheet<T> c, Sheet<T> a, Sheet<T> b, Size rows, const T* keep);

}  // namespace MKLPACK_ISA::scans
