"""mklpack inside PyTorch: `accelerate` for a model that exists, and recurrent and Mamba modules."""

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
