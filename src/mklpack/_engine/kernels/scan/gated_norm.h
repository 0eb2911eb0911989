// The gated RMS norm, a group of a row at a time. Its results also hold what one pass leaves for the next.
#pragma once

#include "_engine/kernels/scan/formulas.h"
#include "_engine/kernels/simd/array_loops.h"
#include "_engine/kernels/simd/reductions.h"

namespace MKLPACK_ISA::scans {

template <class T>
struct GatedNorm {
    using V = Vec<T>;

    static void forward(const GatedNormDescription& d, const GatedNormCall& call, Size first, Size end) {
        const Size n = d.group_size;
        for (Size row = first; row < end; ++row) {
            for (Size offset = 0; offset < d.groups * n; offset += n) {
                const T *x = row_of<const T>(call.x, row) + offset;
                const T* weight = static_cast<const T*>(call.weight) + offset;
                const T* gate = call.gate.data ? row_of<const T>(call.gate, row) + offset : nullptr;
                T* y = row_of<T>(call.y, row) + offset;
                if (gate) apply_gate(y, x, gate, n);
                const T* gated = gate ? y : x;
                const T* measured = d.norm_before_gate ? x : gated;
                const T scale = scale_for(d, sum_of_squares(measured, n));
                for_vectors<T>(n, [=](Size i, auto used) MKLPACK_LAMBDA {
                    store(y + i, load(gated + i, used) * scale * load(weight + i, used), used);
                });
            }
        }
    }

    static void backward(const GatedNormDescription& d, const GatedNormCall& call, const GatedNormGradients& g,
                         Size first, Size end) {
        const Size n = d.group_size;
        memset(g.weight, 0, size_t(d.groups * n) * sizeof(T));
        for (Size row = first; row < end; ++row) {
            for (Size offset = 0; offset < d.groups * n; offset += n) {
                const auto at = [=](Rows m) MKLPACK_LAMBDA { return m.data ? row_of<T>(m, row) + offset : nullptr; };
                const Group group{at(call.x), at(call.gate), static_cast<const T*>(call.weight) + offset, at(g.y),
                                  at(g.x), at(g.gate), static_cast<T*>(g.weight) + offset};
                if (!group.gate) pass_back<NO_GATE>(d, group);
                else if (d.norm_before_gate) pass_back<GATE_AFTER>(d, group);
                else pass_back<GATE_BEFORE>(d, group);
            }
        }
    }

private:
    enum Gate { NO_GATE, GATE_BEFORE, GATE_AFTER };

    struct Group {
        const T *x, *gate, *weight, *dy;
        T *dx, *dgate, *dweight;
    };

    static MKLPACK_INLINE T scale_for(const GatedNormDescription& d, T squares) {
        return T(1 / __builtin_sqrt(double(squares) / double(d.group_size) + d.epsilon));
    }

    static MKLPACK_OUT_OF_LINE void apply_gate(T* y, const T* x, const T* gate, Size n) {
        for_chains<T, band>(
            0, n, [=](Size i) MKLPACK_LAMBDA { fetch(ahead_bytes, x + i, gate + i, y + i); },
            [=](Size i, auto used) MKLPACK_LAMBDA { return load(x + i, used) * silu(load(gate + i, used)); },
            [=](Size i, auto used, V v) MKLPACK_LAMBDA { store(y + i, v, used); });
    }

    static MKLPACK_OUT_OF_LINE void find_sigmoids(T* to, const T* gate, Size n) {
        for_chains<T, band>(
            0, n, [=](Size i) MKLPACK_LAMBDA { fetch(ahead_bytes, gate + i, to + i); },
            [=](Size i, auto used) MKLPACK_LAMBDA { return sigmoid(load(gate + i, used)); },
            [=](Size i, auto used, V v) MKLPACK_LAMBDA { store(to + i, v, used); });
    }

    template <Gate where>
    static void pass_back(const GatedNormDescription& d, const Group p) {
        const Size n = d.group_size;
        if constexpr (where != NO_GATE) find_sigmoids(p.dgate, p.gate, n);
        const auto opening = [=](Size i, auto used) MKLPACK_LAMBDA {
            return where == NO_GATE ? constant<V>(1) : load(p.gate + i, used) * load(p.dgate + i, used);
        };
        // In every case y = x opening weight scale, and only what the scale measures differs.
        V squares{}, dscales{};
        for_vectors<T>(n, [&](Size i, auto used) MKLPACK_LAMBDA {
            const V x = load(p.x + i, used), gated = x * opening(i, used), measured = where == GATE_BEFORE ? gated : x;
            squares += measured * measured;
            dscales += gated * load(p.weight + i, used) * load(p.dy + i, used);
        });
        const T scale = scale_for(d, sum_of_lanes(squares));
        const T shrink = sum_of_lanes(dscales) * scale / T(n) * scale;
        for_vectors<T>(n, [=](Size i, auto used) MKLPACK_LAMBDA {
            const V x = load(p.x + i, used), open = opening(i, used), dy = load(p.dy + i, used) * scale;
            store(p.dweight + i, fma(dy, x * open, load(p.dweight + i, used)), used);
            V dgated = dy * load(p.weight + i, used);
            if constexpr (where == GATE_BEFORE) dgated -= x * open * scale * shrink;
            store(p.dx + i, where == GATE_BEFORE ? dgated * open : dgated * open - x * scale * shrink, used);
            if constexpr (where != NO_GATE) {
                const V s = load(p.dgate + i, used);
                store(p.dgate + i, dgated * x * fma(open, 1 - s, s), used);
            }
        });
    }
};

}  // namespace MKLPACK_ISA::scans
