"""The options of the recurrent layers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._base import activation_spec, checks
from .._base.activation_spec import ActivationLike
from .._base.arrays import as_integers
from .._base.options import Options, fraction, option, optional

_LSTM_ACTIVATIONS = "sigmoid", "tanh", "tanh"
_GRU_ACTIVATIONS = "sigmoid", "tanh"


def _clip(name: str, value: Any) -> float:
    if checks.real(name, value) <= 0:
        raise ValueError(f"{name} must be positive or None, got {value}")
    return float(value)


def _activations(defaults: tuple[str, ...], name: str, value: Any) -> tuple[ActivationLike, ...]:
    if not isinstance(value, (tuple, list)) or len(value) != len(defaults):
        raise ValueError(f"{name} must be None or {len(defaults)} activations like {defaults}, got {value!r}")
    return tuple(activation_spec.checked(name, item) for item in value)


def _lengths(name: str, value: Any) -> tuple[int, ...]:
    return tuple(as_integers(name, value, 0, sys.maxsize).tolist())


def _roles(roles: list[str], activations: Sequence[ActivationLike]) -> dict[str, Any]:
    return {
        role: activation_spec.parse(role, each).code for role, each in zip(roles, activations, strict=True)
    }


@dataclass(frozen=True, kw_only=True)
class RecurrentOptions(Options):
    input_size: int | None = option(optional(checks.integer))
    hidden_size: int = option(checks.integer)
    num_layers: int = option(checks.integer, 1)
    bias: bool = option(checks.flag, True)
    batch_first: bool = option(checks.flag, False)
    bidirectional: bool = option(checks.flag, False)
    reverse: bool = option(checks.flag, False)
    dropout: float = option(fraction, 0.0)
    clip: float | None = option(optional(_clip), None)
    layer_norm: bool = option(checks.flag, False)
    recurrent_dropout: float = option(fraction, 0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bidirectional and self.reverse:
            raise ValueError("reverse and bidirectional cannot both be set")

    def cell(self) -> dict[str, Any]:
        """The arguments of the engine's RecurrentStack that are particular to the kind."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class RNNOptions(RecurrentOptions):
    nonlinearity: ActivationLike = option(activation_spec.checked, "tanh")

    def cell(self) -> dict[str, Any]:
        return {"kind": b"rnn", **_roles(["candidate"], [self.nonlinearity])}


@dataclass(frozen=True, kw_only=True)
class LSTMOptions(RecurrentOptions):
    proj_size: int = option(partial(checks.integer, minimum=0), 0)
    peepholes: bool = option(checks.flag, False)
    activations: Sequence[ActivationLike] | None = option(
        optional(partial(_activations, _LSTM_ACTIVATIONS)), None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("proj_size", self.proj_size, 0, self.hidden_size - 1)

    def cell(self) -> dict[str, Any]:
        roles = _roles(["gate", "candidate", "output"], self.activations or _LSTM_ACTIVATIONS)
        return {"kind": b"lstm", "projection": self.proj_size, "peepholes": self.peepholes, **roles}


@dataclass(frozen=True, kw_only=True)
class GRUOptions(RecurrentOptions):
    reset_after: bool = option(checks.flag, True)
    activations: Sequence[ActivationLike] | None = option(
        optional(partial(_activations, _GRU_ACTIVATIONS)), None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_norm and not self.reset_after:
            raise ValueError("layer_norm cannot be combined with reset_after=False")

    def cell(self) -> dict[str, Any]:
        roles = _roles(["gate", "candidate"], self.activations or _GRU_ACTIVATIONS)
        return {"kind": b"gru", "reset_first": not self.reset_after, **roles}


@dataclass(frozen=True, kw_only=True)
class CallOptions(RecurrentOptions):
    """What a layer does around the engine, as imported models need. PyTorch's modules lack these."""

    initial_states: int = option(partial(checks.integer, minimum=0), 0, rare=True)
    default_lengths: Any = option(optional(_lengths), None, rare=True)
    flip_output: bool = option(checks.flag, False, rare=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.flip_output and not self.reverse:
            raise ValueError("flip_output needs reverse=True")


@dataclass(frozen=True, kw_only=True)
class RNNLayerOptions(CallOptions, RNNOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class LSTMLayerOptions(CallOptions, LSTMOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class GRULayerOptions(CallOptions, GRUOptions):
    pass
