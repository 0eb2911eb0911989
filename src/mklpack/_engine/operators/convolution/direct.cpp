// A stride is taken apart into phases, within each of which the frames that a tap meets are contiguous. An ordinary
// convolution reads each phase of x into a strip of its own; a transposed one sums each phase of y by itself.
#include "_engine/operators/convolution/direct.h"

#include <numeric>

namespace convolution {
namespace {

constexpr Size tile_steps = 96;  // a whole number of tiles at any vector width
constexpr Size most_block_steps = 16 * tile_steps;

class DirectSums {
public:
    DirectSums(const Job& job, const char* values, Size threads) : job_(job), values_(values) {
        const Size item = job.item, common = std::gcd(job.stride, job.dilation);
        period_ = job.stride / common, tap_frames_ = job.dilation / common, phases_ = std::min(period_, job.taps);
        more_frames_ = job.transposed ? job.earlier_frames : (job.taps - 1) / period_ * tap_frames_;
        strips_ = job.transposed ? 1 : phases_;

        // Where channels are contiguous, they are read a cache line at a time.
        const Size least_bundle = job.call.x.frame == item ? 1 : divide_up(line_bytes / item, job.group_channels);
        const Size group_bytes = strips_ * job.group_channels * item;
        const Size fitting = strip_bytes / (group_bytes * std::min(least_bundle, job.groups));
        const Size shared = divide_up(job.call.count * job.groups * job.steps, threads);
        const Size wanted = std::max({std::min({fitting, shared, most_block_steps}), more_frames_, 2 * tile_steps});
        block_steps_ = std::min(job.steps, round_up(even_share(job.steps, wanted), tile_steps));
        strip_stride_ = job.strip_stride(block_steps_ + more_frames_);
        bundle_ = strip_bytes / (strips_ * job.group_channels * strip_stride_);
        bundle_ = std::min(std::max(std::min(bundle_, divide_up(job.groups, threads)), least_bundle), job.groups);
        sums_stride_ = job.strip_stride(block_steps_ * job.step_outputs);
        most_units_ = std::min(std::max<Size>(4, strip_bytes / sums_stride_ & -4), bundle_ * job.group_units);
    }

    int run(Team& team) {
        const Size blocks = divide_up(job_.steps, block_steps_), bundles = divide_up(job_.groups, bundle_);
        const Size sums_bytes = job_.transposed ? round_up(most_units_ * sums_stride_, line_bytes) : 0;
        const Size thread_bytes = sums_bytes + round_up(strips_ * phase_bytes(), line_bytes) + line_bytes;
        const Block terms = new_block(job_.group_channels * job_.taps, sizeof(Term));
        const Block scratch = new_block(team.size, thread_bytes);
        if (!terms || !scratch) return MP_NO_MEMORY;
        list_terms(terms_ = reinterpret_cast<Term*>(terms.get()));
        run_tasks(team, job_.call.count * bundles * blocks, [&](Size index, int thread) {
            char* sums = scratch.get() + thread * thread_bytes;
            run_block(index / blocks / bundles, index / blocks % bundles * bundle_, index % blocks * block_steps_, sums,
                      sums + sums_bytes);
        });
        return status_of(team);
    }

private:
    Size group_strip_bytes() const { return job_.group_channels * strip_stride_; }
    Size phase_bytes() const { return bundle_ * group_strip_bytes(); }
    Size terms_in(Size phase) const { return job_.group_channels * divide_up(job_.taps - phase, period_); }

    // Phase by phase. A phase is named by its first tap.
    void list_terms(Term* term) const {
        const Size item = job_.item, channel_weights = (job_.transposed ? job_.group_units : 1) * job_.taps;
        for (Size phase = 0; phase < phases_; ++phase) {
            const Size first = job_.transposed ? (more_frames_ - phase * job_.dilation / job_.stride) * item
                                               : phase * phase_bytes();
            const Size apart = (job_.transposed ? -tap_frames_ : tap_frames_) * item;
            for (Size channel = 0; channel < job_.group_channels; ++channel) {
                for (Size tap = phase, frame = first; tap < job_.taps; tap += period_, frame += apart)
                    *term++ = {channel * strip_stride_ + frame, (channel * channel_weights + tap) * item};
            }
        }
    }

    void run_block(Size sequence, Size first_group, Size first, char* sums, char* strips) const {
        const Size groups = std::min(bundle_, job_.groups - first_group), channels = job_.group_channels;
        const Size steps = std::min(block_steps_, job_.steps - first);
        for (Size phase = 0; phase < strips_; ++phase) {
            job_.read(sequence, first_group * channels, groups * channels, job_.frame_of(first) + phase * job_.dilation,
                      job_.step_frames, steps + more_frames_, {strips + phase * phase_bytes(), strip_stride_});
        }
        const Size first_unit = first_group * job_.group_units, units = groups * job_.group_units;
        // Groups of one unit are summed together.
        const Size together = std::min(job_.group_units == 1 ? units : job_.group_units, most_units_);
        for (Size done = 0, count; done < units; done += count) {
            const Size group = done / job_.group_units, unit = done % job_.group_units;
            count = std::min(together, job_.group_units == 1 ? units - done : job_.group_units - unit);
            const DirectSum sum = sum_of(first_group + group, unit, count, steps, strips + group * group_strip_bytes());
            if (job_.transposed) run_phases(sum, sequence, first_unit + done, first, sums);
            else run_into_y(sum, sequence, first_unit + done, first);
        }
    }

    DirectSum sum_of(Size group, Size unit, Size units, Size steps, const char* strip) const {
        const bool apart = job_.group_units == 1;
        DirectSum s{};
        s.terms = terms_, s.terms_end = terms_ + job_.group_channels * job_.taps;
        s.strip = strip, s.unit_frames = apart ? group_strip_bytes() : 0;
        s.unit_weights = (job_.transposed && !apart ? 1 : job_.group_channels) * job_.taps * job_.item;
        s.weights = values_ + group * job_.group_weights() * job_.item + unit * s.unit_weights;
        s.units = units, s.outputs = steps, s.output_bytes = job_.step_outputs * job_.item;
        return s;
    }

    void run_into_y(DirectSum s, Size sequence, Size unit, Size first) const {
        s.finish = job_.finish_at(sequence, unit, first), s.y = job_.y_at(sequence, unit, first);
        job_.kernels.direct_sum(s);
        job_.activate(job_.call.activation, s.y, s.units, s.outputs);
    }

    void run_phases(DirectSum s, Size sequence, Size unit, Size first, char* sums) const {
        if (phases_ < job_.stride) copy_row(sums, nullptr, s.units * sums_stride_);
        for (Size phase = 0; phase < phases_; ++phase, s.terms = s.terms_end) {
            s.terms_end = s.terms + terms_in(phase);
            s.y = {sums + phase * job_.dilation % job_.stride * job_.item, sums_stride_};
            job_.kernels.direct_sum(s);
        }
        job_.write(sequence, unit, s.units, first, s.outputs, {sums, sums_stride_});
    }

    const Job& job_;
    const char* values_;
    Term* terms_ = nullptr;
    Size period_, tap_frames_;  // taps that are `period_` apart share a phase, in which they lie `tap_frames_` apart
    Size phases_, strips_;
    Size more_frames_;           // in a strip than it has steps
    Size block_steps_, bundle_;  // a task takes so many steps of so many groups
    Size most_units_, strip_stride_, sums_stride_;
};

}  // namespace

int run_direct(const Job& job, const char* values, Team& team) { return DirectSums(job, values, team.size).run(team); }

}  // namespace convolution
