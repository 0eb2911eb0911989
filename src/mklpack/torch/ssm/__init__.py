"""State-space layers on a CPU: the functions of `mamba-ssm` 2.3 and `causal-conv1d` 1.7, and a linear scan.

- **Types.** A call is computed in float64 if any tensor is, and otherwise in float32. The output has the
  input's dtype, and a scan's last state the one that it was computed in. A complex `A` is refused.
- **Layout.** Channels or steps may be the contiguous axis, at the same speed. Other strides work, more
  slowly. So does a constant `B` or `C`, whose gradient alone takes memory for every step, channel and state.
- **Gradients** reach every floating-point argument, through last states and steps too. Second derivatives,
  `torch.func` and `torch.jit.trace` work, but on a slow loop in PyTorch.
- **Compilers.** `torch.compile` and `torch.export` keep these functions as operators in `torch.ops.mklpack`.
  Import `mklpack.torch` before loading such a program. `cu_seqlens` is read as numbers, which breaks a graph.
- **Errors.** A wrong shape, dtype or device raises an error that names the argument, and changes no state. So
  does a state that cannot change in place, such as an expanded view.
- **Threads** are PyTorch's, and results have the same bits on any number of them.
"""

from ._convolutions import causal_conv1d_fn, causal_conv1d_update
from ._scans import linear_scan, mamba_chunk_scan_combined, selective_scan_fn, selective_state_update

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "linear_scan",
    "mamba_chunk_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]
