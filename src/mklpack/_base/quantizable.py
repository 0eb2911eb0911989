"""What the layers that can run in a reduced precision share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from . import checks
from .arrays import Array
from .backends import PRECISIONS
from .layer import Layer, Packing
from .options import Options

Narrow = TypeVar("Narrow", bound="Quantizable[Any]")

MOST_INT8_INPUTS = 2**17  # so that a sum fits 32 bits; see _engine/kernels/gemm/rounding.h
# Raw features can differ in size by more than one scale for a row can cover.
_DEFAULT_INPUT_PRECISION = {"int16": "float32", "bfloat16": "bfloat16", "int8": "int16"}


def default_input_precision(precision: str) -> str:
    """That of a recurrent stack's first input product, when the rest are in `precision`."""
    return _DEFAULT_INPUT_PRECISION[precision]


def check_shapes(
    precision: str, shapes: Iterable[tuple[str, Sequence[int]]], argument: str = "precision"
) -> None:
    """Refuses parameters, given by name and shape, that `precision` cannot multiply by."""
    for name, shape in shapes:
        if precision == "int8" and len(shape) == 2 and shape[1] > MOST_INT8_INPUTS:
            raise ValueError(f"{argument} int8 allows {MOST_INT8_INPUTS} inputs; {name} has {shape[1]}")


class Quantizable(Layer[Packing]):
    """A layer whose products can run on narrow weights."""

    def quantize(self: Narrow, precision: str) -> Narrow:
        """A new layer, for inference only, in "int16", "bfloat16" or "int8". It takes and gives float32."""
        return self._quantized(precision=checks.choice("precision", precision, PRECISIONS))

    def _quantized(self: Narrow, **precisions: str) -> Narrow:
        arrays = self._require_float("quantize").arrays
        return self._derive({"options": self.options | {"dtype": "float32"}, **precisions}, arrays)

    def _adopt_precision(self, config: Mapping[str, Any]) -> None:
        if config.get("precision") is not None:
            self._set_precision("precision", checks.choice("precision", config["precision"], PRECISIONS))

    def _set_precision(self, attribute: str, precision: str) -> None:
        if self.dtype != np.float32:
            raise ValueError(f"dtype must be float32 with {attribute} {precision}, got {self.dtype}")
        check_shapes(precision, self._shapes(), attribute)
        vars(self)[attribute] = precision


class QuantizableStack(Quantizable[Packing]):
    """A stack of layers, whose first input product has a precision of its own."""

    input_size: int | None
    input_precision: str | None  # None in a float layer, and where the input is already projected

    def quantize(self: Narrow, precision: str, *, input_precision: str | None = None) -> Narrow:
        """A new layer, for inference only, in "int16", "bfloat16" or "int8". It takes and gives float32.

        `input_precision`, one of those or "float32", is for the first layer's input product, which meets raw
        features. It defaults to float32 under int16, to int16 under int8, and to bfloat16 under bfloat16.
        """
        precision = checks.choice("precision", precision, PRECISIONS)
        first = default_input_precision(precision) if input_precision is None else input_precision
        return self._quantized(precision=precision, input_precision=first)

    def _configure(self, options: Options, backend: str | None) -> None:
        super()._configure(options, backend)
        vars(self).update(input_precision=None, _fixed=frozenset({*self._fixed, "input_precision"}))

    def _adopt_precision(self, config: Mapping[str, Any]) -> None:
        super()._adopt_precision(config)
        first = config.get("input_precision", self.precision)  # format 1 has one precision throughout
        if self.precision:
            first = checks.choice("input_precision", first, ("float32", *PRECISIONS))
            if self.input_size is not None:
                self._set_precision("input_precision", first)
        elif first is not None:
            raise ValueError(f"input_precision must be None without a precision, got {first!r}")

    def _is_mixed(self) -> bool:
        return self.input_precision not in (None, self.precision)

    def _export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        config, arrays = super()._export()
        return config | ({"input_precision": self.input_precision} if self._is_mixed() else {}), arrays
