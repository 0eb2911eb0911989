"""An element-wise activation as layers take it: a name, or (name, {parameters})."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from .._bindings.numpy.engine import ACTIVATIONS
from . import checks

ActivationLike: TypeAlias = str | tuple[str, Mapping[str, Any]]

_NAMES = [name for name in ACTIVATIONS if name != "gelu_tanh"]
_DEFAULTS: dict[str, dict[str, Any]] = {
    "leaky_relu": {"alpha": 0.01},
    "elu": {"alpha": 1.0},
    "hard_sigmoid": {"alpha": 1 / 6, "beta": 0.5},
    "gelu": {"approximate": "none"},
}


class Activation(NamedTuple):
    option: ActivationLike  # as given, in plain Python values
    code: tuple[int, float, float]  # for the core: kind, alpha, beta


def checked(argument: str, value: Any) -> ActivationLike:
    """An activation as an option keeps it."""
    return parse(argument, value).option


def parse(argument: str, value: Any) -> Activation:
    """Checks the value of the argument so named."""
    name, given = value if isinstance(value, (tuple, list)) and len(value) == 2 else (value, {})
    name = checks.choice(argument, name, _NAMES)
    defaults = _DEFAULTS.get(name, {})
    if not isinstance(given, Mapping) or not set(given) <= set(defaults):
        raise ValueError(f"{argument}: {name} takes the parameters {list(defaults)}, got {given!r}")
    plain: dict[str, Any] = {
        key: checks.choice(f"{argument}: {key}", item, ("none", "tanh"))
        if key == "approximate"
        else checks.real(f"{argument}: {key}", item)
        for key, item in given.items()
    }
    parameters = defaults | plain
    kind = ACTIVATIONS["gelu_tanh" if parameters.get("approximate") == "tanh" else name]
    code = kind, parameters.get("alpha", 0.0), parameters.get("beta", 0.0)
    return Activation((name, plain) if plain else name, code)
