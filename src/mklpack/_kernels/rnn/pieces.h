// How cell equations visit a tile: in small pieces, and over each piece in short passes.
//
// Between passes values wait in planes, which have one slot for each row and unit of the piece. The equations are
// compiled for two kinds of piece:
//   Buffered  fills L1, and serves every option. An activation is one call over neighbouring planes, as VML needs.
//   Fused     is a few vectors of one row, for the default cell on our own maths. Its planes live in registers.
#pragma once

#include "_kernels/exports.h"
#include "_kernels/pointwise/activation_formulas.h"
#include "_kernels/rnn/gates.h"

namespace MKLPACK_ISA {

// One vector of units in one row.
template <class T, class Count>
struct Cursor {
    using V = Vec<T>;
    Size row, unit, hidden;
    Count count;
    V* slot;
    Size plane_vectors;
    bool looks_ahead;  // fetch the same units of the next row, in matrices that have a stride

    MKLPACK_INLINE V& operator[](int plane) const { return slot[plane * plane_vectors]; }

    // Matrices and parameters with their gates one after another, as PyTorch has them.
    MKLPACK_INLINE T* find(const Rows& m, int gate) const {
        T* p = row_of<T>(m, row) + gate * hidden + unit;
        if (looks_ahead && m.stride) __builtin_prefetch(reinterpret_cast<char*>(p) + m.stride);
        return p;
    }
    MKLPACK_INLINE V get(const Rows& m, int gate = 0) const { return load(find(m, gate), count); }
    MKLPACK_INLINE V get(const void* p, int gate = 0) const {
        return load(static_cast<const T*>(p) + gate * hidden + unit, count);
    }
    MKLPACK_INLINE void set(const Rows& m, V v, int gate = 0) const { store(find(m, gate), v, count); }
    MKLPACK_INLINE void set_if_wanted(const Rows& m, V v, int gate = 0) const {
        if (m.data) set(m, v, gate);
    }
    // A product of several gates, which alternate vector by vector.
    MKLPACK_INLINE V get_interleaved(const Rows& m, int gate, int gates) const {
        return load(row_of<const T>(m, row) + unit * gates + gate * lanes<T>);
    }
};

constexpr int most_planes = 16;

template <class T>
struct Buffered {
    static constexpr Size capacity = 1024 / sizeof(T);
    Tile tile;
    const Cell& cell;
    Size vectors;  // in a plane
    Vec<T>* planes;

    template <class Body>
    MKLPACK_INLINE void pass(Body body) const {
        Vec<T>* slot = planes;
        for (Size row = tile.row; row < tile.row + tile.rows; ++row) {
            for_vectors<T>(tile.units, [&](Size i, auto count) MKLPACK_LAMBDA {
                body(Cursor<T, decltype(count)>{row, tile.unit + i, cell.hidden, count, slot++, vectors, false});
            });
        }
    }

    // Planes [y, y + count) = f(planes [x, x + count)).
    MKLPACK_INLINE void apply(const Activation& f, int x, int y, int count = 1) const {
        activate<T>(&f, cell.math, planes + x * vectors, planes + y * vectors, count * vectors * lanes<T>);
    }
    // Turns planes d from the gradient of y = f(x) into the gradient of x.
    MKLPACK_INLINE void chain(const Activation& f, int x, int y, int d, int count = 1) const {
        activate_backward<T>(&f, cell.math, planes + x * vectors, planes + y * vectors, planes + d * vectors,
                             planes + d * vectors, count * vectors * lanes<T>);
    }
};

template <class T, int vectors, class Count>
struct Fused {
    using V = Vec<T>;
    Size unit, hidden;
    Count count;
    V* planes;

    template <class Body>
    MKLPACK_INLINE void pass(Body body) const {
        MKLPACK_UNROLL
        for (int v = 0; v < vectors; ++v) {
            const bool new_line = v * vector_bytes % 64 == 0;
            body(Cursor<T, Count>{0, unit + v * lanes<T>, hidden, count, planes + v, vectors, new_line});
        }
    }

    // f is known to the compiler.
    MKLPACK_INLINE void apply(const Activation& f, int x, int y, int count = 1) const {
        MKLPACK_UNROLL
        for (int v = 0; v < count * vectors; ++v) {
            const V z = planes[x * vectors + v];
            planes[y * vectors + v] = f.kind == ACT_SIGMOID ? gate_sigmoid(z) : gate_tanh(z);
        }
    }
    MKLPACK_INLINE void chain(const Activation& f, int, int y, int d, int count = 1) const {
        MKLPACK_UNROLL
        for (int v = 0; v < count * vectors; ++v) {
            const V value = planes[y * vectors + v];
            planes[d * vectors + v] *=
                f.kind == ACT_SIGMOID ? SigmoidSlope<V>::from_value(value) : TanhSlope<V>::from_value(value);
        }
    }
};

// Equations is a type with a static run(step, piece).
template <class T, class Equations>
__attribute__((flatten, noinline)) void run_buffered(const Step& step, const Tile& tile) {
    constexpr Size capacity = Buffered<T>::capacity;
    Vec<T> planes[most_planes * capacity / lanes<T>];
    const Step s = step;  // a copy that no store can touch
    const Size units = lesser(round_up(tile.units, lanes<T>), capacity), rows = capacity / units;
    for (Size r = 0; r < tile.rows; r += rows) {
        for (Size u = 0; u < tile.units; u += units) {
            const Tile part{tile.row + r, lesser(rows, tile.rows - r), tile.unit + u, lesser(units, tile.units - u)};
            Equations::run(s, Buffered<T>{part, *s.cell, part.rows * divide_up(part.units, lanes<T>), planes});
        }
    }
}

template <class T, class Equations, int vectors, class Count>
MKLPACK_INLINE void run_piece(const Step& s, Size unit, Count count) {
    Vec<T> planes[most_planes * vectors];
    Equations::run(s, Fused<T, vectors, Count>{unit, s.cell->hidden, count, planes});
}

// The options are spelt out as constants, and each row's addresses found once, for the compiler to fold.
template <class T, class Equations>
__attribute__((flatten, noinline)) void run_fused(const Step& step, const Tile& tile) {
    constexpr int vectors = Equations::fused_vectors;
    constexpr Activation sigmoid{ACT_SIGMOID, 0, 0}, tanh{ACT_TANH, 0, 0};
    const Cell cell{step.cell->hidden, sigmoid, tanh, tanh, 0, step.cell->bias,
                    step.cell->candidate_bias, nullptr, nullptr};
    const Size end = tile.unit + tile.units, last = tile.row + tile.rows - 1;
    for (Size row = tile.row; row <= last; ++row) {
        const auto one = [row](const Rows& m) MKLPACK_LAMBDA { return Rows{row_of<char>(m, row), 0, nullptr}; };
        // For those that are too large to be in cache; the stride leads to the next row.
        const auto far = [&](const Rows& m) MKLPACK_LAMBDA {
            char* data = row_of<char>(m, row);
            return Rows{data, row_of<char>(m, lesser(row + 1, last)) - data, nullptr};
        };
        const Tape& t = step.tape;
        const Step s{&cell, one(step.product), one(step.relay), one(step.next), one(step.inner), one(step.c),
                     one(step.dh), far(step.input), far(step.y), one(step.cells),
                     Tape{far(t.z), far(t.h), far(t.memo), one(t.inner), far(t.dz), far(t.dinner)}};
        Size unit = tile.unit;
        for (; unit + vectors * lanes<T> <= end; unit += vectors * lanes<T>)
            run_piece<T, Equations, vectors>(s, unit, Whole{});
        for_vectors<T>(end - unit, [&](Size i, auto count) MKLPACK_LAMBDA {
            run_piece<T, Equations, 1>(s, unit + i, count);
        });
    }
}

// A Pointwise function of some equations.
template <class T, class Equations>
void pointwise(const void* context, const Tile* tile) {
    const Step& step = *static_cast<const Step*>(context);
    const Cell& cell = *step.cell;
    if constexpr (Equations::fused_vectors > 0 && sizeof(T) == 4) {
        if (cell.gate.kind == ACT_SIGMOID && cell.candidate.kind == ACT_TANH && cell.output.kind == ACT_TANH &&
            cell.clip == 0 && !cell.peephole && !cell.math)
            return run_fused<T, Equations>(step, *tile);
    }
    run_buffered<T, Equations>(step, *tile);
}

}  // namespace MKLPACK_ISA
