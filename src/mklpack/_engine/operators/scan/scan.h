/* The operators of state-space layers. This is a part of engine.h, and calls.h describes their arguments.
 *
 * A backward pass takes the forward call's inputs, and no tape. Results are the same on any number of threads. */
#include "_engine/kernels/scan/calls.h"

/* One step is never stopped, so that a state that is updated in place is never left half done. */
int mp_scan_forward(const Kernels* kernels, const ScanDescription* description, const ScanCall* call,
                    const Threads* threads);
int mp_scan_backward(const Kernels* kernels, const ScanDescription* description, const ScanCall* call,
                     const ScanGradients* gradients, const Threads* threads);

/* Nor is a call that advances its past. */
int mp_causal_convolution_forward(const Kernels* kernels, const CausalConvolutionDescription* description,
                                  const CausalConvolutionCall* call, const Threads* threads);
int mp_causal_convolution_backward(const Kernels* kernels, const CausalConvolutionDescription* description,
                                   const CausalConvolutionCall* call, const CausalConvolutionGradients* gradients,
                                   const Threads* threads);

int mp_linear_scan_forward(const Kernels* kernels, const LinearScanDescription* description, const LinearScanCall* call,
                           const Threads* threads);
int mp_linear_scan_backward(const Kernels* kernels, const LinearScanDescription* description,
                            const LinearScanCall* call, const LinearScanGradients* gradients, const Threads* threads);

int mp_gated_norm_forward(const Kernels* kernels, const GatedNormDescription* description, const GatedNormCall* call,
                          const Threads* threads);
int mp_gated_norm_backward(const Kernels* kernels, const GatedNormDescription* description, const GatedNormCall* call,
                           const GatedNormGradients* gradients, const Threads* threads);
