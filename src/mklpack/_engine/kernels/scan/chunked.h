// Mamba-2's scan, in which all the states of a head decay alike. A block of steps is then a few small products.
//
// With H the head's state (states by channels) before the block, and X, B and C the block's steps as rows:
//
//     since[t]      = the decay from before the block to step t
//     between[t][s] = the decay from step s to step t, or 0 if s > t
//     mix[t][s]     = (C B')[t][s] between[t][s] dt[s]
//     Y             = since (C H) + mix X
//     H             = since[last] H + B' (between[last] dt X)
//
// That is two multiply-adds for each state and step, where the recurrence has three and must load and store the state.
// Nothing is divided by a decay, and no gradient is a difference of large sums, so any time step is safe.
#pragma once

#include "_engine/kernels/scan/blocks.h"
#include "_engine/kernels/scan/formulas.h"
#include "_engine/kernels/scan/products.h"

namespace MKLPACK_ISA::scans {

template <class T>
class ChunkedScan {
    using V = Vec<T>;
    static constexpr Size step_vectors = block_steps / lanes<T>;
    static constexpr T one = 1;

public:
    const Size state_rows;
    Sheet<T> state, dstate{};  // states by channels, head after head

    ChunkedScan(const ScanDescription& description, Size count, bool backward, Arena<T>& arena)
        : state_rows(count * round_up(description.states, band)), d(description), heads(count),
          states(round_up(d.states, band)), width(round_up(d.head_size, tile_width<T>)) {
        arena.deal(state_rows, width, state);
        arena.deal(block_steps, width, x, y, gate, scaled);
        arena.deal(states, block_steps, b, c);
        arena.deal(block_steps, block_steps, scores, between, mix);
        arena.deal(round_up(heads, band), block_steps, dt, decays, since);
        arena.deal(heads, width, skip);
        rates = arena.values(heads);
        if (!backward) return;
        arena.deal(state_rows, width, dstate);
        arena.deal(block_steps, width, dy, dx);
        arena.deal(d.head_size, block_steps, x_turned, dy_turned);
        arena.deal(states, block_steps, db, dc, through_state);
        arena.deal(block_steps, block_steps, dscores, dmix);
        arena.deal(round_up(heads, band), block_steps, slopes);
        arena.deal(heads, width, dskip);
        drates = arena.values(heads), dbias = arena.values(heads);
    }

    void prepare(const ScanCall& the_call, const ScanPart& the_part) {
        call = &the_call, part = &the_part;
        group = part->first / (d.heads / d.groups);
        skip.clear(heads);
        for (Size head = 0; head < heads; ++head) {
            rates[head] = rate_from(d, splat(static_cast<const T*>(call->rates)[part->first + head]))[0];
            gather_skips(d, *call, (part->first + head) * d.head_size, d.head_size, skip[head]);
            if (dstate.data) drates[head] = dbias[head] = 0;
        }
        if (dstate.data) dskip.clear(heads);
    }

    void read_state(Sheet<T> to, const void* array) const {
        for (Size head = 0; head < heads; ++head)
            gather(of_head(to, head), state_in(array, head), d.states, d.head_size);
    }

    void write_state(void* array, Sheet<T> from) const {
        for (Size head = 0; head < heads; ++head)
            scatter(state_in(array, head), of_head(from, head), d.states, d.head_size);
    }

    void forward(Size step, Size count, Ends ends, bool outputs) {
        read_block(step, count, outputs, false);
        for (Size head = 0; head < heads; ++head) {
            gather(x, at(call->x, step, head), count, d.head_size);
            find_mix(head, outputs);
            if (outputs) {
                find_outputs(head, ends);
                if (call->gate.data) {
                    gather(gate, at(call->gate, step, head), count, d.head_size);
                    apply_gate(y, gate, count);
                }
                scatter(at(call->y, step, head), y, count, d.head_size);
            }
            if (ends.to_nothing) continue;
            scale_rows(scaled, x, weights);
            multiply(of_head(state, head), as_it_is(b), scaled, states, count, since[head] + count - 1);
        }
    }

    void backward(const ScanGradients& g, Size step, Size count, Ends ends) {
        read_block(step, count, true, true);
        db.clear(states), dc.clear(states), dscores.clear(rows);
        for (Size head = 0; head < heads; ++head) {
            gather(x, at(call->x, step, head), count, d.head_size);
            gather(dy, at(g.y, step, head), count, d.head_size);
            find_mix(head, true);
            if (call->gate.data) {
                gather(gate, at(call->gate, step, head), count, d.head_size);
                pass_back_through_gate(dy, gate, count);
                find_outputs(head, ends);
                fill(gate, rows, [this](Size t, Size v) MKLPACK_LAMBDA { return load(gate[t] + v) * load(y[t] + v); });
                scatter(at(g.gate, step, head), gate, count, d.head_size);
            }
            find_input_gradient(head, ends);
            scatter(at(g.x, step, head), dx, count, d.head_size);
            find_other_gradients(head, count, ends);
            if (ends.from_zeros) continue;
            scale_rows(scaled, dy, since[head]);
            multiply(of_head(dstate, head), as_it_is(c), scaled, states, count, since[head] + count - 1);
        }
        scatter(patch_of(g.step_size, part->sequence, step, part->first).transposed(), slopes, heads, count);
        multiply(db, as_it_is(c), dscores, states, count, &one);
        gather(dmix, dscores.patch().transposed(), count, count);
        multiply(dc, as_it_is(b), dmix, states, count, &one);
        const Size first = ((part->sequence * d.steps + step) * d.groups + group) * d.states;
        scatter(dense_patch<T>(g.b, first, d.groups * d.states).transposed(), db, d.states, count);
        scatter(dense_patch<T>(g.c, first, d.groups * d.states).transposed(), dc, d.states, count);
    }

    void finish(const ScanGradients& g) const {
        for (Size head = 0; head < heads; ++head) {
            static_cast<T*>(g.rates)[part->first + head] = d.log_rates ? drates[head] * rates[head] : drates[head];
            static_cast<T*>(g.step_bias)[part->first + head] = dbias[head];
        }
        scatter(dense_patch<T>(g.skip, part->first * d.head_size, d.head_size), dskip, heads, d.head_size);
    }

private:
    Sheet<T> of_head(Sheet<T> sheet, Size head) const { return sheet.from_row(head * states); }

    Patch at(const ScanArray& array, Size step, Size head) const {
        return patch_of(array, part->sequence, step, (part->first + head) * d.head_size);
    }

    Patch state_in(const void* array, Size head) const {
        const Size first = (part->sequence * d.heads + part->first + head) * d.head_size * d.states;
        return dense_patch<T>(array, first, d.states).transposed();
    }

    // The numbers of the steps in a vector of them.
    static MKLPACK_INLINE V steps_from(Size first) { return lane_numbers<T>() + T(first); }

    MKLPACK_OUT_OF_LINE void scale_rows(Sheet<T> to, Sheet<T> from, const T* factors) const {
        fill(to, rows, [=](Size t, Size v) MKLPACK_LAMBDA { return load(from[t] + v) * factors[t]; });
    }

    // Fills all that the heads share, and each head's dt and decays. Steps beyond `count` get a dt of zero.
    MKLPACK_OUT_OF_LINE void read_block(Size step, Size count, bool outputs, bool backward) {
        rows = round_up(count, band);
        gather(b, group_of(call->b, part->sequence, step, group).transposed(), d.states, count);
        if (outputs) {
            gather(c, group_of(call->c, part->sequence, step, group).transposed(), d.states, count);
            multiply(scores, turned(c), b, rows, d.states);
        }
        gather(dt, patch_of(call->step_size, part->sequence, step, part->first).transposed(), heads, count);
        if (const T* bias = static_cast<const T*>(call->step_bias))
            for (Size head = 0; head < heads; ++head)
                for (Size t = 0; t < block_steps; t += lanes<T>) add_to(dt[head] + t, splat(bias[part->first + head]));
        find_time_steps(d, dt, backward ? slopes : Sheet<T>{}, heads);
        for (Size head = 0; head < heads; ++head) {
            // Adding exponents, and not multiplying decays, keeps steps that are too short to change a decay from 1.
            T *sizes = dt[head], *exponents = since[head], elapsed = 0;
            const T rate = rates[head];
            for (Size t = count; t < block_steps; ++t) sizes[t] = 0;
            for (Size t = 0; t < block_steps; ++t) exponents[t] = (elapsed += sizes[t]) * rate;
        }
        for (Size head = 0; head < heads; ++head) {
            for (Size t = 0; t < block_steps; t += lanes<T>) {
                store(decays[head] + t, exp(load(dt[head] + t) * rates[head]));
                store(since[head] + t, exp(load(since[head] + t)));
            }
        }
    }

    // Fills `between`, and `weights`, with which each step's input reaches the last state; for outputs also `mix`.
    MKLPACK_OUT_OF_LINE void find_mix(Size head, bool outputs) {
        const Sheet<T> between = this->between, mix = this->mix, scores = this->scores;
        const T *decay = decays[head], *sizes = dt[head];
        V row[step_vectors] = {}, now{};
        for (Size t = 0, end = rows; t < end; ++t, now += 1) {
            MKLPACK_UNROLL
            for (Size i = 0; i < step_vectors; ++i) {
                const Size s = i * lanes<T>;
                row[i] = steps_from(s) == now ? constant<V>(1) : row[i] * decay[t];
                if (!outputs) continue;
                store(between[t] + s, row[i]);
                store(mix[t] + s, row[i] * load(sizes + s) * load(scores[t] + s));
            }
        }
        MKLPACK_UNROLL
        for (Size i = 0; i < step_vectors; ++i) {
            store(to_last + i * lanes<T>, row[i]);
            store(weights + i * lanes<T>, row[i] * load(sizes + i * lanes<T>));
        }
    }

    // Fills y, before the gate.
    MKLPACK_OUT_OF_LINE void find_outputs(Size head, Ends ends) {
        if (ends.from_zeros) y.clear(rows);
        else multiply(y, turned(c), of_head(state, head), rows, d.states);
        multiply_lower(y, mix, x, rows, since[head]);
        if (!call->skip) return;
        fill(y, rows, [x = x, y = y, weight = skip[head]](Size t, Size v) MKLPACK_LAMBDA {
            return fma(load(x[t] + v), load(weight + v), load(y[t] + v));
        });
    }

    // Fills dx, and adds to the gradient of the skip weights.
    MKLPACK_OUT_OF_LINE void find_input_gradient(Size head, Ends ends) {
        if (ends.to_nothing) dx.clear(rows);
        else multiply(dx, turned(b), of_head(dstate, head), rows, d.states);
        fill(dx, rows, [dx = dx, dy = dy, factors = +weights, weight = skip[head]](Size t, Size v) MKLPACK_LAMBDA {
            return fma(load(dy[t] + v), load(weight + v), load(dx[t] + v) * factors[t]);
        });
        // A step reaches only later ones, so each run of rows starts at the diagonal.
        constexpr Size run = 3 * band;
        for (Size s = 0; s < rows; s += run) {
            const LeftOperand<T> later{mix[s] + s, 1, mix.stride};
            multiply(dx.from_row(s), later, dy.from_row(s), lesser(run, rows - s), rows - s, &one);
        }
        add_rows(dskip[head], rows, width, [x = x, dy = dy](Size t, Size v) MKLPACK_LAMBDA {
            return load(x[t] + v) * load(dy[t] + v);
        });
    }

    // For one side of the state, B's or C's. With P = `of_state` times `signal` (states by steps): adds P times each
    // step's factor to the side's gradient, and leaves in `totals` the sum over states of P times the side itself.
    MKLPACK_OUT_OF_LINE void pass_through_state(Sheet<T> of_state, Sheet<T> signal, Sheet<T> side, Sheet<T> dside,
                                                      const T* factors, T* totals) const {
        const Sheet<T> product = through_state;
        multiply(product, as_it_is(of_state), signal, states, d.head_size);
        V sums[step_vectors] = {};
        for (Size n = 0, end = d.states; n < end; ++n) {
            MKLPACK_UNROLL
            for (Size i = 0; i < step_vectors; ++i) {
                const Size t = i * lanes<T>;
                const V p = load(product[n] + t);
                sums[i] = fma(p, load(side[n] + t), sums[i]);
                store(dside[n] + t, fma(p, load(factors + t), load(dside[n] + t)));
            }
        }
        MKLPACK_UNROLL
        for (Size i = 0; i < step_vectors; ++i) store(totals + i * lanes<T>, sums[i]);
    }

    // The sum of the products of a head's state and its gradient.
    T state_times_gradient(Size head) const {
        const Sheet<T> h = of_head(state, head), dh = of_head(dstate, head);
        V sums[band] = {};
        for (Size n = 0; n < states; n += band) {
            for (Size v = 0; v < width; v += lanes<T>) {
                MKLPACK_UNROLL
                for (Size i = 0; i < band; ++i) sums[i] = fma(load(h[n + i] + v), load(dh[n + i] + v), sums[i]);
            }
        }
        return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    // Adds to db, dc and dscores, and to the gradients of the rate and the bias. Leaves the step sizes' in `slopes`.
    MKLPACK_OUT_OF_LINE void find_other_gradients(Size head, Size count, Ends ends) {
        gather(x_turned, d.head_size, x.patch().transposed(), d.head_size, rows);
        gather(dy_turned, d.head_size, dy.patch().transposed(), d.head_size, rows);
        T dsince[block_steps] = {}, dweights[block_steps] = {};
        if (!ends.from_zeros) pass_through_state(of_head(state, head), dy_turned, c, dc, since[head], dsince);
        if (!ends.to_nothing) pass_through_state(of_head(dstate, head), x_turned, b, db, weights, dweights);
        dsince[count - 1] += state_times_gradient(head);
        multiply(dmix, as_it_is(dy), x_turned, rows, d.head_size);

        // The exponent of step t is in every decay from a step before t to one from t on. Going back through t, `ddt`
        // gathers for each step s what its dt gains through all those later ones.
        const Sheet<T> between = this->between, scores = this->scores, dmix = this->dmix, dscores = this->dscores;
        const T* sizes = dt[head];
        V ddt[step_vectors], crossing[block_steps];
        MKLPACK_UNROLL
        for (Size i = 0; i < step_vectors; ++i) ddt[i] = load(dweights + i * lanes<T>) * load(to_last + i * lanes<T>);
        for (Size t = count; t < block_steps; ++t) crossing[t] = V{};
        for (Size t = count - 1; t >= 0; --t) {
            V sum{};
            MKLPACK_UNROLL
            for (Size i = 0; i < step_vectors; ++i) {
                const Size s = i * lanes<T>;
                const V decayed = load(dmix[t] + s) * load(between[t] + s), size = load(sizes + s);
                store(dscores[t] + s, fma(decayed, size, load(dscores[t] + s)));
                ddt[i] = fma(decayed, load(scores[t] + s), ddt[i]);
                sum += steps_from(s) < T(t) ? ddt[i] * size : V{};
            }
            crossing[t] = sum;
        }
        T direct[block_steps], dexponents[block_steps];
        MKLPACK_UNROLL
        for (Size i = 0; i < step_vectors; ++i) store(direct + i * lanes<T>, ddt[i]);
        for (Size t = 0; t < block_steps; t += lanes<T>) store(dexponents + t, sums_of_lanes<T>(crossing + t));

        T from_before = 0, rate_sum = 0, bias_sum = 0;
        for (Size t = count - 1; t >= 0; --t) {
            from_before += dsince[t] * since[head][t];
            const T dexponent = dexponents[t] + from_before;
            rate_sum += dexponent * sizes[t];
            bias_sum += slopes[head][t] *= direct[t] + dexponent * rates[head];
        }
        drates[head] += rate_sum, dbias[head] += bias_sum;
    }

    const ScanDescription& d;
    const ScanCall* call = nullptr;
    const ScanPart* part = nullptr;
    const Size heads, states, width;  // the last two are padded
    Size group = 0, rows = 0;         // the block's steps, padded
    Sheet<T> x, y, gate, scaled, dy{}, dx{};           // steps by one head's channels
    Sheet<T> x_turned{}, dy_turned{};                  // those channels by steps
    Sheet<T> b, c, db{}, dc{}, through_state{};        // states by steps
    Sheet<T> scores, between, mix, dscores{}, dmix{};  // steps by steps; the scores are C B'
    Sheet<T> dt, decays, since, slopes{};              // heads by steps
    Sheet<T> skip, dskip{};                            // heads by channels
    T *rates, *drates = nullptr, *dbias = nullptr;
    T to_last[block_steps], weights[block_steps];  // between[last], and that times dt
};

}  // namespace MKLPACK_ISA::scans
