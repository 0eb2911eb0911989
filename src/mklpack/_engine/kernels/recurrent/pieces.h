// How cell equations visit a tile: in small pieces, and over each piece in short passes.
//
// Between passes values wait in planes, which have one slot for each row and unit of the piece. The equations are
// compiled for two kinds of piece:
//   Buffered  fills L1, and serves every option. An activation is one call over neighbouring planes, as VML needs.
//   Fused     is a few vectors of one row, for the usual activations, on either backend. Its planes live in registers.
#pragma once

#include "_engine/kernels/exports.h"
#include "_engine/kernels/pointwise/activation_formulas.h"
#include "_engine/kernels/recurrent/cell.h"
#include "_engine/kernels/recurrent/gates.h"

namespace MKLPACK_ISA {

enum Role { GATE, CANDIDATE, OUTPUT };  // of an activation

// One vector of units in one row. Lanes beyond the last unit compute on padding.
template <class T, bool fused>
struct Cursor {
    using V = Vec<T>;
    const Step& step;
    Size row, unit, end;
    V* slot;
    Size plane_vectors;

    MKLPACK_INLINE V& operator[](int plane) const { return slot[plane * plane_vectors]; }

    // No fused cell has these options.
    MKLPACK_INLINE double clip() const { return fused ? 0 : step.constants->clip; }
    MKLPACK_INLINE bool peeps() const { return !fused && step.constants->vectors[WEIGHT_PEEPHOLE]; }

    MKLPACK_INLINE bool has(StepBuffer buffer) const { return step.buffers[buffer].data; }
    MKLPACK_INLINE bool taping() const { return step.tape; }

    // `gate` of `gates` in a row that is interleaved.
    MKLPACK_INLINE V get(StepBuffer buffer, int gate = 0, int gates = 1) const {
        return load(interleaved(step.buffers[buffer], gate, gates));
    }
    MKLPACK_INLINE void set(StepBuffer buffer, V v) const { store(interleaved(step.buffers[buffer], 0, 1), v); }
    MKLPACK_INLINE V parameter(Parameter which, int gate = 0, int gates = 1) const {
        return load(static_cast<const T*>(step.constants->vectors[which]) + unit * gates + gate * lanes<T>);
    }
    MKLPACK_INLINE V recall(int field, int gate = 0, int gates = 1) const {
        return load(look_ahead(interleaved(step.tape[field], gate, gates), field));
    }
    MKLPACK_INLINE void record(int field, V v, int gate = 0, int gates = 1) const {
        if (step.tape) store(look_ahead(interleaved(step.tape[field], gate, gates), field), v);
    }

    // For rows with their gates one after another, or with neighbours: no padding is written.
    MKLPACK_INLINE void set_exactly(StepBuffer buffer, V v, int gate = 0) const {
        store_exactly(in_turn(step.buffers[buffer], gate), v);
    }
    MKLPACK_INLINE void record_exactly(int field, V v, int gate) const {
        store_exactly(look_ahead(in_turn(step.tape[field], gate), field), v);
    }

private:
    MKLPACK_INLINE T* interleaved(const Rows& m, int gate, int gates) const {
        return row_of<T>(m, row) + unit * gates + gate * lanes<T>;
    }
    MKLPACK_INLINE T* in_turn(const Rows& m, int gate) const {
        return row_of<T>(m, row) + gate * step.constants->hidden + unit;
    }
    MKLPACK_INLINE void store_exactly(T* p, V v) const {
        if (__builtin_expect(unit + lanes<T> <= end, 1)) store(p, v);
        else store(p, v, end - unit);
    }
    // A tape is too large to be in cache.
    MKLPACK_INLINE T* look_ahead(T* p, int field) const {
        if (fused) __builtin_prefetch(reinterpret_cast<char*>(p) + step.ahead * step.tape[field].stride);
        return p;
    }
};

constexpr int most_planes = 16;

template <class T>
struct Buffered {
    static constexpr Size capacity = 1024 / sizeof(T);
    const Step& step;
    Tile tile;
    Size vectors;  // in a plane
    Vec<T>* planes;

    template <class Body>
    MKLPACK_INLINE void pass(Body body) const {
        const Size end = tile.unit + tile.units;
        for (Size v = 0, row = tile.row, unit = tile.unit; v < vectors; ++v) {
            body(Cursor<T, false>{step, row, unit, end, planes + v, vectors});
            if ((unit += lanes<T>) >= end) unit = tile.unit, ++row;
        }
    }

    // Planes [y, y + count) = f(planes [x, x + count)).
    MKLPACK_INLINE void apply(Role f, int x, int y, int count = 1) const {
        activate<T>(&step.constants->activations[f], step.constants->math, planes + x * vectors, planes + y * vectors,
                    count * vectors * lanes<T>);
    }
    // Turns planes d from the gradient of y = f(x) into the gradient of x.
    MKLPACK_INLINE void chain(Role f, int x, int y, int d, int count = 1) const {
        activate_backward<T>(&step.constants->activations[f], step.constants->math, planes + x * vectors,
                             planes + y * vectors, planes + d * vectors, planes + d * vectors,
                             count * vectors * lanes<T>);
    }
};

// Gates are sigmoids, and the others are tanh; with `rectifies`, the candidate is a ReLU.
template <int vectors, bool rectifies>
struct Fused {
    using V = Vec<float>;
    const Step& step;
    Size row, unit, end;
    V* planes;

    template <class Body>
    MKLPACK_INLINE void pass(Body body) const {
        MKLPACK_UNROLL
        for (int v = 0; v < vectors; ++v) {
            const Size first = unit + v * lanes<float>;  // only the last vector can be part full
            body(Cursor<float, true>{step, row, first, v + 1 < vectors ? first + lanes<float> : end, planes + v,
                                     vectors});
        }
    }

    MKLPACK_INLINE void apply(Role f, int x, int y, int count = 1) const {
        MKLPACK_UNROLL
        for (int v = 0; v < count * vectors; ++v) {
            const V z = planes[x * vectors + v];
            planes[y * vectors + v] = f == GATE ? gate_sigmoid(z) : rectifies ? at_least(z, V{}) : gate_tanh(z);
        }
    }
    MKLPACK_INLINE void chain(Role f, int, int y, int d, int count = 1) const {
        MKLPACK_UNROLL
        for (int v = 0; v < count * vectors; ++v) {
            const V value = planes[y * vectors + v];
            V& gradient = planes[d * vectors + v];
            if (f == GATE) gradient *= SigmoidSlope<V>::from_value(value);
            else if (rectifies) gradient = relu_gradient(value, gradient);
            else gradient *= TanhSlope<V>::from_value(value);
        }
    }
};

// Equations is a type with a static run(piece), and the fused_vectors that it has registers for.
template <class T, class Equations>
void run_buffered(const void* context, const Tile* whole) {
    constexpr Size capacity = Buffered<T>::capacity;
    Vec<T> planes[most_planes * capacity / lanes<T>];
    const Tile tile = *whole;
    const Size units = lesser(round_up(tile.units, lanes<T>), capacity), rows = capacity / units;
    for (Size r = 0; r < tile.rows; r += rows) {
        for (Size u = 0; u < tile.units; u += units) {
            const Tile part{tile.row + r, lesser(rows, tile.rows - r), tile.unit + u, lesser(units, tile.units - u)};
            Equations::run(Buffered<T>{*static_cast<const Step*>(context), part,
                                       part.rows * divide_up(part.units, lanes<T>), planes});
        }
    }
}

template <class Equations, bool rectifies>
void run_fused(const void* __restrict context, const Tile* tile) {
    constexpr int vectors = Equations::fused_vectors;
    const Step& step = *static_cast<const Step*>(context);
    const Size first = tile->unit, end = first + tile->units;
    for (Size row = tile->row, rows_end = row + tile->rows; row < rows_end; ++row) {
        Size unit = first;
        for (; unit + (vectors - 1) * lanes<float> < end; unit += vectors * lanes<float>) {
            Vec<float> planes[most_planes * vectors];
            Equations::run(Fused<vectors, rectifies>{step, row, unit, end, planes});
        }
        for (; vectors > 1 && unit < end; unit += lanes<float>) {
            Vec<float> planes[most_planes];
            Equations::run(Fused<1, rectifies>{step, row, unit, end, planes});
        }
    }
}

// Declares equations that several stages share. Fused stages take them in, and buffered ones call a single copy.
#define MKLPACK_SHARED_EQUATIONS(name)                                                  \
    template <class Piece>                                                              \
    MKLPACK_INLINE void name##_passes(const Piece& p);                                  \
    template <int vectors, bool rectifies>                                              \
    MKLPACK_INLINE void name(const Fused<vectors, rectifies>& p) { name##_passes(p); }  \
    template <class T>                                                                  \
    MKLPACK_OUT_OF_LINE void name(const Buffered<T>& p) { name##_passes(p); }           \
    template <class Piece>                                                              \
    MKLPACK_INLINE void name##_passes(const Piece& p)

// Declares the equations of a stage, which are written as passes over the piece p.
#define MKLPACK_EQUATIONS(Name, vectors)                  \
    struct Name {                                         \
        static constexpr int fused_vectors = vectors;     \
        template <class Piece>                            \
        static MKLPACK_INLINE void run(const Piece& p);   \
    };                                                    \
    template <class Piece>                                \
    MKLPACK_INLINE void Name::run(const Piece& p)

}  // namespace MKLPACK_ISA
