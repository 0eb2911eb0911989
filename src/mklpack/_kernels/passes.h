// How cell equations visit a tile: in pieces that fit L1, and over each piece in short passes.
//
// Between passes values wait in planes: dense scratch arrays with one slot for each row and unit of the piece.
// An activation is then one call over one or more neighbouring planes, which suits VML and our own maths alike.
#pragma once

#include "parts.h"

namespace MKLPACK_ISA {

// One vector of units in one row.
template <class T, class Count>
struct Cursor {
    using V = Vec<T>;
    Size row, unit, hidden;
    Count count;
    T* slot;
    Size plane_size;

    MKLPACK_INLINE V& operator[](int plane) const { return *reinterpret_cast<V*>(slot + plane * plane_size); }

    // Matrices and parameters with their gates one after another, as PyTorch has them.
    MKLPACK_INLINE V get(const Rows& m, int gate = 0) const { return get(row_of<const T>(m, row), gate); }
    MKLPACK_INLINE V get(const void* p, int gate = 0) const {
        return load(static_cast<const T*>(p) + gate * hidden + unit, count);
    }
    MKLPACK_INLINE void set(const Rows& m, V v, int gate = 0) const {
        store(row_of<T>(m, row) + gate * hidden + unit, v, count);
    }
    MKLPACK_INLINE void set_if_wanted(const Rows& m, V v, int gate = 0) const {
        if (m.data) set(m, v, gate);
    }
    // A product of several gates, which alternate vector by vector.
    MKLPACK_INLINE V get_interleaved(const Rows& m, int gate, int gates) const {
        return load(row_of<const T>(m, row) + unit * gates + gate * lanes<T>);
    }
};

template <class T>
struct Piece {
    static constexpr Size capacity = 1024 / sizeof(T);
    static constexpr int most_planes = 16;
    Tile tile;
    Size hidden, size;
    VectorMath math;
    T* planes;

    template <class Body>
    MKLPACK_INLINE void pass(Body body) const {
        T* slots = planes;
        for (Size row = tile.row; row < tile.row + tile.rows; ++row, slots += round_up(tile.units, lanes<T>)) {
            for_vectors<T>(tile.units, [&](Size i, auto count) MKLPACK_LAMBDA {
                body(Cursor<T, decltype(count)>{row, tile.unit + i, hidden, count, slots + i, size});
            });
        }
    }

    // Planes [y, y + count) = f(planes [x, x + count)).
    MKLPACK_INLINE void apply(const Activation& f, int x, int y, int count = 1) const {
        activate<T>(&f, math, planes + x * size, planes + y * size, count * size);
    }
    // Turns planes d from the gradient of y = f(x) into the gradient of x.
    MKLPACK_INLINE void chain(const Activation& f, int x, int y, int d, int count = 1) const {
        activate_backward<T>(&f, math, planes + x * size, planes + y * size, planes + d * size, planes + d * size,
                             count * size);
    }
};

// Makes a Pointwise function of equations(step, cell, piece).
template <class T, void (*equations)(const Step&, const Cell&, const Piece<T>&)>
__attribute__((flatten)) void over_pieces(const void* context, const Tile* tile) {
    const Step& step = *static_cast<const Step*>(context);
    const Cell& cell = *step.cell;
    constexpr Size capacity = Piece<T>::capacity;
    alignas(64) T planes[Piece<T>::most_planes * capacity];
    const Size units = lesser(round_up(tile->units, lanes<T>), capacity);
    const Size rows = tile->rows == 1 ? 1 : capacity / units;
    for (Size r = 0; r < tile->rows; r += rows) {
        for (Size u = 0; u < tile->units; u += units) {
            const Tile part{tile->row + r, lesser(rows, tile->rows - r), tile->unit + u, lesser(units, tile->units - u)};
            equations(step, cell, Piece<T>{part, cell.hidden, part.rows * round_up(part.units, lanes<T>), cell.math, planes});
        }
    }
}

}  // namespace MKLPACK_ISA
