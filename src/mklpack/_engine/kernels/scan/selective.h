// Mamba's scan, in which every state of every channel decays at a rate of its own.
//
// Channels lie along the lanes. A band of states stays in registers through a block of steps, and most of the time goes
// to their exponentials.
#pragma once

#include "_engine/kernels/scan/blocks.h"
#include "_engine/kernels/scan/formulas.h"

namespace MKLPACK_ISA::scans {

// In float32, rates are scaled so that a decay is a power of two.
template <class T> constexpr double rate_scale = sizeof(T) == 4 ? 1.4426950408889634 : 1;
// Below this size, such a power is a normal number.
constexpr float largest_plain_exponent = 124;

// The decay for a scaled rate times dt. Where `in_range` is true of x, either choice gives the same bits.
template <bool in_range, class V>
MKLPACK_INLINE V decay_for(V x) {
    if constexpr (is_float<V>) {
        if constexpr (!in_range) x = clamp(x, -127, 128);
        const V shift = constant<V>(in_range ? 0x1.8p23 : 0x1.8p23 + 127), shifted = x + shift;
        // 2^r for |r| <= 1/2. It is exactly 1 at 0, so that a tiny step forgets nothing.
        const V power = polynomial(x - (shifted - shift), 1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151265,
                                   0.00132647271);
        const Bits<V> exponent = Bits<V>(shifted) << 23;
        return in_range ? V(Bits<V>(power) + exponent) : power * V(exponent);
    } else {
        return exp(x);
    }
}

template <class T>
class SelectiveScan {
    using V = Vec<T>;
    enum Wanted { STATE, OUTPUTS, HISTORY };  // each includes those before it

public:
    const Size state_rows;
    Sheet<T> state, dstate{};  // states by channels

    SelectiveScan(const ScanDescription& description, Size count, bool backward, Arena<T>& arena)
        : state_rows(round_up(description.states, band)), d(description), channels(count),
          width(round_up(count, lanes<T>)) {
        arena.deal(state_rows, width, state, rates);
        arena.deal(block_steps, width, x, dt, drive, y, gate);
        arena.deal(block_steps, state_rows, b, c);
        arena.deal(1, width, bias, skip, largest_rate);
        in_range = reinterpret_cast<bool*>(arena.values(width));
        history = reinterpret_cast<History*>(arena.values(sizeof(History) / sizeof(T)));
        if (!backward) return;
        arena.deal(state_rows, width, dstate, drates);
        arena.deal(block_steps, width, slopes, dy, ddt, ddrive);
        arena.deal(state_rows, block_steps, db, dc);
        arena.deal(1, width, dbias, dskip);
    }

    void prepare(const ScanCall& the_call, const ScanPart& the_part) {
        call = &the_call, part = &the_part;
        group = part->first / (d.heads / d.groups);
        gather(rates, dense_patch<T>(call->rates, part->first * d.states, d.states).transposed(), d.states, channels);
        gather(bias, 1, dense_patch<T>(call->step_bias, part->first, 0), 1, channels);
        gather(skip, 1, dense_patch<T>(call->skip, part->first, 0), 1, channels);
        for (Size v = 0; v < width; v += lanes<T>) {
            V largest{};
            for (Size s = 0; s < d.states; ++s) {
                const V rate = rate_from(d, load(rates[s] + v)) * T(rate_scale<T>);
                store(rates[s] + v, rate);
                largest = at_least(largest, abs(rate)) + (rate - rate);  // NaN unless the rate is finite
            }
            store(largest_rate[0] + v, largest);
        }
        if (dstate.data) drates.clear(state_rows), dbias.clear(1), dskip.clear(1);
    }

    void read_state(Sheet<T> to, const void* array) const { gather(to, state_in(array), d.states, channels); }
    void write_state(void* array, Sheet<T> from) const { scatter(state_in(array), from, d.states, channels); }

    void forward(Size step, Size count, Ends, bool outputs) {
        read_block(step, count, outputs, false);
        for (Size v = 0; v < width; v += lanes<T>) {
            for (Size s = 0; s < state_rows; s += band) {
                if (outputs) advance<OUTPUTS>(s, v, count);
                else advance<STATE>(s, v, count);
            }
        }
        if (!outputs) return;
        if (call->gate.data) {
            gather(gate, at(call->gate, step), count, channels);
            apply_gate(y, gate, count);
        }
        scatter(at(call->y, step), y, count, channels);
    }

    void backward(const ScanGradients& g, Size step, Size count, Ends) {
        read_block(step, count, true, true);
        gather(dy, at(g.y, step), count, channels);
        if (call->gate.data) {
            gather(gate, at(call->gate, step), count, channels);
            pass_back_through_gate(dy, gate, count);
        }
        ddt.clear(count), ddrive.clear(count);
        for (Size s = 0; s < state_rows; s += band) {
            memset(history->db, 0, sizeof history->db), memset(history->dc, 0, sizeof history->dc);
            for (Size v = 0; v < width; v += lanes<T>) {
                advance<HISTORY>(s, v, count);
                retreat(s, v, count);
            }
            for (Size i = 0; i < band; ++i) {
                for (Size t = 0; t < count; t += lanes<T>) {
                    store(db[s + i] + t, sums_of_lanes<T>(history->db[i] + t));
                    store(dc[s + i] + t, sums_of_lanes<T>(history->dc[i] + t));
                }
            }
        }
        finish_block(count);
        scatter(at(g.x, step), ddrive, count, channels);
        scatter(at(g.step_size, step), ddt, count, channels);
        if (call->gate.data) scatter(at(g.gate, step), gate, count, channels);
        const Size first = ((part->sequence * d.steps + step) * d.groups + group) * d.states;
        scatter(dense_patch<T>(g.b, first, d.groups * d.states).transposed(), db, d.states, count);
        scatter(dense_patch<T>(g.c, first, d.groups * d.states).transposed(), dc, d.states, count);
    }

    void finish(const ScanGradients& g) {
        if (d.log_rates) {
            fill(drates, state_rows, [this](Size s, Size v) MKLPACK_LAMBDA {
                return load(drates[s] + v) * load(rates[s] + v) * T(1 / rate_scale<T>);
            });
        }
        scatter(dense_patch<T>(g.rates, part->first * d.states, d.states).transposed(), drates, d.states, channels);
        scatter(dense_patch<T>(g.step_bias, part->first, 0), dbias, 1, channels);
        scatter(dense_patch<T>(g.skip, part->first, 0), dskip, 1, channels);
    }

private:
    // Of one band of states. The first two are of one vector of channels; the others are summed over all the vectors.
    struct History {
        V decay[block_steps][band], state[block_steps + 1][band];
        V db[band][block_steps], dc[band][block_steps];
    };

    Patch at(const ScanArray& array, Size step) const { return patch_of(array, part->sequence, step, part->first); }

    Patch state_in(const void* array) const {
        return dense_patch<T>(array, (part->sequence * d.heads + part->first) * d.states, d.states).transposed();
    }

    // Fills x, b, dt, drive = dt x and `in_range`; for outputs also c, and y with the skip term.
    MKLPACK_OUT_OF_LINE void read_block(Size step, Size count, bool outputs, bool backward) {
        gather(x, at(call->x, step), count, channels);
        gather(dt, at(call->step_size, step), count, channels);
        gather(b, group_of(call->b, part->sequence, step, group), count, d.states);
        if (outputs) gather(c, group_of(call->c, part->sequence, step, group), count, d.states);
        if (call->step_bias) {
            fill(dt, count, [dt = dt, bias = bias[0]](Size t, Size v) MKLPACK_LAMBDA {
                return load(dt[t] + v) + load(bias + v);
            });
        }
        find_time_steps(d, dt, backward ? slopes : Sheet<T>{}, count);
        const Sheet<T> x = this->x, dt = this->dt, drive = this->drive, y = this->y;
        for (Size v = 0; v < width; v += lanes<T>) {
            const V rate = load(largest_rate[0] + v), weight = load(skip[0] + v);
            auto within = V{} == V{};
            for (Size t = 0; t < count; ++t) {
                const V size = load(dt[t] + v), input = load(x[t] + v);
                within &= abs(size) * rate < largest_plain_exponent;
                store(drive[t] + v, size * input);
                store(y[t] + v, weight * input);
            }
            in_range[v] = sum_of_lanes(within ? V{} : constant<V>(1)) == 0;
        }
    }

    // Fills the history's decays, for the band of states from s and the vector of channels from v. In a loop of their
    // own, the long chains of the exponentials overlap far better than they do beside the recurrence.
    template <bool known_in_range>
    MKLPACK_OUT_OF_LINE void find_decays(Size s, Size v, Size count) {
        const T* sizes = dt[0] + v;
        const Size stride = dt.stride;
        History& past = *history;
        V rate[band];
        MKLPACK_UNROLL
        for (Size i = 0; i < band; ++i) rate[i] = load(rates[s + i] + v);
        for (Size t = 0; t < count; ++t) {
            const V size = load(sizes + t * stride);
            V decay[band];
            MKLPACK_UNROLL
            for (Size i = 0; i < band; ++i) decay[i] = decay_for<known_in_range>(size * rate[i]);
            MKLPACK_UNROLL
            for (Size i = 0; i < band; ++i) past.decay[t][i] = decay[i];
        }
    }

    // Takes those states through the block.
    template <Wanted wanted>
    MKLPACK_OUT_OF_LINE void advance(Size s, Size v, Size count) {
        if (sizeof(T) == 4 && in_range[v]) find_decays<sizeof(T) == 4>(s, v, count);
        else find_decays<false>(s, v, count);
        const T *drives = drive[0] + v, *bs = b[0] + s, *cs = c[0] + s;
        T* const ys = y[0] + v;
        History& past = *history;
        const Size stride = dt.stride, state_stride = b.stride;
        V h[band];
        MKLPACK_UNROLL
        for (Size i = 0; i < band; ++i) {
            h[i] = load(state[s + i] + v);
            if constexpr (wanted == HISTORY) past.state[0][i] = h[i];
        }
        for (Size t = 0; t < count; ++t) {
            const V input = load(drives + t * stride);
            V sum = wanted == STATE ? V{} : load(ys + t * stride);
            MKLPACK_UNROLL
            for (Size i = 0; i < band; ++i) {
                h[i] = fma(past.decay[t][i], h[i], input * splat(bs[t * state_stride + i]));
                if constexpr (wanted != STATE) sum = fma(h[i], splat(cs[t * state_stride + i]), sum);
                if constexpr (wanted == HISTORY) past.state[t + 1][i] = h[i];
            }
            if constexpr (wanted != STATE) store(ys + t * stride, sum);
        }
        MKLPACK_UNROLL
        for (Size i = 0; i < band; ++i) store(state[s + i] + v, h[i]);
    }

    // Takes their gradients back through the history that `advance` has just left.
    MKLPACK_OUT_OF_LINE void retreat(Size s, Size v, Size count) {
        const T *sizes = dt[0] + v, *drives = drive[0] + v, *dys = dy[0] + v, *bs = b[0] + s, *cs = c[0] + s;
        T *const dsizes = ddt[0] + v, *const ddrives = ddrive[0] + v;
        History& past = *history;
        const Size stride = dt.stride, state_stride = b.stride;
        V dh[band], rate[band], drate[band] = {};
        MKLPACK_UNROLL
        for (Size i = 0; i < band; ++i) dh[i] = load(dstate[s + i] + v), rate[i] = load(rates[s + i] + v);
        for (Size t = count - 1; t >= 0; --t) {
            const V size = load(sizes + t * stride), input = load(drives + t * stride), dout = load(dys + t * stride);
            V dsize = load(dsizes + t * stride), dinput = load(ddrives + t * stride);
            MKLPACK_UNROLL
            for (Size i = 0; i < band; ++i) {
                const V total = fma(dout, splat(cs[t * state_stride + i]), dh[i]);
                past.dc[i][t] = fma(dout, past.state[t + 1][i], past.dc[i][t]);
                past.db[i][t] = fma(total, input, past.db[i][t]);
                dinput = fma(total, splat(bs[t * state_stride + i]), dinput);
                dh[i] = total * past.decay[t][i];
                const V dexponent = dh[i] * past.state[t][i];
                dsize = fma(dexponent, rate[i], dsize);
                drate[i] = fma(dexponent, size, drate[i]);
            }
            store(dsizes + t * stride, dsize), store(ddrives + t * stride, dinput);
        }
        MKLPACK_UNROLL
        for (Size i = 0; i < band; ++i) store(dstate[s + i] + v, dh[i]), add_to(drates[s + i] + v, drate[i]);
    }

    // Leaves the gradients of x in `ddrive`, of the step sizes in `ddt`, and of the gate in `gate`.
    MKLPACK_OUT_OF_LINE void finish_block(Size count) {
        const bool gated = call->gate.data;
        for (Size v = 0; v < width; v += lanes<T>) {
            V bias_sum{}, skip_sum{};
            for (Size t = 0; t < count; ++t) {
                const Size i = t * x.stride + v;
                const V input = load(x.data + i), dout = load(dy.data + i), dinput = load(ddrive.data + i);
                const V dsize = fma(dinput, input, load(ddt.data + i) * T(1 / rate_scale<T>)) * load(slopes.data + i);
                store(ddt.data + i, dsize);
                store(ddrive.data + i, fma(dinput, load(dt.data + i), dout * load(skip[0] + v)));
                if (gated) store(gate.data + i, load(gate.data + i) * load(y.data + i));
                bias_sum += dsize, skip_sum = fma(dout, input, skip_sum);
            }
            add_to(dbias[0] + v, bias_sum), add_to(dskip[0] + v, skip_sum);
        }
    }

    const ScanDescription& d;
    const ScanCall* call = nullptr;
    const ScanPart* part = nullptr;
    const Size channels, width;
    Size group = 0;
    Sheet<T> rates, drates{};                                           // states by channels
    Sheet<T> x, dt, drive, y, gate, slopes{}, dy{}, ddt{}, ddrive{};    // steps by channels
    Sheet<T> b, c;                                                      // steps by states
    Sheet<T> db{}, dc{};                                                // states by steps
    Sheet<T> bias, skip, largest_rate, dbias{}, dskip{};                // one row of channels
    bool* in_range;  // at each vector's first channel: whether all its exponents in this block are
    History* history;
};

}  // namespace MKLPACK_ISA::scans
