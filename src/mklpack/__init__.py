"""Run and train recurrent networks faster on a CPU.

`mklpack.torch.accelerate` speeds up a PyTorch model, and `mklpack.onnx.accelerate` an ONNX file. This module
holds mklpack's own layers, which work on NumPy arrays, and `mklpack.convert` makes them from trained ones.

Notes
-----
An array argument may be anything that `np.asarray` takes, in any memory order. It may also be a PyTorch
tensor, even one that needs a gradient or is bfloat16; no gradient flows back to it. It is converted to the
layer's dtype, and is never changed. Lengths, offsets and rows may be whole floats, unless PyTorch is
compiling or tracing the call. A name such as `"ReLU"` or `"MKL"` may be in any case, with or without its
underscores. Sizes are 64 bits wide, so an array may have more than 2**31 elements.

A call that is refused changes nothing, and its error names the argument:

- `TypeError` is for a value of the wrong kind, such as complex numbers, text or a masked entry in an array.
- `ValueError` is for a wrong shape or value, another layer's tape, or a closed object.
- `MemoryError` is for memory that cannot be had. An impossible size may also be a `ValueError`.
- `RuntimeError` is for a second `edit()`, a stream that two threads use at once, or a missing backend.

Layers, streams and packed weights can be pickled and deep-copied. The plain weights travel, with a layer's
dropout generator, and are packed again on arrival, since a packed copy suits only one processor.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _old_pickles  # noqa: F401
from ._base.backends import get_backend, info, set_backend
from ._base.layer import Gradients
from ._base.threads import get_num_threads, set_num_threads
from ._bindings.numpy.engine import empty_cache
from .activations import (
    abs,
    abs_backward,
    elu,
    elu_backward,
    gelu,
    gelu_backward,
    hard_sigmoid,
    hard_sigmoid_backward,
    leaky_relu,
    leaky_relu_backward,
    log_softmax,
    log_softmax_backward,
    relu,
    relu_backward,
    sigmoid,
    sigmoid_backward,
    silu,
    silu_backward,
    softmax,
    softmax_backward,
    softplus,
    softplus_backward,
    sqrt,
    sqrt_backward,
    tanh,
    tanh_backward,
)
from .batchnorm import BatchNorm, fold_batch_norm
from .linear import Linear
from .packed import PackedWeight
from .recurrent import GRU, LSTM, RNN, Stream

if TYPE_CHECKING:
    from .storage import load, save

    __version__: str

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm",
    "Gradients",
    "Linear",
    "PackedWeight",
    "Stream",
    "abs",
    "abs_backward",
    "elu",
    "elu_backward",
    "empty_cache",
    "fold_batch_norm",
    "gelu",
    "gelu_backward",
    "get_backend",
    "get_include",
    "get_num_threads",
    "hard_sigmoid",
    "hard_sigmoid_backward",
    "info",
    "leaky_relu",
    "leaky_relu_backward",
    "load",
    "log_softmax",
    "log_softmax_backward",
    "relu",
    "relu_backward",
    "save",
    "set_backend",
    "set_num_threads",
    "sigmoid",
    "sigmoid_backward",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
    "softplus",
    "softplus_backward",
    "sqrt",
    "sqrt_backward",
    "tanh",
    "tanh_backward",
]


def get_include() -> str:
    """Return the folder to give `cython -I`, so that `cimport mklpack.cython_api` is found."""
    return str(Path(__file__).parent.parent)


if not TYPE_CHECKING:  # a type checker would take any name as valid

    def __getattr__(name: str) -> Any:
        if name in ("load", "save"):
            from . import storage

            return getattr(storage, name)
        if name in ("convert", "onnx", "torch"):
            from importlib import import_module

            return import_module(f"{__name__}.{name}")
        if name == "__version__":
            from importlib.metadata import version

            return version("mklpack")
        raise AttributeError(f"module 'mklpack' has no attribute {name!r}")
