// The scans of Mamba and Mamba-2.
#include "_engine/operators/scan/parts.h"

namespace scans {
namespace {

const StateSpaceKernels& kernels_for(const Kernels* kernels, const ScanDescription& d) {
    return d.rate_per_state ? kernels->scan->selective : kernels->scan->chunked;
}

double forward_work(const ScanDescription& d) {
    const double per_state = d.rate_per_state ? 10 : 3, per_channel = 40;
    return double(d.sequences) * double(d.steps) * double(d.heads * d.head_size)
           * (per_state * double(d.states) + per_channel);
}

Size grain_of(const Kernels* kernels, const ScanDescription& d) { return d.rate_per_state ? kernels->lanes : 1; }

// Wide enough that the work on b and c, which each slice repeats, is small, and narrow enough to stay in the L2 cache.
Slices slices_of(const Kernels* kernels, const ScanDescription& d, bool backward) {
    const Size most = d.rate_per_state ? 128 : divide_up(backward ? 256 : 512, d.head_size);
    return Slices(d.groups, d.heads / d.groups, most, grain_of(kernels, d));
}

int take_one_step(const Kernels* kernels, const ScanDescription& d, const ScanCall& call, const Threads* threads) {
    const Threads steady = never_stopped(threads);
    ScanTeam team(&steady, 3 * forward_work(d));  // it waits for the state's memory
    const Size heads = d.heads / d.groups;
    const Slices slices = Slices(d.groups, heads, heads).shared_by(team.size, d.sequences, grain_of(kernels, d));
    return run_parts(team, d.sequences, slices, 0, [&](const ScanPart& part, Size) {
        kernels->scan->step(d, call, part);
    });
}

}  // namespace
}  // namespace scans

int mp_scan_forward(const Kernels* kernels, const ScanDescription* description, const ScanCall* call,
                    const Threads* threads) {
    const ScanDescription& d = *description;
    if (d.steps == 1) return scans::take_one_step(kernels, d, *call, threads);
    const StateSpaceKernels& scan = scans::kernels_for(kernels, d);
    scans::ScanTeam team(threads, scans::forward_work(d));
    const Size grain = scans::grain_of(kernels, d);
    const auto slices = scans::slices_of(kernels, d, false).shared_by(team.size, d.sequences, grain);
    return run_parts(team, d.sequences, slices, scan.scratch_bytes(d, slices.units, false),
                     [&](const ScanPart& part, Size) { scan.forward(d, *call, part); });
}

int mp_scan_backward(const Kernels* kernels, const ScanDescription* description, const ScanCall* call,
                     const ScanGradients* gradients, const Threads* threads) {
    using scans::Terms;
    const ScanDescription& d = *description;
    const StateSpaceKernels& scan = scans::kernels_for(kernels, d);
    // The slices set the order of sums, so they are cut for a fixed number of threads, and never very thin.
    const Size thinnest = divide_up(d.rate_per_state ? 32 : 128, d.head_size);
    const auto slices = scans::slices_of(kernels, d, true).shared_by(2, d.sequences, thinnest);
    const Size projections = d.sequences * d.steps * d.groups * d.states;
    const Terms b(kernels, gradients->b, slices.per_group, projections);
    const Terms c(kernels, gradients->c, slices.per_group, projections);
    const Terms rates(kernels, gradients->rates, d.sequences, d.heads * (d.rate_per_state ? d.states : 1));
    const Terms bias(kernels, gradients->step_bias, d.sequences, d.heads);
    const Terms skip(kernels, gradients->skip, d.sequences, d.heads * d.head_size);
    if (b.failed() || c.failed() || rates.failed() || bias.failed() || skip.failed()) return MP_NO_MEMORY;

    scans::ScanTeam team(threads, 3 * scans::forward_work(d));
    const auto run = [&](const ScanPart& part, Size slice) {
        ScanGradients own = *gradients;
        own.b = b[slice], own.c = c[slice];
        own.rates = rates[part.sequence], own.step_bias = bias[part.sequence], own.skip = skip[part.sequence];
        scan.backward(d, *call, own, part);
    };
    if (const int status = run_parts(team, d.sequences, slices, scan.scratch_bytes(d, slices.units, true), run))
        return status;
    for (const Terms* sum : {&b, &c, &rates, &bias, &skip}) sum->add_up(team);
    return status_of(team);
}
