// How the scan kernels reach memory. They copy a block of steps into sheets of scratch, whatever its layout, work on
// whole vectors there, and copy the results out.
#pragma once

#include "_engine/kernels/exports.h"
#include "_engine/kernels/scan/table.h"

namespace MKLPACK_ISA::scans {

constexpr Size block_steps = 32;
// Rows that are worked on together, so that their chains of arithmetic overlap. Sheets have a multiple of it.
constexpr Size band = 4;

// A matrix of the caller's. Its strides count bytes.
struct Patch {
    char* data;
    Size row, column;

    Patch transposed() const { return {data, column, row}; }
};

// Steps by channels, from the given ones on.
MKLPACK_INLINE Patch patch_of(const ScanArray& array, Size sequence, Size step, Size channel) {
    return {array.data + sequence * array.sequence + step * array.step + channel * array.channel, array.step,
            array.channel};
}

// Steps by states.
MKLPACK_INLINE Patch group_of(const ScanArray& array, Size sequence, Size step, Size group) {
    return {array.data + sequence * array.sequence + step * array.step + group * array.group, array.step,
            array.channel};
}

// Of a contiguous array whose rows have `columns` values, from value `first` on. An absent array gives zeros.
template <class T>
MKLPACK_INLINE Patch dense_patch(const void* array, Size first, Size columns) {
    char* data = const_cast<char*>(static_cast<const char*>(array));
    return {data ? data + first * Size(sizeof(T)) : nullptr, columns * Size(sizeof(T)), sizeof(T)};
}

// A matrix in scratch, whose rows are whole vectors.
template <class T>
struct Sheet {
    T* data;
    Size stride, width;  // in values

    MKLPACK_INLINE T* operator[](Size row) const { return data + row * stride; }
    Sheet from_row(Size row) const { return {(*this)[row], stride, width}; }
    Rows rows() const { return {reinterpret_cast<char*>(data), stride * Size(sizeof(T))}; }
    Patch patch() const { return {reinterpret_cast<char*>(data), stride * Size(sizeof(T)), sizeof(T)}; }
    void clear(Size rows) const { memset(data, 0, size_t(rows * stride) * sizeof(T)); }
};

// Deals out a part's scratch. On none, it only counts the bytes.
template <class T>
class Arena {
public:
    explicit Arena(void* scratch) : start_(reinterpret_cast<uintptr_t>(scratch)) {}

    Size bytes() const { return bytes_; }

    T* values(Size count) {
        const uintptr_t address = start_ + uintptr_t(bytes_);
        bytes_ += round_up(count * Size(sizeof(T)), 64);
        return reinterpret_cast<T*>(address);
    }

    // Its rows are an odd number of cache lines apart, so that a column spreads over all the cache's sets.
    MKLPACK_OUT_OF_LINE Sheet<T> sheet(Size rows, Size width) {
        const Size stride = (divide_up(width * Size(sizeof(T)), 64) | 1) * 64 / Size(sizeof(T));
        return {values(rows * stride), stride, round_up(width, lanes<T>)};
    }

    // A new sheet for each.
    template <class... Sheets>
    void deal(Size rows, Size width, Sheets&... sheets) { ((sheets = sheet(rows, width)), ...); }

private:
    uintptr_t start_;
    Size bytes_ = 0;
};

template <class T>
MKLPACK_OUT_OF_LINE void copy_patch(Patch to, Patch from, Size rows, Size columns) {
    constexpr Size item = sizeof(T);
    if (to.column != item) {
        const Size height = rows;
        to = to.transposed(), from = from.transposed(), rows = columns, columns = height;
    }
    if (to.column == item && from.column == item && columns >= lanes<T>) {
        const Size last = columns - lanes<T>;  // it overlaps the vector before it
        for (Size r = 0; r < rows; ++r) {
            T* out = reinterpret_cast<T*>(to.data + r * to.row);
            const T* in = reinterpret_cast<const T*>(from.data + r * from.row);
            _Pragma("GCC unroll 4") for (Size c = 0; c < last; c += lanes<T>) store(out + c, in_register(load(in + c)));
            store(out + last, load(in + last));
        }
    } else if (to.column == item && from.row == item) {
        transpose_matrix<T>({from.data, from.column}, columns, rows, {to.data, to.row});
    } else {
        for (Size r = 0; r < rows; ++r)
            for (Size c = 0; c < columns; ++c)
                memcpy(to.data + r * to.row + c * to.column, from.data + r * from.row + c * from.column, item);
    }
}

// Copies a patch into a sheet, and fills the rest of its first `height` rows with zeros.
template <class T>
MKLPACK_OUT_OF_LINE void gather(Sheet<T> to, Size height, Patch from, Size rows, Size columns) {
    if (!from.data) rows = 0;
    const Size whole = columns / lanes<T> * lanes<T>;
    for (Size r = whole == to.width ? rows : 0; r < height; ++r)
        for (Size c = r < rows ? whole : 0; c < to.width; c += lanes<T>) store(to[r] + c, Vec<T>{});
    copy_patch<T>(to.patch(), from, rows, columns);
}

template <class T>
MKLPACK_INLINE void gather(Sheet<T> to, Patch from, Size rows, Size columns) {
    gather(to, round_up(rows, band), from, rows, columns);
}

template <class T>
MKLPACK_INLINE void scatter(Patch to, Sheet<T> from, Size rows, Size columns) {
    if (to.data) copy_patch<T>(to, from.patch(), rows, columns);
}

// Calls use(row, column, value(row, column)) on each vector of the bands that cover `rows`. A band's values are all
// computed before any is used.
template <class T, class Value, class Use>
MKLPACK_INLINE void for_bands(Size rows, Size width, Value value, Use use) {
    for (Size row = 0; row < rows; row += band) {
        for (Size column = 0; column < width; column += lanes<T>) {
            decltype(value(0, 0)) values[band];
            MKLPACK_UNROLL
            for (Size i = 0; i < band; ++i) values[i] = value(row + i, column);
            MKLPACK_UNROLL
            for (Size i = 0; i < band; ++i) use(row + i, column, values[i]);
        }
    }
}

template <class T, class Value>
MKLPACK_INLINE void fill(Sheet<T> sheet, Size rows, Value value) {
    for_bands<T>(rows, sheet.width, value, [=](Size row, Size column, Vec<T> v) MKLPACK_LAMBDA {
        store(sheet[row] + column, v);
    });
}

template <class T>
MKLPACK_INLINE void add_to(T* p, Vec<T> v) { store(p, load(p) + v); }

// totals += the sum over rows of value(row, column). Adding a block at a time keeps a long sum accurate.
template <class T, class Value>
MKLPACK_INLINE void add_rows(T* totals, Size rows, Size width, Value value) {
    for (Size column = 0; column < width; column += lanes<T>) {
        Vec<T> sum{};
        for (Size row = 0; row < rows; ++row) sum += value(row, column);
        add_to(totals + column, sum);
    }
}

// Lane i of the result is the sum of the lanes of square[i], which is overwritten.
template <class T, Size span = lanes<T> / 2>
MKLPACK_INLINE Vec<T> sums_of_lanes(Vec<T>* square) {
    MKLPACK_UNROLL
    for (Size i = 0; i < span; ++i) {
        swap_blocks<span>(square[i], square[i + span], std::make_index_sequence<lanes<T>>{});
        square[i] += square[i + span];
    }
    if constexpr (span > 1) return sums_of_lanes<T, span / 2>(square);
    else return square[0];
}

}  // namespace MKLPACK_ISA::scans
