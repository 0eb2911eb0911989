// The table of the scan kernels. Each does one part of a call, from its first step to its last.
#pragma once

#include "_engine/kernels/scan/calls.h"
#include "_engine/system/team.h"

// Channels [first, first + count) of one sequence. In a state-space scan they are heads, all of one group.
struct ScanPart {
    ptrdiff_t sequence, first, count;
    void* scratch;  // aligned to a cache line
    Team* team;     // a kernel returns early once it is stopped
    int thread;
};

// Gradients that are sums over sequences or over channels are written as this part's terms alone. Their pointers are
// to arrays of the full shape, which the operator then adds up in a fixed order.
template <class Description, class Call, class Gradients>
struct PartKernels {
    ptrdiff_t (*scratch_bytes)(const Description& description, ptrdiff_t count, bool backward);
    void (*forward)(const Description& description, const Call& call, const ScanPart& part);
    void (*backward)(const Description& description, const Call& call, const Gradients& gradients,
                     const ScanPart& part);
};

using StateSpaceKernels = PartKernels<ScanDescription, ScanCall, ScanGradients>;

struct ScanKernels {
    StateSpaceKernels selective, chunked;
    PartKernels<CausalConvolutionDescription, CausalConvolutionCall, CausalConvolutionGradients> convolution;
    PartKernels<LinearScanDescription, LinearScanCall, LinearScanGradients> linear;
    // These two take one step, and no scratch.
    void (*step)(const ScanDescription& description, const ScanCall& call, const ScanPart& part);
    void (*advance_convolution)(const CausalConvolutionDescription& description, const CausalConvolutionCall& call,
                                const ScanPart& part);
    // Rows [first, end). The weight's gradient is overwritten with their sum.
    void (*norm)(const GatedNormDescription& description, const GatedNormCall& call, ptrdiff_t first, ptrdiff_t end);
    void (*norm_backward)(const GatedNormDescription& description, const GatedNormCall& call,
                          const GatedNormGradients& gradients, ptrdiff_t first, ptrdiff_t end);
    // total (count) = the sum of `terms` rows, in their order.
    void (*add_up)(Rows from, ptrdiff_t terms, ptrdiff_t count, void* total);
};
