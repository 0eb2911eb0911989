"""What the layers that can run in a reduced precision share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from . import backends, checks
from .layer import Layer, Packing

Narrow = TypeVar("Narrow", bound="Quantizable[Any]")


class Quantizable(Layer[Packing]):
    """A layer whose products can run on narrow weights."""

    _MOST_INT8_INPUTS = 2**17  # so that a sum fits 32 bits; see _kernels/narrowing.h

    def quantize(self: Narrow, precision: str) -> Narrow:
        """A new layer, for inference only, with "bfloat16" or "int8" weights. It takes and gives float32."""
        arrays = self._require_float("quantize").arrays
        config = {
            "options": self.options | {"dtype": "float32"},
            "precision": checks.choice("precision", precision, backends.PRECISIONS),
        }
        return self._derive(config, arrays)

    def _adopt_precision(self, config: Mapping[str, Any]) -> None:
        if config.get("precision") is None:
            return
        precision = checks.choice("precision", config["precision"], backends.PRECISIONS)
        if self.dtype != np.float32:
            raise ValueError(f"dtype must be float32 with precision {precision}, got {self.dtype}")
        for name, shape in self._shapes():
            if precision == "int8" and len(shape) == 2 and shape[1] > self._MOST_INT8_INPUTS:
                raise ValueError(
                    f"precision int8 allows {self._MOST_INT8_INPUTS} inputs; {name} has {shape[1]}"
                )
        vars(self)["precision"] = precision
