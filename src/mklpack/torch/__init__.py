"""mklpack inside PyTorch: `accelerate` for a model that exists, and recurrent and Mamba modules."""

from .._base.extras import require

require("torch", extra="torch")

from . import ssm  # noqa: E402
from ._accelerate import accelerate, restore  # noqa: E402
from ._layers import GRU, LSTM, RNN  # noqa: E402
from ._measuring.explain import explain  # noqa: E402
from ._measuring.tune import tune  # noqa: E402
from .ssm._modules import Mamba, Mamba2  # noqa: E402

__all__ = ["GRU", "LSTM", "RNN", "Mamba", "Mamba2", "accelerate", "explain", "restore", "ssm", "tune"]
