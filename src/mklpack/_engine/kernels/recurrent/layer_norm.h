// Layer norm over all the gates of a row, and how it wraps the two products of any cell.
#pragma once

#include "_engine/kernels/recurrent/common.h"
#include "_engine/kernels/simd/array_loops.h"

namespace MKLPACK_ISA {

constexpr double layer_norm_eps = 1e-5;

// Calls body(gate, interleaved offset, offset with the gates one after another, count) on each vector of a row.
template <class T, int gates, class Body>
MKLPACK_INLINE void for_gate_vectors(Size units, Body body) {
    for_vectors<T>(units, [&](Size i, auto count) MKLPACK_LAMBDA {
        MKLPACK_UNROLL
        for (int gate = 0; gate < gates; ++gate) body(gate, i * gates + gate * lanes<T>, gate * units + i, count);
    });
}

template <class V> MKLPACK_INLINE V without_padding(V v, Whole) { return v; }
template <class V>
MKLPACK_INLINE V without_padding(V v, Size count) { return load(reinterpret_cast<const Element<V>*>(&v), count); }

// The mean of a row's values in each lane, given a sum for each gate.
template <int gates, class V>
MKLPACK_INLINE V mean_of(const V (&sums)[gates], Size units) {
    V total = sums[0];
    for (int gate = 1; gate < gates; ++gate) total += sums[gate];
    return sum_in_each_lane(total) / Element<V>(gates * units);
}

// out = x, normalised, times a gain, plus a bias unless that is PARAMETER_COUNT. A tape keeps the normalised x.
template <class T, int gates>
MKLPACK_OUT_OF_LINE void normalise(const Step& s, const Tile& tile, Rows x, Parameter gain_name,
                                         Parameter bias_name, int normal, Rows out) {
    using V = Vec<T>;
    const Size units = tile.units;
    const T* gain = static_cast<const T*>(s.constants->vectors[gain_name]);
    const T* bias = bias_name < PARAMETER_COUNT ? static_cast<const T*>(s.constants->vectors[bias_name]) : nullptr;
    for (Size r = tile.row; r < tile.row + tile.rows; ++r) {
        const T* row = row_of<const T>(x, r);
        // Measured from one of its own values, a constant row is exactly zero, and an offset costs no digits.
        const V origin = splat(row[0]);
        V sums[gates] = {}, squares[gates] = {};
        for_gate_vectors<T, gates>(units, [&](int gate, Size i, Size, auto count) MKLPACK_LAMBDA {
            sums[gate] += without_padding(load(row + i) - origin, count);
        });
        const V mean = mean_of(sums, units);
        T *kept = s.tape ? row_of<T>(s.tape[normal], r) : nullptr, *result = row_of<T>(out, r);
        for_gate_vectors<T, gates>(units, [&](int gate, Size i, Size, auto count) MKLPACK_LAMBDA {
            if (kept) fetch(s.ahead * s.tape[normal].stride, kept + i);  // a tape is too large to be in cache
            const V centred = without_padding(load(row + i) - origin - mean, count);
            squares[gate] = fma(centred, centred, squares[gate]);
        });
        const V inverse = 1 / sqrt(mean_of(squares, units) + T(layer_norm_eps));
        for_gate_vectors<T, gates>(units, [&](int, Size i, Size in_turn, auto count) MKLPACK_LAMBDA {
            const V value = (load(row + i) - origin - mean) * inverse;
            if (kept) store(kept + in_turn, value, count);
            store(result + i, fma(value, load(gain + i), bias ? load(bias + i) : V{}));
        });
        if (kept) kept[gates * units] = inverse[0];
    }
}

// dx, and `copy` unless it is absent, = the gradient of normalise's x. None of the rows is interleaved. dx may be dout.
template <class T, int gates>
MKLPACK_OUT_OF_LINE void normalise_backward(const Step& s, const Tile& tile, Rows dout, Parameter gain_name,
                                                  Rows normal, Rows dx, Rows copy) {
    using V = Vec<T>;
    const Size units = tile.units;
    const T* gain = static_cast<const T*>(s.constants->vectors[gain_name]);
    for (Size r = tile.row; r < tile.row + tile.rows; ++r) {
        const T *upstream = row_of<const T>(dout, r), *kept = row_of<const T>(normal, r);
        V sums[gates] = {}, slopes[gates] = {};
        for_gate_vectors<T, gates>(units, [&](int gate, Size i, Size in_turn, auto count) MKLPACK_LAMBDA {
            fetch(s.ahead * normal.stride, kept + i);
            const V scaled = load(upstream + in_turn, count) * load(gain + i);
            sums[gate] += scaled, slopes[gate] = fma(scaled, load(kept + in_turn, count), slopes[gate]);
        });
        const V mean = mean_of(sums, units), slope = mean_of(slopes, units), inverse = splat(kept[gates * units]);
        T *result = row_of<T>(dx, r), *second = copy.data ? row_of<T>(copy, r) : nullptr;
        for_gate_vectors<T, gates>(units, [&](int, Size i, Size in_turn, auto count) MKLPACK_LAMBDA {
            if (second) fetch(s.ahead * copy.stride, second + i);
            const V centred = load(upstream + in_turn, count) * load(gain + i) - mean;
            const V value = fma(-load(kept + in_turn, count), slope, centred) * inverse;
            store(result + in_turn, value, count);
            if (second) store(second + in_turn, value, count);
        });
    }
}

// If the options ask for it, normalises both products of a described cell whose first stage multiplies all of W_hh.
template <int gates, class T>
MKLPACK_SET_UP void normalise_products(Describer<T>& d) {
    if (!d.options.layer_norm) return;
    Cell& cell = d.cell;
    const Size rows = gates * d.options.hidden;

    // The cell's first equations wait for the norm.
    Stages& forward = cell.forward;
    for (int i = forward.count - 1; i >= 0; --i) forward.stages[i + 2] = forward.stages[i];
    forward.count += 2;
    forward.stages[0].pointwise = nullptr;
    forward.stages[2].matrix = WHOLE_ROWS;
    forward.stages[1] = {WHOLE_ROWS, STEP_OPERAND, [](const void* context, const Tile* tile) {
        const Step& s = *static_cast<const Step*>(context);
        const Rows product = s.buffers[STEP_PRODUCT];
        normalise<T, gates>(s, *tile, product, GAIN_HH, PARAMETER_COUNT, TAPE_NORMAL_HH, product);
    }};
    d.backward([](const void* context, const Tile* tile) {
        const Step& s = *static_cast<const Step*>(context);
        const Rows next = s.buffers[STEP_NEXT];
        normalise_backward<T, gates>(s, *tile, next, GAIN_HH, s.tape[TAPE_NORMAL_HH], next, s.tape[TAPE_DPRODUCT_HH]);
    });
    cell.shapes[GAIN_HH] = {rows, 0};
    cell.widths[TAPE_NORMAL_HH] = rows + 1, cell.widths[TAPE_DPRODUCT_HH] = rows;

    if (d.inputs) {
        cell.finish_input.pointwise = [](const void* context, const Tile* tile) {
            const Step& s = *static_cast<const Step*>(context);
            const Rows product = s.buffers[STEP_INPUT];
            normalise<T, gates>(s, *tile, product, GAIN_IH, BIAS_IH, TAPE_NORMAL_IH, product);
        };
        cell.finish_input_backward.pointwise = [](const void* context, const Tile* tile) {
            const Step& s = *static_cast<const Step*>(context);
            const Rows dz = s.tape[TAPE_DZ];
            normalise_backward<T, gates>(s, *tile, dz, GAIN_IH, s.tape[TAPE_NORMAL_IH], dz, Rows{});
        };
        cell.shapes[GAIN_IH] = {rows, 0};
        cell.widths[TAPE_NORMAL_IH] = rows + 1;
    }

    // What reached a matrix now reaches its gain, and the matrix gets what comes out of the norm.
    for (int i = 0, count = cell.gradient_count; i < count; ++i) {
        Gradient& g = cell.gradients[i];
        if (g.parameter != WEIGHT_IH && g.parameter != WEIGHT_HH) continue;
        const bool input = g.parameter == WEIGHT_IH;
        d.sum(input ? GAIN_IH : GAIN_HH, g.first, g.count, g.left, g.left_first,
              input ? TAPE_NORMAL_IH : TAPE_NORMAL_HH, g.first);
        if (!input) g.left = TAPE_DPRODUCT_HH, g.left_first = g.first;
    }
}

}  // namespace MKLPACK_ISA
