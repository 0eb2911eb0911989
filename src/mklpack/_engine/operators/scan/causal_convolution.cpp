// The short causal convolution before a scan.
#include "_engine/operators/scan/parts.h"

namespace scans {
namespace {

double forward_work(const CausalConvolutionDescription& d) {
    return double(d.sequences) * double(d.steps) * double(d.channels) * double(2 * d.taps + 24);
}

}  // namespace
}  // namespace scans

int mp_causal_convolution_forward(const Kernels* kernels, const CausalConvolutionDescription* description,
                                  const CausalConvolutionCall* call, const Threads* threads) {
    const CausalConvolutionDescription& d = *description;
    if (d.channels == 0) return MP_OK;
    const Threads steady = never_stopped(threads);
    scans::ScanTeam team(call->advance ? &steady : threads, scans::forward_work(d));
    const scans::Slices slices = scans::slices_of_channels(kernels, d.sequences, d.channels, team);
    const auto& convolution = kernels->scan->convolution;
    const auto kernel = call->advance ? kernels->scan->advance_convolution : convolution.forward;
    return run_parts(team, d.sequences, slices, call->advance ? 0 : convolution.scratch_bytes(d, slices.units, false),
                     [&](const ScanPart& part, Size) { kernel(d, *call, part); });
}

int mp_causal_convolution_backward(const Kernels* kernels, const CausalConvolutionDescription* description,
                                   const CausalConvolutionCall* call, const CausalConvolutionGradients* gradients,
                                   const Threads* threads) {
    const CausalConvolutionDescription& d = *description;
    if (d.channels == 0) return MP_OK;
    const scans::Terms weight(kernels, gradients->weight, d.sequences, d.channels * d.taps);
    const scans::Terms bias(kernels, gradients->bias, d.sequences, d.channels);
    if (weight.failed() || bias.failed()) return MP_NO_MEMORY;

    scans::ScanTeam team(threads, 2 * scans::forward_work(d));
    const scans::Slices slices = scans::slices_of_channels(kernels, d.sequences, d.channels, team);
    const auto& convolution = kernels->scan->convolution;
    const auto run = [&](const ScanPart& part, Size) {
        CausalConvolutionGradients own = *gradients;
        own.weight = weight[part.sequence], own.bias = bias[part.sequence];
        convolution.backward(d, *call, own, part);
    };
    if (const int status = run_parts(team, d.sequences, slices, convolution.scratch_bytes(d, slices.units, true), run))
        return status;
    weight.add_up(team), bias.add_up(team);
    return status_of(team);
}
