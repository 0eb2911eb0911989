"""Recognises an activation in each of the forms that a Keras layer takes."""

from __future__ import annotations

from typing import Any

from .._base.activation_spec import ActivationLike
from .._base.extras import require

# The name in keras.activations -> ours.
_ALIKE = ("relu", "tanh", "sigmoid", "hard_sigmoid", "silu", "softplus", "elu", "gelu")
_FUNCTIONS: dict[str, ActivationLike] = {
    **{name: name for name in _ALIKE},
    "linear": "identity",
    "leaky_relu": ("leaky_relu", {"alpha": 0.2}),
}
_OPS = _FUNCTIONS | {"gelu": ("gelu", {"approximate": "tanh"})}  # keras.ops has another default
# The frameworks under Keras agree on these, and differ in the defaults of the others.
_UNIVERSAL, _FRAMEWORKS = ("relu", "tanh", "sigmoid"), ("torch", "tensorflow", "jax")


def activation_of(function: Any) -> ActivationLike:
    """Return mklpack's activation that equals `function`, or raise `ValueError`."""
    keras = require("keras", extra="keras")
    for namespace, table in (keras.activations, _FUNCTIONS), (keras.ops, _OPS):
        for name, ours in table.items():
            if function is getattr(namespace, name, object()):
                return ours

    kind, layers = type(function), keras.layers
    if kind is layers.Activation:
        return activation_of(function.activation)
    if kind is layers.ELU:
        return "elu", {"alpha": float(function.alpha)}
    if kind is layers.LeakyReLU or (
        kind is layers.ReLU and function.max_value is None and not function.threshold
    ):
        slope = float(function.negative_slope)
        return ("leaky_relu", {"alpha": slope}) if slope else "relu"

    name = getattr(function, "__name__", kind.__name__)
    if name in _UNIVERSAL and str(getattr(function, "__module__", "")).partition(".")[0] in _FRAMEWORKS:
        return name
    if name in ("softmax", "log_softmax"):
        raise ValueError(
            f"a layer's activation must be element-wise, and {name} is not; "
            f"set its activation to keras.activations.linear, and apply mklpack.{name} to the output"
        )
    raise ValueError(f"its activation is {name}, and mklpack has only Keras's {', '.join(_FUNCTIONS)}")
