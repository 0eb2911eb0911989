// One step of either state-space scan, straight on the caller's state. States lie along the lanes.
#pragma once

#include "_engine/kernels/scan/formulas.h"
#include "_engine/kernels/simd/array_loops.h"

namespace MKLPACK_ISA::scans {

template <class T>
struct Step {
    using V = Vec<T>;
    static constexpr Size most_channels = 256, most_states = 256;  // that are taken at once

    // One row of values for each channel of a run.
    struct Run {
        alignas(64) T x[most_channels], drive[most_channels], dt[most_channels], decay[most_channels], y[most_channels];
    };

    static void read(T* to, Size room, Patch from, Size count) { gather(Sheet<T>{to, room, room}, 1, from, 1, count); }

    static void kernel(const ScanDescription& d, const ScanCall& call, const ScanPart& part) {
        const Size n = part.sequence, group = part.first / (d.heads / d.groups);
        const Size end = (part.first + part.count) * d.head_size;
        for (Size first = part.first * d.head_size; first < end; first += most_channels) {
            const Size count = lesser(most_channels, end - first), width = round_up(count, lanes<T>);
            Run run;
            read_run(d, call, n, first, count, run);
            for (Size s = 0; s < d.states; s += most_states) {
                const Size states = lesser(most_states, d.states - s);
                alignas(64) T b[most_states], c[most_states];
                const auto of_group = [&](const ScanArray& array) {
                    Patch patch = group_of(array, n, 0, group);
                    patch.data += s * patch.column;
                    return patch;
                };
                read(b, round_up(states, lanes<T>), of_group(call.b), states);
                read(c, round_up(states, lanes<T>), of_group(call.c), states);
                const Size offset = (n * d.heads * d.head_size + first) * d.states + s;
                const States span{call.initial ? static_cast<const T*>(call.initial) + offset : nullptr,
                                  call.final ? static_cast<T*>(call.final) + offset : nullptr,
                                  d.rate_per_state ? static_cast<const T*>(call.rates) + first * d.states + s : nullptr,
                                  b, c, states};
                if (d.rate_per_state) update<true>(d, span, count, run);
                else update<false>(d, span, count, run);
            }
            if (call.gate.data) {
                read(run.x, width, patch_of(call.gate, n, 0, first), count);
                for (Size v = 0; v < width; v += lanes<T>) store(run.y + v, load(run.y + v) * silu(load(run.x + v)));
            }
            scatter(patch_of(call.y, n, 0, first), Sheet<T>{run.y, width, width}, 1, count);
        }
    }

private:
    // Some of the states of a run's first channel. Those of the next lie d.states further on.
    struct States {
        const T* before;
        T* after;
        const T *rates, *b, *c;
        Size count;
    };

    // Fills the run, with the skip term in y.
    static void read_run(const ScanDescription& d, const ScanCall& call, Size n, Size first, Size count, Run& run) {
        const Size width = round_up(count, lanes<T>);
        const Size head = first / d.head_size, heads = (first + count - 1) / d.head_size + 1 - head;
        const Size head_width = round_up(heads, lanes<T>);
        alignas(64) T sizes[most_channels], bias[most_channels], decays[most_channels];
        read(sizes, head_width, patch_of(call.step_size, n, 0, head), heads);
        read(bias, head_width, dense_patch<T>(call.step_bias, head, 0), heads);
        read(decays, head_width, dense_patch<T>(d.rate_per_state ? nullptr : call.rates, head, 0), heads);
        for (Size v = 0; v < head_width; v += lanes<T>) {
            const V given = load(sizes + v) + load(bias + v);
            const V size = clamp(d.softplus ? softplus(given) : given, d.least_step, d.most_step);
            store((d.rate_per_state ? run.dt : sizes) + v, size);
            if (!d.rate_per_state) store(decays + v, exp(size * rate_from(d, load(decays + v))));
        }
        if (!d.rate_per_state) {
            store(run.dt + width - lanes<T>, V{});
            spread_over_heads(run.dt, sizes, d.head_size, first, count);
            spread_over_heads(run.decay, decays, d.head_size, first, count);
        }
        read(run.x, width, patch_of(call.x, n, 0, first), count);
        store(run.y + width - lanes<T>, V{});
        gather_skips(d, call, first, count, run.y);
        for (Size v = 0; v < width; v += lanes<T>) {
            store(run.drive + v, load(run.x + v) * load(run.dt + v));
            store(run.y + v, load(run.x + v) * load(run.y + v));
        }
    }

    template <bool rate_per_state>
    static void update(const ScanDescription& d, const States& span, Size count, Run& run) {
        V sums[most_channels];
        Size i = 0;
        for (; i + band <= count; i += band) update_channels<rate_per_state, band>(d, span, run, i, sums + i);
        for (; i < count; ++i) update_channels<rate_per_state, 1>(d, span, run, i, sums + i);
        for (; i % lanes<T>; ++i) sums[i] = V{};
        for (i = 0; i < count; i += lanes<T>) add_to(run.y + i, sums_of_lanes<T>(sums + i));
    }

    // Several channels at once, so that their chains of arithmetic overlap. The lanes of each sum add up to an output.
    template <bool rate_per_state, Size channels>
    static MKLPACK_INLINE void update_channels(const ScanDescription& d, const States span, const Run& run, Size first,
                                               V* sums) {
        const Size stride = d.states;
        const bool log_rates = d.log_rates;
        const auto each = [](auto body) MKLPACK_LAMBDA {
            MKLPACK_UNROLL
            for (Size i = 0; i < channels; ++i) body(i);
        };
        V decay[channels], drive[channels], sum[channels] = {};
        each([&](Size i) MKLPACK_LAMBDA { drive[i] = splat(run.drive[first + i]); });
        if constexpr (!rate_per_state) each([&](Size i) MKLPACK_LAMBDA { decay[i] = splat(run.decay[first + i]); });
        const auto update_states = [&](Size s, auto used) MKLPACK_LAMBDA {
            const auto place = [=](Size i) MKLPACK_LAMBDA { return (first + i) * stride + s; };
            // The processor does not foresee reads that take turns between rows, so later rows are asked for in order.
            MKLPACK_UNROLL
            for (Size line = 0; line < channels * Size(sizeof(V)); line += 64)
                fetch(ahead_bytes + (first * stride + channels * s) * Size(sizeof(T)) + line, span.before);
            if constexpr (rate_per_state) {
                each([&](Size i) MKLPACK_LAMBDA { decay[i] = load(span.rates + place(i), used); });
                if (log_rates) each([&](Size i) MKLPACK_LAMBDA { decay[i] = -exp(decay[i]); });
                each([&](Size i) MKLPACK_LAMBDA { decay[i] = exp(decay[i] * run.dt[first + i]); });
            }
            const V b = load(span.b + s), c = load(span.c + s);
            each([&](Size i) MKLPACK_LAMBDA {
                const V h = fma(decay[i], span.before ? load(span.before + place(i), used) : V{}, b * drive[i]);
                if (span.after) store(span.after + place(i), h, used);
                sum[i] = fma(h, c, sum[i]);
            });
        };
        // The few channels that are left over need no loop of their own for whole vectors.
        if constexpr (channels == band) for_vectors<T>(span.count, update_states);
        else for (Size s = 0; s < span.count; s += lanes<T>) update_states(s, lesser(lanes<T>, span.count - s));
        each([&](Size i) MKLPACK_LAMBDA { sums[i] = sum[i]; });
    }
};

}  // namespace MKLPACK_ISA::scans
