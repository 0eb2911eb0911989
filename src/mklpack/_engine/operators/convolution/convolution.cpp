// Chooses how a convolution is computed. The choice depends on the layer and the length, never on the batch or threads.
#include <new>
#include <optional>

#include "_engine/operators/convolution/direct.h"
#include "_engine/operators/convolution/toom_cook.h"

// What each form that some length would choose needs.
struct ConvolutionPacks {
    Backend full;
    int precision;
    Block values;
    std::optional<convolution::Windows> windows;
    std::optional<convolution::ToomCook> toom_cook;
};

namespace convolution {
namespace {

enum class Choice { direct, windows, toom_cook };

// Sizes are those of one group.
constexpr Size least_product_weights = 512, least_product_columns = 12, least_product_channels = 16;
constexpr Size least_direct_steps = 32;
// The direct form keeps a strip with a row for each channel and phase in cache, and all the weights too.
constexpr Size most_direct_rows = 96, most_direct_weights = 64 * 1024;
constexpr Size least_narrow_window = 97;  // with fewer terms, the direct sum is as quick in float32
constexpr Size least_toom_cook_window = 48, least_narrow_toom_cook_inputs = 48;
// Transformed weights are about twice as many, and live ones must be transformed in every call.
constexpr Size least_toom_cook_steps = 36, least_live_toom_cook_steps = 56;
constexpr Size most_unpacked_steps = 12;
constexpr double most_transformed_share = 2.5;  // of the plain weights: five points for two taps

bool is_whole_numbers(int precision) { return precision == MP_INT16 || precision == MP_INT8; }

bool suits_toom_cook(const Geometry& g) {
    const Size inputs = g.group_channels * g.step_frames, window = inputs * (g.taps / g.stride);
    // With half a slab of inputs, the transforms cost twice as much for each, and need more units to pay for them.
    const bool wide = inputs >= slab_channels || (2 * inputs >= slab_channels && window >= 64 && g.group_units >= 32);
    const bool beats_direct_sums = g.transposed || window >= least_toom_cook_window;
    return ToomCook::can_run(g) && wide && beats_direct_sums && g.group_units >= least_product_columns;
}

bool suits_direct_sums(const Geometry& g, int precision) {
    if (g.transposed) return g.group_channels < least_product_channels;
    if (is_whole_numbers(precision) && g.group_channels * g.taps >= least_narrow_window) return false;
    const Size rows = g.group_channels * std::min(g.stride, g.taps);
    return rows <= most_direct_rows && g.group_weights() <= most_direct_weights;
}

Choice choose(const Geometry& g, Size steps, int precision, bool live) {
    if (g.group_weights() < least_product_weights) {
        const bool fills_no_vector = steps < 8 && g.groups == 1 && g.group_channels * g.taps >= least_product_channels;
        return fills_no_vector ? Choice::windows : Choice::direct;
    }
    if (steps < least_direct_steps) return Choice::windows;
    if (g.group_units * (g.transposed ? g.taps : 1) < least_product_columns) return Choice::direct;
    if (suits_toom_cook(g)) {
        const Size least = std::max(live ? least_live_toom_cook_steps : least_toom_cook_steps, 12 * g.dilation);
        return steps >= least ? Choice::toom_cook : Choice::windows;
    }
    return suits_direct_sums(g, precision) ? Choice::direct : Choice::windows;
}

// No layer may be slower than its host's own. MKL's narrow products are too slow on the short sums of Toom-Cook; and
// where it is not tuned, only the multiplications that Toom-Cook saves make up for its float32 ones.
int backend_of_packs(int backend, int precision, Choice if_long) {
    const bool suits_mkl = if_long == Choice::toom_cook ? precision == MP_FULL : mp_host_products_are_tuned();
    return suits_mkl ? backend : MP_NATIVE;
}

int pack(const ConvolutionWeights& weights, int precision, ConvolutionPacks& packs, const Threads* threads) {
    const Geometry g(weights.description, weights.itemsize);
    const char* values = static_cast<const char*>(weights.values);
    const Size count = g.groups * g.group_weights();
    const Choice if_short = choose(g, 1, precision, false), if_long = choose(g, PTRDIFF_MAX, precision, false);
    packs.precision = precision;
    packs.full = mp_backend(weights.backend, g.item, MP_FULL);
    if (if_long == Choice::direct) {
        if (!(packs.values = new_block(count, g.item))) return MP_NO_MEMORY;
        copy_row(packs.values.get(), values, count * g.item);
    }
    if (if_short == Choice::direct) return MP_OK;

    ScopedTeam team(threads, mp_threads_for(packing_work * double(count)), false);
    // What is not kept is made from the pack of the windows, which must then be one that we can read.
    const Size room = weights.most_transformed_bytes;
    const bool keeps_some = if_long == Choice::toom_cook && precision == MP_FULL && room > 0 &&
                            double(room) < most_transformed_share * double(count * g.item);
    const int which = keeps_some ? MP_NATIVE : backend_of_packs(weights.backend, precision, if_long);
    const Backend backend = mp_backend(which, g.item, precision);
    packs.windows.emplace(g, backend, values, true);
    const int status = packs.windows->pack(team);
    if (status || if_long != Choice::toom_cook) return status;
    if (keeps_some) return packs.toom_cook.emplace(g, backend, nullptr, *packs.windows).pack(team, room);
    return packs.toom_cook.emplace(g, backend, values, *packs.windows).pack(team);
}

int run_packed(const Job& job, const ConvolutionPacks& packs, Team& team) {
    switch (choose(job, job.steps, packs.precision, false)) {
        case Choice::direct: return run_direct(job, packs.values.get(), team);
        case Choice::windows: return packs.windows->run(job, team);
        default: return packs.toom_cook->run(job, team);
    }
}

// MKL packs too slowly to do so for one call.
int run_live(const Job& job, const char* values, Team& team) {
    const Backend backend = mp_backend(MP_NATIVE, job.item, MP_FULL);
    switch (choose(job, job.steps, MP_FULL, true)) {
        case Choice::direct: return run_direct(job, values, team);
        case Choice::windows: return Windows(job, backend, values, job.steps > most_unpacked_steps).run_live(job, team);
        default: return ToomCook(job, backend, values, Windows(job, backend, values, false)).run_live(job, team);
    }
}

// The factor that weight norm gives each row of the weights.
Block scales_of(const ConvolutionWeights& weights, const Job& job, Team& team) {
    const Size rows = job.transposed ? job.channels : job.units, length = job.groups * job.group_weights() / rows;
    const Rows values{static_cast<char*>(const_cast<void*>(weights.values)), length * job.item};
    Block scales = new_block(rows, job.item);
    if (!scales) return scales;
    run_tasks(team, team.size, [&](Size part, int) {
        const Range some(rows, part, team.size);
        job.kernels.weight_norm(submatrix(values, some.first), some.size(), length,
                                static_cast<const char*>(weights.gains) + some.first * job.item,
                                scales.get() + some.first * job.item);
    });
    return scales;
}

}  // namespace
}  // namespace convolution

int mp_convolution_precision(const ConvolutionDescription* description, int asked) {
    using namespace convolution;
    const Geometry g(*description, sizeof(float));
    const Choice if_long = choose(g, PTRDIFF_MAX, asked, false);
    if (if_long == Choice::windows) return asked;
    // Toom-Cook is quicker in int16 than the plain sum is in int8, and in float32 than that is in bfloat16.
    const bool wide = g.group_channels * g.step_frames >= least_narrow_toom_cook_inputs;
    return if_long == Choice::toom_cook && is_whole_numbers(asked) && wide ? MP_INT16 : MP_FULL;
}

int mp_convolution_pack(ConvolutionWeights* weights, int asked, const Threads* threads) {
    const int precision = mp_convolution_precision(&weights->description, asked);
    weights->packs = new (std::nothrow) ConvolutionPacks;
    const int status = weights->packs ? convolution::pack(*weights, precision, *weights->packs, threads) : MP_NO_MEMORY;
    if (status) mp_convolution_free(weights);
    return status;
}

void mp_convolution_free(ConvolutionWeights* weights) {
    delete weights->packs;
    weights->packs = nullptr;
}

Size mp_convolution_outputs(const ConvolutionDescription* d, Size length, Size before, Size after) {
    const Size reach = (d->taps - 1) * d->dilation + 1;
    if (d->transposed) return (length - 1) * d->stride + reach - before - after;
    const Size spare = length + before + after - reach;
    return spare < 0 ? 0 : spare / d->stride + 1;
}

int mp_convolution_forward(const ConvolutionWeights* weights, const ConvolutionCall* call, const Threads* threads) {
    using namespace convolution;
    if (call->count == 0 || call->outputs == 0) return MP_OK;
    const ConvolutionPacks* packs = weights->packs;
    const Backend backend = packs ? packs->full : mp_backend(weights->backend, weights->itemsize, MP_FULL);
    Job job(Geometry(weights->description, weights->itemsize), *call, backend);
    const double work = job.work();
    ScopedTeam team(threads, threads_for_product(threads, work), false, work);
    if (packs) return run_packed(job, *packs, team);

    const Block scales = weights->gains ? scales_of(*weights, job, team) : nullptr;
    if (weights->gains && !scales) return MP_NO_MEMORY;
    job.scales = scales.get();
    return run_live(job, static_cast<const char*>(weights->values), team);
}
