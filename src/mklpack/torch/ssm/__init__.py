"""State-space layers on a CPU: the functions of `mamba-ssm` and `causal-conv1d`, and a plain linear scan.

Each has a backward pass, works under `torch.compile` and `torch.export`, and computes in float64 if it is
given any, and otherwise in float32.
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
