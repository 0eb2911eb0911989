"""What the gates and activations of ONNX's RNN, LSTM and GRU are in our terms."""

from __future__ import annotations

from typing import Any, NamedTuple

from .operators import ACTIVATIONS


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

# Those of a recurrent node's `activations` that we have. Their case does not matter.
_NAMES = "Relu", "Tanh", "Sigmoid", "Softplus", "LeakyRelu", "Elu", "HardSigmoid"
_ACTIVATIONS = {name.lower(): ACTIVATIONS[name] for name in _NAMES}
_ACTIVATIONS["affine"] = "identity", {"alpha": 1.0, "beta": 0.0}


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
