"""Packs one recurrent layer's weights for the time loop, and their transposes for its gradient."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .._base.arrays import Array
from .._core.backend import Engine
from .._core.sweep import Direction
from .._core.weight import Packed
from .design import Design


class PackedLayer:
    """One layer of a stack, with all its directions. What only `backward` needs is packed on first use."""

    def __init__(self, design: Design, layer: int, arrays: Mapping[str, Array], engine: Engine) -> None:
        self._design, self._engine = design, engine
        names = design.direction_shapes(layer)
        self._arrays = [{name: arrays[name + suffix] for name in names} for suffix in design.suffixes(layer)]
        self._gradients: tuple[Direction, ...] | None = None
        self._input_transposes: list[Packed] | None = None
        self.directions = self._bind(gradient=False)

    def gradients(self) -> tuple[Direction, ...]:
        if self._gradients is None:
            self._gradients = self._bind(gradient=True)
        return self._gradients

    def input_transposes(self) -> list[Packed]:
        """For each direction; none if the input is already projected."""
        if self._input_transposes is None:
            matrices = [arrays["weight_ih"] for arrays in self._arrays if "weight_ih" in arrays]
            self._input_transposes = [Packed(self._engine, matrix, False) for matrix in matrices]
        return self._input_transposes

    def _stages(self, arrays: Mapping[str, Array]) -> list[tuple[Array, int]]:
        """The matrix of each stage of a step, and the gates that it holds."""
        design, hh = self._design, arrays["weight_hh"]
        if design.cell == "gru_reset_first":
            return [(hh[: 2 * design.hidden], 2), (hh[2 * design.hidden :], 1)]
        return [(hh, design.gates)] + ([(arrays["weight_hr"], 1)] if design.cell == "lstm_projected" else [])

    def _biases(self, arrays: Mapping[str, Array]) -> tuple[Array, Array]:
        """The bias of every gate, and the part of a GRU's that has to wait for the reset gate."""
        design = self._design
        zeros = np.zeros(design.gates * design.hidden, design.dtype)
        bias, hidden = arrays.get("bias_ih", zeros).copy(), arrays.get("bias_hh", zeros)
        early = 2 * design.hidden if design.cell == "gru" else len(bias)
        with np.errstate(all="ignore"):
            bias[:early] += hidden[:early]
        return bias, hidden[early:]

    def _bind(self, gradient: bool) -> tuple[Direction, ...]:
        design, engine, directions = self._design, self._engine, []
        for second, arrays in enumerate(self._arrays):
            bias, candidate_bias = (None, None) if gradient else self._biases(arrays)
            projects = "weight_ih" in arrays and not gradient
            direction = Direction(
                cell=design.cell,
                hidden=design.hidden,
                outputs=design.outputs,
                activations=design.activations,
                clip=design.clip,
                reverse=design.reverse or bool(second),
                gradient=gradient,
                input=Packed(engine, arrays["weight_ih"], True) if projects else None,
                stages=tuple(
                    Packed(engine, matrix, False) if gradient else Packed(engine, matrix, True, gates)
                    for matrix, gates in self._stages(arrays)
                ),
                bias=bias,
                candidate_bias=candidate_bias,
                peephole=arrays.get("weight_peephole"),
            )
            directions.append(direction)
        return tuple(directions)
