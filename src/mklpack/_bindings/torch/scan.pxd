# The scan operators, as _engine/kernels/scan/calls.h describes them.

from libc.stdint cimport int64_t
from mklpack._bindings.interface cimport Kernels, Rows, Size, Threads


cdef extern from "_engine/engine.h" nogil:
    ctypedef struct ScanArray:
        char* data
        Size sequence, step, group, channel

    ctypedef struct ScanDescription:
        Size sequences, steps, heads, head_size, groups, states
        int rate_per_state, log_rates, skip_per_head, softplus
        double least_step, most_step

    ctypedef struct ScanCall:
        ScanArray x, gate, y, step_size, b, c
        const void* rates
        const void* step_bias
        const void* skip
        const int64_t* segments
        const void* initial
        void* final

    ctypedef struct ScanGradients:
        ScanArray y, x, gate, step_size
        void* b
        void* c
        void* rates
        void* step_bias
        void* skip
        void* initial
        const void* final

    int mp_scan_forward(const Kernels*, const ScanDescription*, const ScanCall*, const Threads*)
    int mp_scan_backward(const Kernels*, const ScanDescription*, const ScanCall*, const ScanGradients*, const Threads*)

    ctypedef struct CausalConvolutionDescription:
        Size sequences, steps, channels, taps
        int silu

    ctypedef struct CausalConvolutionCall:
        ScanArray x, y, past
        const void* weight
        const void* bias
        const int64_t* segments
        Size past_steps
        int advance

    ctypedef struct CausalConvolutionGradients:
        ScanArray y, x, past
        void* weight
        void* bias

    int mp_causal_convolution_forward(const Kernels*, const CausalConvolutionDescription*, const CausalConvolutionCall*,
                                      const Threads*)
    int mp_causal_convolution_backward(const Kernels*, const CausalConvolutionDescription*,
                                       const CausalConvolutionCall*, const CausalConvolutionGradients*, const Threads*)

    ctypedef struct LinearScanDescription:
        Size sequences, steps, channels

    ctypedef struct LinearScanCall:
        ScanArray a, b, h
        const void* initial

    ctypedef struct LinearScanGradients:
        ScanArray h, a, b
        void* initial

    int mp_linear_scan_forward(const Kernels*, const LinearScanDescription*, const LinearScanCall*, const Threads*)
    int mp_linear_scan_backward(const Kernels*, const LinearScanDescription*, const LinearScanCall*,
                                const LinearScanGradients*, const Threads*)

    ctypedef struct GatedNormDescription:
        Size rows, groups, group_size
        int norm_before_gate
        double epsilon

    ctypedef struct GatedNormCall:
        Rows x, gate, y
        const void* weight

    ctypedef struct GatedNormGradients:
        Rows y, x, gate
        void* weight

    int mp_gated_norm_forward(const Kernels*, const GatedNormDescription*, const GatedNormCall*, const Threads*)
    int mp_gated_norm_backward(const Kernels*, const GatedNormDescription*, const GatedNormCall*,
                               const GatedNormGradients*, const Threads*)
