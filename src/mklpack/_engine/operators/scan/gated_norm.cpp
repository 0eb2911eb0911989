// The gated RMS norm around a scan. Threads share its rows.
#include "_engine/operators/scan/parts.h"

namespace scans {
namespace {

double forward_work(const GatedNormDescription& d) { return 24 * double(d.rows) * double(d.groups * d.group_size); }

// Their number sets the order of a sum, so it depends on the rows alone.
Size runs_of_rows(const GatedNormDescription& d) { return std::min<Size>(divide_up(d.rows, 32), 1024); }

}  // namespace
}  // namespace scans

int mp_gated_norm_forward(const Kernels* kernels, const GatedNormDescription* description, const GatedNormCall* call,
                          const Threads* threads) {
    const GatedNormDescription& d = *description;
    const Size runs = scans::runs_of_rows(d);
    scans::ScanTeam team(threads, scans::forward_work(d));
    run_tasks(team, runs, [&](Size run, int) {
        const Range rows(d.rows, run, runs);
        kernels->scan->norm(d, *call, rows.first, rows.end);
    });
    return status_of(team);
}

int mp_gated_norm_backward(const Kernels* kernels, const GatedNormDescription* description, const GatedNormCall* call,
                           const GatedNormGradients* gradients, const Threads* threads) {
    const GatedNormDescription& d = *description;
    const Size runs = scans::runs_of_rows(d);
    const scans::Terms weight(kernels, gradients->weight, runs, d.groups * d.group_size);
    if (weight.failed()) return MP_NO_MEMORY;
    scans::ScanTeam team(threads, 2 * scans::forward_work(d));
    run_tasks(team, runs, [&](Size run, int) {
        const Range rows(d.rows, run, runs);
        GatedNormGradients own = *gradients;
        own.weight = weight[run];
        kernels->scan->norm_backward(d, *call, own, rows.first, rows.end);
    });
    weight.add_up(team);
    return status_of(team);
}
