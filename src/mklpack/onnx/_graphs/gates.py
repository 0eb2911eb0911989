"""What the gates and activations of ONNX's RNN, LSTM and GRU are in our terms."""

from __future__ import annotations

from typing import Any, NamedTuple


class GateOrder(NamedTuple):
    """A letter for each gate, in the order in which their weights are stacked."""

    onnx: str
    ours: str

    def places(self) -> list[int]:
        """Return where each of our gates lies in ONNX's order."""
        return [self.onnx.index(gate) for gate in self.ours]


GATES = {"RNN": GateOrder("h", "h"), "GRU": GateOrder("zrn", "rzn"), "LSTM": GateOrder("iofg", "ifgo")}
PEEPHOLES = GateOrder("iof", "ifo")

# What each entry of a node's `activations` is to our cell, with its default.
ROLES = {
    "RNN": {"candidate": "Tanh"},
    "GRU": {"gate": "Sigmoid", "candidate": "Tanh"},
    "LSTM": {"gate": "Sigmoid", "candidate": "Tanh", "output": "Tanh"},
}

# ONNX's name -> ours, and the parameters it consumes, with the defaults of the ONNX operator of that name.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "relu": ("relu", {}),
    "tanh": ("tanh", {}),
    "sigmoid": ("sigmoid", {}),
    "softplus": ("softplus", {}),
    "leakyrelu": ("leaky_relu", {"alpha": 0.01}),
    "elu": ("elu", {"alpha": 1.0}),
    "hardsigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "affine": ("identity", {"alpha": 1.0, "beta": 0.0}),
}


def activations_of(operator: str, attributes: dict[str, Any], directions: int) -> tuple[Any, ...]:
    """Return the activations of one direction, which the other must share, or raise `ValueError`."""
    count = len(ROLES[operator])
    names = list(attributes.get("activations", ())) or list(ROLES[operator].values()) * directions
    if operator == "RNN" and len(names) == 2:
        names = names[:directions]  # the operator's own default has two, whatever the direction
    if len(names) != count * directions:
        raise ValueError(f"activations must have {count * directions} entries, got {len(names)}")

    # Each list is consumed in order, by the activations that take such a parameter.
    supplies = {key: iter(attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    activations: list[Any] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"the activation {name!r} is not supported")
        ours, defaults = _ACTIVATIONS[name.lower()]
        parameters = {key: next(supplies[key], default) for key, default in defaults.items()}
        if ours == "identity" and parameters != defaults:
            raise ValueError(f"the activation {name!r} is supported only with {defaults}, got {parameters}")
        activations.append((ours, parameters) if parameters and ours != "identity" else ours)
    if activations[:count] != activations[-count:]:
        raise ValueError("its two directions have different activations")
    return tuple(activations[:count])
