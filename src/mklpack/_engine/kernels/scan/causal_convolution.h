// The short causal convolution. Channels lie along the lanes.
#pragma once

#include "_engine/kernels/scan/formulas.h"

namespace MKLPACK_ISA::scans {

template <class T>
class CausalConvolution {
    using V = Vec<T>;
    using Description = CausalConvolutionDescription;
    using Call = CausalConvolutionCall;
    using Gradients = CausalConvolutionGradients;

public:
    static Size scratch_bytes(const Description& d, Size count, bool backward) {
        Arena<T> arena(nullptr);
        const CausalConvolution unused(d, count, backward, arena);
        return arena.bytes();
    }

    static void forward(const Description& d, const Call& call, const ScanPart& part) {
        Arena<T> arena(part.scratch);
        CausalConvolution self(d, part.count, false, arena);
        self.prepare(call, part);
        for (Size step = 0; step < d.steps && !mp_team_stopped(part.team, part.thread); step += block_steps) {
            const Size count = lesser(block_steps, d.steps - step);
            self.read_block(step, count);
            self.convolve(step, count, d.silu);
            self.clear_padding(self.y, step, count);
            scatter(self.at(call.y, step), self.y, count, part.count);
        }
    }

    static void backward(const Description& d, const Call& call, const Gradients& g, const ScanPart& part) {
        Arena<T> arena(part.scratch);
        CausalConvolution self(d, part.count, true, arena);
        self.prepare(call, part);
        self.dweight.clear(d.taps), self.dbias.clear(1), self.dx.clear(self.reach);
        for (Size step = 0; step < d.steps; step += block_steps) {
            if (mp_team_stopped(part.team, part.thread)) return;
            const Size count = lesser(block_steps, d.steps - step);
            self.read_block(step, count);
            gather(self.dy, self.at(g.y, step), count, part.count);
            self.clear_padding(self.dy, step, count);
            if (d.silu) self.pass_back_through_silu(step, count);
            self.spread(step, count);
            // The last `reach` rows still await the next block.
            self.write_input_gradient(g, step, count);
            memmove(self.dx[0], self.dx[count], size_t(self.reach * self.dx.stride) * sizeof(T));
        }
        self.write_input_gradient(g, d.steps, self.reach);
        scatter(dense_patch<T>(g.weight, part.first * d.taps, d.taps).transposed(), self.dweight, d.taps, part.count);
        scatter(dense_patch<T>(g.bias, part.first, 0), self.dbias, 1, part.count);
    }

    // One step, which moves the caller's past along.
    static void advance(const Description& d, const Call& call, const ScanPart& part) {
        constexpr Size run = 64;
        const Size end = part.first + part.count;
        for (Size first = part.first; first < end; first += run) {
            const Size count = lesser(run, end - first);
            alignas(64) T sums[run] = {};
            // Nearly every model has four taps, and loops of a known length are three times as quick.
            if (d.taps == 4 && call.past_steps == 4) advance_run(call, part.sequence, first, count, 4, 4, sums);
            else advance_run(call, part.sequence, first, count, d.taps, call.past_steps, sums);
            if (d.silu)
                for (Size v = 0; v < count; v += lanes<T>) store(sums + v, silu(load(sums + v)));
            scatter(patch_of(call.y, part.sequence, 0, first), Sheet<T>{sums, run, run}, 1, count);
        }
    }

private:
    static MKLPACK_INLINE void advance_run(const Call& call, Size sequence, Size first, Size count, Size taps,
                                           Size kept, T* sums) {
        const Patch x = patch_of(call.x, sequence, 0, first), past = patch_of(call.past, sequence, 0, first);
        const T *weight = static_cast<const T*>(call.weight) + first * taps, *bias = static_cast<const T*>(call.bias);
        for (Size i = 0; i < count; ++i, weight += taps) {
            const auto old = [&](Size t) MKLPACK_LAMBDA -> T& {
                return *reinterpret_cast<T*>(past.data + t * past.row + i * past.column);
            };
            const T input = *reinterpret_cast<const T*>(x.data + i * x.column);
            T sum = bias ? bias[first + i] : 0;
            _Pragma("GCC unroll 4") for (Size k = 0; k + 1 < taps; ++k) sum += weight[k] * old(kept - taps + 1 + k);
            sums[i] = sum + weight[taps - 1] * input;
            _Pragma("GCC unroll 4") for (Size t = 0; t + 1 < kept; ++t) old(t) = old(t + 1);
            if (kept) old(kept - 1) = input;
        }
    }

    CausalConvolution(const Description& description, Size count, bool backward, Arena<T>& arena)
        : d(description), reach(d.taps - 1), width(round_up(count, lanes<T>)) {
        weight = arena.sheet(d.taps, width), bias = arena.sheet(1, width);
        x = arena.sheet(reach + block_steps, width), y = arena.sheet(block_steps, width);
        if (!backward) return;
        dweight = arena.sheet(d.taps, width), dbias = arena.sheet(1, width);
        dx = arena.sheet(reach + block_steps, width), dy = arena.sheet(block_steps, width);
    }

    Patch at(const ScanArray& array, Size step) const {
        return array.data ? patch_of(array, part->sequence, step, part->first) : Patch{};
    }

    void prepare(const Call& the_call, const ScanPart& the_part) {
        call = &the_call, part = &the_part;
        segments = call->segments ? call->segments + part->sequence * d.steps : nullptr;
        gather(weight, d.taps, dense_patch<T>(call->weight, part->first * d.taps, d.taps).transposed(), d.taps,
               part->count);
        gather(bias, 1, dense_patch<T>(call->bias, part->first, 0), 1, part->count);
        gather(x, reach, at(call->past, call->past_steps - reach), reach, part->count);
    }

    // Row t + k of x is what tap k of the block's step t meets.
    void read_block(Size step, Size count) {
        if (step) memmove(x[0], x[block_steps], size_t(reach * x.stride) * sizeof(T));
        gather(x.from_row(reach), at(call->x, step), count, part->count);
    }

    // The past belongs to the first step's segment.
    bool sees(Size step, Size tap) const {
        const Size source = step + tap - reach;
        return step >= d.steps || segments[source < 0 ? 0 : source] == segments[step];
    }

    // Whether each of some steps sees through all its taps.
    bool unbroken(Size step, Size count) const {
        if (!segments) return true;
        for (Size t = step < reach ? 0 : step - reach; t < step + count; ++t)
            if (segments[t] != segments[step]) return false;
        return true;
    }

    void clear_padding(Sheet<T> sheet, Size step, Size count) const {
        for (Size t = 0; segments && t < count; ++t)
            if (segments[step + t] < 0) sheet.from_row(t).clear(1);
    }

    MKLPACK_OUT_OF_LINE void convolve(Size step, Size count, bool activate) const {
        const Sheet<T> x = this->x, y = this->y, weight = this->weight;
        const Size taps = d.taps;
        const bool whole = unbroken(step, count);
        for (Size t = 0; t < count; t += band) {
            for (Size v = 0; v < y.width; v += lanes<T>) {
                V sums[band];
                MKLPACK_UNROLL
                for (Size i = 0; i < band; ++i) sums[i] = load(bias[0] + v);
                const auto add_taps = [&](auto seen) MKLPACK_LAMBDA {
                    for (Size k = 0; k < taps; ++k) {
                        const V w = load(weight[k] + v);
                        MKLPACK_UNROLL
                        for (Size i = 0; i < band; ++i)
                            if (seen(step + t + i, k)) sums[i] = fma(w, load(x[t + i + k] + v), sums[i]);
                    }
                };
                if (whole) add_taps([](Size, Size) MKLPACK_LAMBDA { return true; });
                else add_taps([this](Size at, Size k) MKLPACK_LAMBDA { return sees(at, k); });
                MKLPACK_UNROLL
                for (Size i = 0; i < band; ++i) store(y[t + i] + v, sums[i]);
            }
        }
        if (activate) fill(y, count, [=](Size t, Size v) MKLPACK_LAMBDA { return silu(load(y[t] + v)); });
    }

    void pass_back_through_silu(Size step, Size count) const {
        convolve(step, count, false);
        fill(dy, count, [y = y, dy = dy](Size t, Size v) MKLPACK_LAMBDA {
            return load(dy[t] + v) * Silu<V>(load(y[t] + v)).slope;
        });
    }

    // Adds what the block's dy gives to dx, and to the gradients of the parameters.
    MKLPACK_OUT_OF_LINE void spread(Size step, Size count) const {
        const Sheet<T> x = this->x, dx = this->dx, dy = this->dy;
        const bool whole = unbroken(step, count);
        dx.from_row(reach).clear(count);
        add_rows(dbias[0], count, width, [=](Size t, Size v) MKLPACK_LAMBDA { return load(dy[t] + v); });
        for (Size v = 0; v < width; v += lanes<T>) {
            for (Size k = 0; k < d.taps; ++k) {
                const V w = load(weight[k] + v);
                V sum{};
                for (Size t = 0; t < count; ++t) {
                    if (!whole && !sees(step + t, k)) continue;
                    const V gradient = load(dy[t] + v);
                    store(dx[t + k] + v, fma(w, gradient, load(dx[t + k] + v)));
                    sum += gradient * load(x[t + k] + v);
                }
                add_to(dweight[k] + v, sum);
            }
        }
    }

    // Writes the first rows of dx, which begin `reach` steps before `step`, and so perhaps in the past.
    void write_input_gradient(const Gradients& g, Size step, Size count) const {
        const Size early = step < reach ? lesser(count, reach - step) : 0;
        if (early) scatter(at(g.past, step), dx, early, part->count);
        if (early < count) scatter(at(g.x, step + early - reach), dx.from_row(early), count - early, part->count);
    }

    const Description& d;
    const Call* call = nullptr;
    const ScanPart* part = nullptr;
    const int64_t* segments = nullptr;
    const Size reach, width;  // the steps before its own that a step sees; the channels, padded
    Sheet<T> weight, bias, x, y, dweight{}, dbias{}, dx{}, dy{};
};

}  // namespace MKLPACK_ISA::scans
