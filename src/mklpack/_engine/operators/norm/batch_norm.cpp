// Batch norm as a series of steps: passes over the tiles of an array, and algebra on its channels between them.
//
// Where one band holds all the rows, a task takes its group of channels through every step while they are in cache.
#include <cmath>

#include "_engine/operators/norm/tiles.h"

namespace batch_norm {
namespace {

double element(const void* data, Size i, Size itemsize) {
    return itemsize == 4 ? static_cast<const float*>(data)[i] : static_cast<const double*>(data)[i];
}

void set_element(void* data, Size i, Size itemsize, double value) {
    if (itemsize == 4) static_cast<float*>(data)[i] = float(value);
    else static_cast<double*>(data)[i] = value;
}

bool is_empty(const NormDescription& norm) { return norm.outer == 0 || norm.channels == 0 || norm.inner == 0; }

// One pass, forward or backward. `arrays` has its x, dy, output and copy.
class Job {
public:
    // A step works on some channels, in one band of rows. One of algebra serves all the bands.
    using OnTile = void (Job::*)(Channels, Size band) const;
    using OnChannels = void (Job::*)(Channels) const;

    Job(const NormDescription& norm, const NormStatistics& statistics, NormTile arrays, bool summing,
        void* dweight = nullptr, void* dbias = nullptr)
        : norm_(norm),
          kernels_(*norm.backend.kernels->norm),
          tiles_(norm, summing),
          arrays_(arrays),
          mean_(statistics.mean),
          var_(statistics.var),
          dweight_(dweight),
          dbias_(dbias),
          summing_(summing) {}

    void then(OnTile step) { steps_[step_count_++] = {step, nullptr}; }
    void then(OnChannels step) { steps_[step_count_++] = {nullptr, step}; }

    int run(const Threads* threads) {
        const Size padded = round_up(tiles_.slots, 16), sums = summing_ ? 2 * tiles_.bands * tiles_.slots : 0;
        const Block scratch = new_block((NORM_COEFFICIENTS + 2) * padded + sums, sizeof(double));
        if (!scratch) return MP_NO_MEMORY;
        coefficients_ = {scratch.get(), padded * tiles_.itemsize};
        inv_std_ = reinterpret_cast<double*>(scratch.get()) + NORM_COEFFICIENTS * padded;
        shift_ = inv_std_ + padded;
        sums_ = shift_ + padded;

        const double work = count() * double(norm_.channels) * 3 * step_count_;
        ScopedTeam team(threads, work);
        if (tiles_.bands == 1) run_group_by_group(team);
        else run_step_by_step(team);
        return status_of(team);
    }

    // ---- Steps on tiles ----

    void sum_input(Channels these, Size band) const { sum(tiles_.tile(arrays_, these, band), these, band); }
    void sum_gradient(Channels these, Size band) const { sum(gradient_tile(these, band), these, band); }

    // out = the layer's output; or, given dy, the gradient of what the activation took.
    void normalize(Channels these, Size band) const {
        NormTile tile = tiles_.tile(arrays_, these, band);
        const ActivationKernels& activations = *norm_.backend.kernels->activations;
        const Size rows = tile.rows, width = tile.slots * tile.run;
        // A few rows at a time, so that an activation finds them in the nearest cache.
        const Size step = !activated() ? rows : width * tiles_.itemsize == tile.stride ? divide_up(2048, width) : 1;
        for (Size row = 0; row < rows; row += step) {
            tile.rows = std::min(step, rows - row);
            kernels_.affine(&tile, coefficients_of(these));
            const Size values = tile.rows * width, bytes = tile.rows * tile.stride;
            if (tile.dy)
                activations.backward(&norm_.activation, norm_.backend.math, tile.out, nullptr, tile.dy, tile.out,
                                     values);
            else if (activated())
                activations.forward(&norm_.activation, norm_.backend.math, tile.out, tile.out, values);
            tile.x += bytes, tile.out += bytes;
            tile.dy = bytes_on(tile.dy, bytes), tile.copy = bytes_on(tile.copy, bytes);
        }
    }

    void input_gradient(Channels these, Size band) const {
        const NormTile tile = gradient_tile(these, band);
        kernels_.input_gradient(&tile, coefficients_of(these));
    }

    void scale_gradient(Channels these, Size band) const {
        NormTile tile = gradient_tile(these, band);
        tile.x = tile.dy;
        kernels_.affine(&tile, coefficients_of(these));
    }

    // ---- Steps on channels ----

    // Sums about one of the values do not cancel, and are exactly zero for a constant channel.
    void guess_mean(Channels these) const {
        for (Size c = these.first; c < these.end; ++c)
            tiles_.set_slots(shift_, c, element(arrays_.x, c * norm_.inner, tiles_.itemsize));
    }

    void shift_by_mean(Channels these) const {
        for (Size c = these.first; c < these.end; ++c) tiles_.set_slots(shift_, c, mean_[c]);
    }

    void find_statistics(Channels these) const {
        for (Size c = these.first; c < these.end; ++c) {
            const double from_shift = tiles_.total(sums_, 0, c) / count();
            const double var = tiles_.total(sums_, 1, c) / count() - from_shift * from_shift;
            mean_[c] = shift_[c * tiles_.spread] + from_shift;
            var_[c] = var < 0 ? 0 : var;
        }
    }

    void prepare_affine(Channels these) const {
        for (Size c = these.first; c < these.end; ++c) inv_std_[c] = var_[c] + norm_.eps;
        if (norm_.backend.math) {
            double* values = inv_std_ + these.first;
            mp_backend(MP_MKL, sizeof(double), MP_FULL).math(MATH_INV_SQRT, values, values, these.end - these.first);
        } else {
            for (Size c = these.first; c < these.end; ++c) inv_std_[c] = 1 / std::sqrt(inv_std_[c]);
        }
        for (Size c = these.first; c < these.end; ++c) {
            const double bias = norm_.bias ? element(norm_.bias, c, tiles_.itemsize) : 0, scale = scale_of(c);
            set_coefficient(NORM_CENTRE, c, mean_[c]);
            set_coefficient(NORM_SCALE, c, scale);
            set_coefficient(NORM_OFFSET, c, bias - rounding_error(mean_[c]) * scale);
        }
    }

    // With n = (x - mean) inv_std: dweight = sum(dy n), and dx = scale (dy - mean(dy) - n mean(dy n)).
    void find_gradients(Channels these) const {
        for (Size c = these.first; c < these.end; ++c) {
            const double dbias = tiles_.total(sums_, 0, c), dweight = tiles_.total(sums_, 1, c) * inv_std_[c];
            if (dweight_) set_element(dweight_, c, tiles_.itemsize, dweight);
            if (dbias_) set_element(dbias_, c, tiles_.itemsize, dbias);
            const double rest = rounding_error(mean_[c]) * inv_std_[c] * dweight / count();
            set_coefficient(NORM_INV_STD, c, inv_std_[c]);
            set_coefficient(NORM_DY_CENTRE, c, dbias / count());
            set_coefficient(NORM_DY_SLOPE, c, dweight / count());
            set_coefficient(NORM_DX_OFFSET, c, (rest - rounding_error(dbias / count())) * scale_of(c));
        }
    }

    void keep_only_scale(Channels these) const {
        for (Size c = these.first; c < these.end; ++c) {
            set_coefficient(NORM_CENTRE, c, 0);
            set_coefficient(NORM_OFFSET, c, 0);
        }
    }

private:
    struct Step {
        OnTile on_tile;
        OnChannels on_channels;
    };

    void take(const Step& step, Size group, Size band) const {
        if (step.on_tile) (this->*step.on_tile)(tiles_.group(group), band);
        else (this->*step.on_channels)(tiles_.group(group));
    }

    void run_group_by_group(Team& team) const {
        run_tasks(team, tiles_.groups, [&](Size group, int) {
            for (int i = 0; i < step_count_; ++i) take(steps_[i], group, 0);
        });
    }

    // Alternate visits to the tiles go in opposite orders, and so begin with what the cache still holds.
    void run_step_by_step(Team& team) const {
        for (int i = 0, visits = 0; i < step_count_; ++i) {
            const Step& step = steps_[i];
            const Size tasks = tiles_.groups * (step.on_tile ? tiles_.bands : 1);
            const bool descending = step.on_tile && visits++ % 2;
            run_tasks(team, tasks, [&](Size index, int) {
                if (descending) index = tasks - 1 - index;
                take(step, index % tiles_.groups, index / tiles_.groups);
            });
        }
    }

    bool activated() const { return norm_.activation.kind != ACT_IDENTITY; }
    double count() const { return double(norm_.outer * norm_.inner); }  // of one channel's values

    double scale_of(Size channel) const {
        return inv_std_[channel] * (norm_.weight ? element(norm_.weight, channel, tiles_.itemsize) : 1);
    }

    // What a value loses by becoming a coefficient.
    double rounding_error(double value) const {
        return tiles_.itemsize == 8 || float(value) == value ? 0 : value - float(value);
    }

    Rows coefficients_of(Channels these) const {
        return submatrix(coefficients_, 0, these.first * tiles_.spread * tiles_.itemsize);
    }

    void set_coefficient(int which, Size channel, double value) const {
        char* slots = row_at(coefficients_, which);
        if (tiles_.itemsize == 4) tiles_.set_slots(reinterpret_cast<float*>(slots), channel, value);
        else tiles_.set_slots(reinterpret_cast<double*>(slots), channel, value);
    }

    // Behind an activation, dy is what `normalize` left in out.
    NormTile gradient_tile(Channels these, Size band) const {
        NormTile tile = tiles_.tile(arrays_, these, band);
        if (activated()) tile.dy = tile.out;
        return tile;
    }

    void sum(const NormTile& tile, Channels these, Size band) const {
        const Size slot = these.first * tiles_.spread;
        double* plain = sums_ + 2 * band * tiles_.slots + slot;
        kernels_.sums(&tile, shift_ + slot, plain, plain + tiles_.slots);
    }

    const NormDescription& norm_;
    const NormKernels& kernels_;
    const Tiles tiles_;
    const NormTile arrays_;
    double *const mean_, *const var_;
    void *const dweight_, *const dbias_;
    const bool summing_;

    Step steps_[8];
    int step_count_ = 0;
    Rows coefficients_;  // (NORM_COEFFICIENTS, slots)
    double* inv_std_;    // (channels)
    double* shift_;      // (slots)
    double* sums_;       // (bands, 2, slots), if summing
};

NormTile arrays_of(const void* x, const void* dy, void* out, void* copy) {
    return {0, 0, 0, 0, bytes_on(x, 0), bytes_on(dy, 0), bytes_on(out, 0), bytes_on(copy, 0)};
}

// A side whose weight is zero is left out, since it may be infinite.
void blend(void* running, Size i, Size itemsize, double momentum, double value) {
    if (momentum == 0) return;
    if (momentum != 1) value = (1 - momentum) * element(running, i, itemsize) + momentum * value;
    set_element(running, i, itemsize, value);
}

}  // namespace
}  // namespace batch_norm

int mp_batch_norm_forward(const NormDescription* norm, const NormStatistics* statistics, const void* x, void* y,
                          void* copy, const Threads* threads) {
    using batch_norm::Job;
    if (batch_norm::is_empty(*norm)) {
        for (Size c = 0; statistics->of_batch && c < norm->channels; ++c)
            statistics->mean[c] = statistics->var[c] = NAN;
        return MP_OK;
    }
    Job job(*norm, *statistics, batch_norm::arrays_of(x, nullptr, y, copy), statistics->of_batch);
    // In float64 the sums have no digits to spare for a poor guess, so they are taken again.
    const int rounds = !statistics->of_batch ? 0 : norm->backend.kernels->itemsize == 8 ? 2 : 1;
    for (int round = 0; round < rounds; ++round) {
        job.then(round == 0 ? &Job::guess_mean : &Job::shift_by_mean);
        job.then(&Job::sum_input);
        job.then(&Job::find_statistics);
    }
    job.then(&Job::prepare_affine);
    job.then(&Job::normalize);
    return job.run(threads);
}

int mp_batch_norm_backward(const NormDescription* norm, const NormStatistics* statistics, const void* x, const void* dy,
                           void* dx, void* dweight, void* dbias, const Threads* threads) {
    using batch_norm::Job;
    const Size itemsize = norm->backend.kernels->itemsize;
    const bool summing = dweight || dbias || (dx && statistics->of_batch);
    if (batch_norm::is_empty(*norm) || !(dx || summing)) {
        for (void* gradient : {dweight, dbias})
            if (gradient) std::memset(gradient, 0, size_t(norm->channels * itemsize));
        return MP_OK;
    }
    const bool activated = norm->activation.kind != ACT_IDENTITY;
    Block spare;  // for the gradient of what the activation took
    if (activated && !dx && !(spare = new_block(norm->outer * norm->channels * norm->inner, itemsize)))
        return MP_NO_MEMORY;

    Job job(*norm, *statistics, batch_norm::arrays_of(x, dy, dx ? dx : spare.get(), nullptr), summing, dweight, dbias);
    job.then(&Job::prepare_affine);
    if (activated) job.then(&Job::normalize);
    if (summing) {
        job.then(&Job::shift_by_mean);
        job.then(&Job::sum_gradient);
        job.then(&Job::find_gradients);
    }
    if (dx && statistics->of_batch) {
        job.then(&Job::input_gradient);
    } else if (dx) {
        job.then(&Job::keep_only_scale);
        job.then(&Job::scale_gradient);
    }
    return job.run(threads);
}

void mp_batch_norm_read_running(const NormDescription* norm, const NormStatistics* statistics, const void* running_mean,
                                const void* running_var) {
    const Size itemsize = norm->backend.kernels->itemsize;
    for (Size c = 0; c < norm->channels; ++c) {
        statistics->mean[c] = batch_norm::element(running_mean, c, itemsize);
        statistics->var[c] = batch_norm::element(running_var, c, itemsize);
    }
}

void mp_batch_norm_update_running(const NormDescription* norm, const NormStatistics* statistics, double momentum,
                                  int unbiased, void* running_mean, void* running_var) {
    const Size itemsize = norm->backend.kernels->itemsize;
    const double count = double(norm->outer * norm->inner), correction = unbiased ? count / (count - 1) : 1;
    for (Size c = 0; c < norm->channels; ++c) {
        batch_norm::blend(running_mean, c, itemsize, momentum, statistics->mean[c]);
        batch_norm::blend(running_var, c, itemsize, momentum, statistics->var[c] * correction);
    }
}
