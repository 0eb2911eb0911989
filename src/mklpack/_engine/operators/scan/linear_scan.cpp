// The linear scan.
#include "_engine/operators/scan/parts.h"

namespace scans {
namespace {

template <class Kernel>
int run_linear_scan(const Kernels* kernels, const LinearScanDescription& d, const Threads* threads, Kernel kernel) {
    if (d.channels == 0) return MP_OK;
    ScanTeam team(threads, 24 * double(d.sequences) * double(d.steps) * double(d.channels));  // it waits for memory
    const Slices slices = slices_of_channels(kernels, d.sequences, d.channels, team);
    return run_parts(team, d.sequences, slices, kernels->scan->linear.scratch_bytes(d, slices.units, true), kernel);
}

}  // namespace
}  // namespace scans

int mp_linear_scan_forward(const Kernels* kernels, const LinearScanDescription* description, const LinearScanCall* call,
                           const Threads* threads) {
    return scans::run_linear_scan(kernels, *description, threads, [&](const ScanPart& part, Size) {
        kernels->scan->linear.forward(*description, *call, part);
    });
}

int mp_linear_scan_backward(const Kernels* kernels, const LinearScanDescription* description,
                            const LinearScanCall* call, const LinearScanGradients* gradients, const Threads* threads) {
    return scans::run_linear_scan(kernels, *description, threads, [&](const ScanPart& part, Size) {
        kernels->scan->linear.backward(*description, *call, *gradients, part);
    });
}
