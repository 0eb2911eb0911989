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

// The points come in this order: pairs a and -a, then any zero, any three products for i and -i, and infinity.
// The second of a pair has the coefficients of the first, with the odd ones negated, and so is left out of the tables.
struct ToomCookTables {
    int taps = 0, points = 0, paired = 0;
    double inputs[toom_cook_most_points][8] = {}, weights[toom_cook_most_points][8] = {};
    double outputs[toom_cook_most_points][8] = {};
};

struct Polynomial {
    double at[8] = {1};

    // This times (x^degree + constant).
    constexpr Polynomial times(int degree, double constant) const {
        Polynomial product;
        for (int k = 0; k < 8; ++k) product.at[k] = at[k] * constant + (k >= degree ? at[k - degree] : 0);
        return product;
    }

    constexpr double operator()(double x) const {
        double value = 0;
        for (int k = 7; k >= 0; --k) value = value * x + at[k];
        return value;
    }
};

// Zero is a point if the taps are odd. Without a third pair, more than three taps take i and -i.
constexpr ToomCookTables toom_cook_tables(int taps, double a, double b, double c = 0) {
    ToomCookTables t;
    t.taps = taps, t.paired = c ? 6 : 4;
    const double real[7] = {a, -a, b, -b, c, -c, 0};
    const int reals = t.paired + taps % 2;
    const bool imaginary = taps > 3 && !c;
    const auto zero_but_at = [&](int point, bool at_i) {
        Polynomial product;
        for (int p = 0; p < reals; ++p)
            if (p != point) product = product.times(1, -real[p]);
        return at_i ? product.times(2, 1) : product;
    };

    for (int p = 0; p < reals; ++p) {
        const Polynomial lagrange = zero_but_at(p, imaginary);
        double power = 1;
        for (int k = 0; k < 8; ++k, power *= real[p])
            t.inputs[p][k] = lagrange.at[k], t.weights[p][k] = power / lagrange(real[p]), t.outputs[p][k] = power;
    }
    t.points = reals;

    if (imaginary) {
        // With R zero at the real points, the input at i is x R + i R, and the weight is i^(j - 1) w[j] / R(i).
        // The outputs are real parts of i^o times their product, for which three real products are enough.
        const Polynomial rest = zero_but_at(-1, false), shifted = rest.times(1, 0);
        constexpr double cosine[4] = {1, 0, -1, 0}, sine[4] = {0, 1, 0, -1};
        double size = 0;  // R(i) is this, times i if zero is a point
        for (int k = 0; k < 8; ++k) size += rest.at[k] * (cosine[k % 4] + sine[k % 4]);
        for (int k = 0, p = t.points; k < 8; ++k) {
            const int turns = (k + 3 - taps % 2) % 4;
            const double re = cosine[turns] / size, im = sine[turns] / size;
            t.inputs[p][k] = shifted.at[k] + rest.at[k], t.weights[p][k] = re;
            t.inputs[p + 1][k] = rest.at[k], t.weights[p + 1][k] = re + im;
            t.inputs[p + 2][k] = shifted.at[k], t.weights[p + 2][k] = im - re;
            t.outputs[p][k] = cosine[k % 4] - sine[k % 4];
            t.outputs[p + 1][k] = -cosine[k % 4];
            t.outputs[p + 2][k] = -sine[k % 4];
        }
        t.points += 3;
    }

    const Polynomial all = zero_but_at(-1, imaginary);
    for (int k = 0; k < 8; ++k) t.inputs[t.points][k] = all.at[k];
    t.weights[t.points][taps - 1] = t.outputs[t.points][toom_cook_outputs - 1] = 1;
    ++t.points;
    return t;
}

// Of all multiples of 1/8, these points magnify independent rounding errors least: by the factor beside each.
constexpr ToomCookTables two_taps = toom_cook_tables(2, 0.375, 1.25);           // 1.7
constexpr ToomCookTables three_taps = toom_cook_tables(3, 0.625, 1.5);          // 2.2
constexpr ToomCookTables four_taps = toom_cook_tables(4, 0.25, 0.875, 1.75);    // 3.0
constexpr ToomCookTables five_taps = toom_cook_tables(5, 0.5, 1, 2);            // 4.4
constexpr ToomCookTables gentle_four_taps = toom_cook_tables(4, 0.5, 1.25);     // 1.4
constexpr ToomCookTables gentle_five_taps = toom_cook_tables(5, 0.75, 1.375);   // 1.7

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
MKLPACK_INLINE void at_each_point(const double (&table)[toom_cook_most_points][8], const Vec<float>* values, Use use) {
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
