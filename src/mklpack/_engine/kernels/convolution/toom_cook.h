// The transforms of Toom and Cook, which give four outputs of a filter with r taps from r + 3 products, not 4 r.
//
// A product of two polynomials follows from its values at enough points, by Lagrange's interpolation. A filter is the
// transpose of such a product. So with L the polynomial that is zero at all the points but p:
//
//     input at p  = sum of L[k] x[k]      weight at p = sum of p^j w[j] / L(p)      y[o] = sum of p^o input weight
//
// Infinity counts as a point, at which a polynomial's value is its last coefficient.
#pragma once

#include "_engine/kernels/convolution/strips.h"

namespace MKLPACK_ISA {
namespace {

// The points come in this order: pairs a and -a, zero if the taps are odd, and infinity. The second of a pair has the
// coefficients of the first, with the odd ones negated.
struct ToomCookTables {
    int taps = 0, points = 0, paired = 0;
    // A row for each point.
    using Table = double[toom_cook_most_points][toom_cook_most_points];
    Table inputs = {}, weights = {}, outputs = {};
};

constexpr ToomCookTables toom_cook_tables(int taps, double a, double b, double c = 0) {
    ToomCookTables t;
    t.taps = taps, t.points = taps + toom_cook_outputs - 1, t.paired = c ? 6 : 4;
    const double finite[] = {a, -a, b, -b, c, -c, 0};
    const int infinity = t.points - 1;
    for (int p = 0; p < t.points; ++p) {
        double* lagrange = t.inputs[p];
        double at_p = lagrange[0] = 1;
        for (int other = 0; other < infinity; ++other) {
            if (other == p) continue;
            for (int k = infinity; k >= 0; --k) lagrange[k] = (k ? lagrange[k - 1] : 0) - finite[other] * lagrange[k];
            if (p < infinity) at_p *= finite[p] - finite[other];
        }
        double power = 1;
        for (int k = 0; p < infinity && k < t.points; ++k, power *= finite[p])
            t.weights[p][k] = power / at_p, t.outputs[p][k] = power;
    }
    t.weights[infinity][taps - 1] = t.outputs[infinity][toom_cook_outputs - 1] = 1;
    return t;
}

// Of all multiples of 1/8, these points magnify independent rounding errors least: by the factor beside each.
constexpr ToomCookTables two_taps = toom_cook_tables(2, 0.375, 1.25);         // 1.7
constexpr ToomCookTables three_taps = toom_cook_tables(3, 0.625, 1.5);        // 2.2
constexpr ToomCookTables four_taps = toom_cook_tables(4, 0.25, 0.875, 1.75);  // 3.0
constexpr ToomCookTables five_taps = toom_cook_tables(5, 0.5, 1, 2);          // 4.4

// A sum of vectors times constants. Once its loop is unrolled, the tests here are made by the compiler.
struct Combination {
    Vec<float> sum{};
    bool begun = false;

    MKLPACK_INLINE void add(double coefficient, Vec<float> v) {
        if (coefficient == 0) return;
        if (!begun) sum = coefficient == 1 ? v : v * float(coefficient);
        else sum = fma(v, splat(float(coefficient)), sum);
        begun = true;
    }
};

// Calls use(point, value) with each row of a table times `values`.
template <const ToomCookTables& t, int count, class Use>
MKLPACK_INLINE void at_each_point(const ToomCookTables::Table& table, const Vec<float>* values, Use use) {
    MKLPACK_UNROLL
    for (int p = 0; p < t.points; ++p) {
        if (p < t.paired && p % 2) continue;
        Combination halves[2];
        MKLPACK_UNROLL
        for (int k = count - 1; k >= 0; --k) halves[p < t.paired ? k % 2 : 0].add(table[p][k], values[k]);
        if (p < t.paired) use(p, halves[0].sum + halves[1].sum), use(p + 1, halves[0].sum - halves[1].sum);
        else use(p, halves[0].sum);
    }
}

template <const ToomCookTables& t>
void transform_inputs(Rows frames, Size apart, Size count, Rows points, Size point_bytes) {
    constexpr int reach = t.taps + toom_cook_outputs - 1;
    for (Size i = 0; i < count; ++i) {
        for (Size c = 0; c < slab_channels; c += lanes<float>) {
            Vec<float> values[reach];
            MKLPACK_UNROLL
            for (int k = 0; k < reach; ++k) values[k] = load(values_at<float>(row_of<char>(frames, i) + k * apart) + c);
            at_each_point<t, reach>(t.inputs, values, [&](int p, Vec<float> value) MKLPACK_LAMBDA {
                store(row_of<float>(Rows{row_of<char>(points, i), point_bytes}, p) + c, value);
            });
        }
    }
}

template <const ToomCookTables& t>
void transform_weights(Rows taps, Size apart, Size present, Size count, char* const* points) {
    for (Size i = 0; i < count; ++i) {
        for (Size c = 0; c < slab_channels; c += lanes<float>) {
            Vec<float> values[t.taps];
            MKLPACK_UNROLL
            for (int k = 0; k < t.taps; ++k)
                values[k] = k < present ? load(values_at<float>(row_of<char>(taps, i) + k * apart) + c) : Vec<float>{};
            at_each_point<t, t.taps>(t.weights, values, [&](int p, Vec<float> value) MKLPACK_LAMBDA {
                if (p < t.points - 1 || points[p])
                    store(reinterpret_cast<float*>(points[p]) + i * slab_channels + c, value);
            });
        }
    }
}

template <const ToomCookTables& t>
void transform_outputs(Rows points, Size point_bytes, Size count, Rows frames, Size apart) {
    for (Size i = 0; i < count; ++i) {
        for (Size c = 0; c < slab_channels; c += lanes<float>) {
            const auto product = [&](int p) MKLPACK_LAMBDA {
                return load(values_at<float>(row_of<char>(points, i) + p * point_bytes) + c);
            };
            Combination outputs[toom_cook_outputs];
            MKLPACK_UNROLL
            for (int p = 0; p < t.points; ++p) {
                if (p < t.paired && p % 2) continue;
                const Vec<float> even = p < t.paired ? product(p) + product(p + 1) : product(p);
                const Vec<float> odd = p < t.paired ? product(p) - product(p + 1) : even;
                MKLPACK_UNROLL
                for (int o = 0; o < toom_cook_outputs; ++o) outputs[o].add(t.outputs[p][o], o % 2 ? odd : even);
            }
            MKLPACK_UNROLL
            for (int o = 0; o < toom_cook_outputs; ++o)
                store(row_of<float>(Rows{row_of<char>(frames, i), apart}, o) + c, outputs[o].sum);
        }
    }
}

template <const ToomCookTables&... t>
constexpr ToomCookKernels toom_cook_kernels[] = {
    {t.taps, t.points, transform_inputs<t>, transform_weights<t>, transform_outputs<t>}...};

}  // namespace
}  // namespace MKLPACK_ISA
