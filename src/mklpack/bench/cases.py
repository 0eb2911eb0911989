"""What is timed: a layer, a mode and a shape, with the arrays that every runtime gets for it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Shape = tuple[int, ...]

GATES = {"rnn": 1, "lstm": 4, "gru": 3}
RECURRENT = tuple(GATES)
ELEMENTWISE = (
    *("relu", "tanh", "sqrt", "abs", "sigmoid", "silu", "softplus"),
    *("leaky_relu", "elu", "hard_sigmoid", "gelu", "gelu_tanh"),
)
SOFTMAXES = ("softmax", "log_softmax")
# Whole PyTorch models.
SERVED_MODELS = ("speaker", "tagger", "separator", "lstm-denoiser", "gru-denoiser", "decoder")
TRAINED_MODELS = ("word-model", "lstm-forecaster", "gru-forecaster", "policy")
PUBLISHED_MODELS = ("encodec", "demucs", "kokoro-text", "pyannet", "easyocr", "open-unmix")
STATE_SPACE_MODELS = ("mamba", "mamba2")

# Small enough that the weights stay ordinary over any number of steps; large enough to change their bits.
LEARNING_RATE = 1e-7
# The "decay" mode's recurrent weight is this times the identity.
DECAY = 0.99
# For the recurrent options: the constructors' arguments, and the share of steps that begin an episode.
OPTION_VALUES = {"layer_norm": True, "recurrent_dropout": 0.25}
RESET_SHARE = 0.03


@dataclass(frozen=True)
class Family:
    """Layers that take the same shapes and modes."""

    axes: str
    ranks: range
    modes: tuple[str, ...]
    models: str = ""  # for whole models, the module of `runtimes` whose `MODELS` makes them from a shape


FAMILIES = {
    "recurrent": Family("T,N,I,H", range(4, 5), ("inference", "streaming", "training")),
    "linear": Family("rows,inputs,outputs", range(3, 4), ("inference", "backward", "training")),
    "matmul": Family("rows,K,M", range(3, 4), ("inference",)),
    "batchnorm": Family("N,C and up to three more", range(2, 6), ("inference", "training")),
    "activation": Family("one to five sizes", range(1, 6), ("inference", "backward")),
    "served model": Family("N,H", range(2, 3), ("inference", "training"), "torch_models"),
    "trained model": Family("N,H", range(2, 3), ("training",), "torch_models"),
    "published model": Family("N,T", range(2, 3), ("inference", "training"), "published_models"),
    "state-space model": Family(
        "N,T,width,layers,states", range(5, 6), ("inference", "training"), "state_space_models"
    ),
}
LAYERS = {
    **dict.fromkeys(RECURRENT, "recurrent"),
    **{name: name for name in ("linear", "matmul", "batchnorm")},
    **dict.fromkeys(ELEMENTWISE + SOFTMAXES, "activation"),
    **dict.fromkeys(SERVED_MODELS, "served model"),
    **dict.fromkeys(TRAINED_MODELS, "trained model"),
    **dict.fromkeys(PUBLISHED_MODELS, "published model"),
    **dict.fromkeys(STATE_SPACE_MODELS, "state-space model"),
}
MODELS = tuple(layer for layer, family in LAYERS.items() if FAMILIES[family].models)


@dataclass(frozen=True)
class Case:
    layer: str
    mode: str
    shape: Shape
    spread: bool = False  # sequence lengths from T/10 to T
    depth: int = 1  # stacked recurrent layers, for inference and streaming
    option: str = ""  # "layer_norm", "recurrent_dropout" or "resets", for training

    def __str__(self) -> str:
        return self.described(",".join(map(str, self.shape)))

    def described(self, shape: str) -> str:
        layer = self.layer if self.depth == 1 else f"{self.depth}-layer {self.layer}"
        layer += f" with {self.option}" * bool(self.option)
        return f"{layer} {self.mode} {shape}{' spread' * self.spread}"

    @property
    def family(self) -> str:
        return LAYERS[self.layer]

    @property
    def named_shape(self) -> str:
        """Such as "T=100 N=1 I=64 H=64". Sizes go unnamed where their number varies."""
        family = FAMILIES[self.family]
        if len(family.ranks) > 1:
            return ",".join(map(str, self.shape))
        axes = family.axes.split(",")
        return " ".join(f"{axis}={size}" for axis, size in zip(axes, self.shape, strict=True))

    @property
    def steps_per_call(self) -> int:
        """A streaming call is a Python loop over T steps, and its figures are for one of them."""
        return self.shape[0] if self.mode == "streaming" else 1

    def lengths(self) -> Array:
        steps, batch = self.shape[:2]
        lengths = np.linspace(steps, steps / 10 if self.spread else steps, batch)
        return np.random.default_rng(0).permutation(np.ceil(lengths).astype(np.int64))

    def live(self) -> Array:
        """(T, N, 1): false in the padding."""
        return (np.arange(self.shape[0])[:, None] < self.lengths())[..., None]

    def keywords(self) -> dict[str, Any]:
        """Of the layer's constructor."""
        return {name: value for name, value in OPTION_VALUES.items() if name == self.option}

    def resets(self) -> Arrays:
        """That keyword of the layer's call, or none."""
        ended = np.random.default_rng(0).random(self.shape[:2]) < RESET_SHARE
        return {"resets": ended} if self.option == "resets" else {}

    def least_bytes(self) -> int:
        """The input, the output and the weights, in float32 and in the reference's float64."""
        if self.family == "recurrent":
            steps, batch, inputs, hidden = self.shape
            values = (steps * batch + GATES[self.layer] * hidden * self.depth) * (inputs + hidden)
        elif self.family in ("linear", "matmul"):
            rows, inputs, outputs = self.shape
            values = rows * (inputs + outputs) + inputs * outputs
        elif self.family in ("served model", "trained model"):
            batch, hidden = self.shape
            values = (30 * batch + 6 * hidden) * hidden
        elif self.family == "state-space model":
            batch, steps, width, layers, states = self.shape
            values = (2 * batch * steps * states + 6 * layers * width) * width
        elif self.layer in MODELS:
            values = 256 * math.prod(self.shape)
        else:
            values = 2 * math.prod(self.shape)
        return values * (4 + 8)

    def flops(self) -> float | None:
        """The operations of the matrix products alone, padding not counted. None without a product."""
        if self.family == "recurrent":
            inputs, hidden = self.shape[2:]
            operands = inputs + (2 * self.depth - 1) * hidden
            products = int(self.lengths().sum()) * GATES[self.layer] * hidden * operands
        elif self.family in ("linear", "matmul"):
            products = math.prod(self.shape)
        else:
            return None
        return 2 * products * {"backward": 2, "training": 3}.get(self.mode, 1) / self.steps_per_call


@dataclass(frozen=True)
class Data:
    x: Array
    dy: Array
    weights: Arrays  # with PyTorch's names

    def astype(self, dtype: type[np.floating[Any]]) -> Data:
        weights = {name: array.astype(dtype) for name, array in self.weights.items()}
        return Data(self.x.astype(dtype), self.dy.astype(dtype), weights)


def make_data(case: Case) -> Data:
    """Float32 arrays, the same in every process. Weights are on the scale of PyTorch's initial ones."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape, dtype=np.float32)

    def uniform(fan: int, *shape: int) -> Array:
        return (2 * rng.random(shape, dtype=np.float32) - 1) / np.float32(math.sqrt(fan))

    if case.layer in MODELS:  # which make their own
        return Data(normal(0), normal(0), {})
    if case.family == "recurrent":
        steps, batch, inputs, hidden = case.shape
        width = GATES[case.layer] * hidden
        weights: Arrays = {}
        for layer in range(case.depth):
            weights |= {
                f"weight_ih_l{layer}": uniform(hidden, width, hidden if layer else inputs),
                f"weight_hh_l{layer}": uniform(hidden, width, hidden),
                f"bias_ih_l{layer}": uniform(hidden, width),
                f"bias_hh_l{layer}": uniform(hidden, width),
            }
        if case.option == "layer_norm":
            # With gain_hh at 1 an LSTM is chaotic, and nobody's float32 stays near float64 for 100 steps.
            weights |= {"gain_ih_l0": 1 + uniform(hidden, width), "gain_hh_l0": 0.5 + uniform(hidden, width)}
            if case.layer == "lstm":
                weights |= {
                    "gain_cell_l0": 1 + uniform(hidden, hidden),
                    "bias_cell_l0": uniform(hidden, hidden),
                }
        # With dy zero in the padding, a runtime that runs over the padding gets the same gradients.
        live = case.live()
        return Data(normal(steps, batch, inputs) * live, normal(steps, batch, hidden) * live, weights)
    if case.family in ("linear", "matmul"):
        rows, inputs, outputs = case.shape
        weights = {"weight": uniform(inputs, outputs, inputs), "bias": uniform(inputs, outputs)}
        return Data(normal(rows, inputs), normal(rows, outputs), weights)
    if case.family == "batchnorm":
        channels = case.shape[1]
        weights = {
            "weight": 1 + uniform(4, channels),
            "bias": uniform(4, channels),
            "running_mean": uniform(4, channels),
            "running_var": 1 + uniform(4, channels),
        }
        return Data(normal(*case.shape), normal(*case.shape), weights)
    # Odd multiples of 1/2048 stay clear of every kink, so slopes can be checked by finite differences.
    x = (np.floor(normal(*case.shape) * 1024) + np.float32(0.5)) / 1024
    return Data(np.abs(x) if case.layer == "sqrt" else x, normal(*case.shape), {})
