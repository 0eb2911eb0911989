"""What the layers that can run in a reduced precision share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from .._bindings.numpy.engine import PRECISIONS, choose_precision
from . import checks
from .arrays import Array
from .layer import Layer, Packing
from .options import Options

Narrow = TypeVar("Narrow", bound="Quantizable[Any]")
NarrowStack = TypeVar("NarrowStack", bound="QuantizableStack[Any]")


class Quantizable(Layer[Packing]):
    """A layer whose products can run on narrow weights. The engine's rule says how narrow each may be."""

    _kind: ClassVar[str]  # of operator

    def quantize(self: Narrow, precision: str) -> Narrow:
        """Make a copy of the layer whose product runs in another precision.

        Parameters
        ----------
        precision : {"int16", "bfloat16", "int8", "float32"}
            A layer with over 131,072 inputs takes int16 for int8, as its `precision` then shows.

        Returns
        -------
        layer
            A layer of the same class, which takes and gives float32. In a reduced precision it is for
            inference only: `forward`, `edit` and `load_state_dict` raise, so change the float layer and
            quantise that again. It keeps the float32 weights too, for `state_dict` and for files.
        """
        return self._quantized(precision=checks.choice("precision", precision, PRECISIONS))

    def _quantized(self: Narrow, **precisions: str | None) -> Narrow:
        arrays = self._require_float("quantize").arrays
        return self._derive({"options": self.options | {"dtype": "float32"}, **precisions}, arrays)

    def _granted(self, asked: str, inputs: int, *, raw: bool = False) -> str:
        """The precision of a product of so many inputs. Its user has named it, so it need not gain."""
        return choose_precision(self._kind, asked, inputs, 0, raw=raw, even_if_slower=True)[0]

    def _adopt_precision(self, config: Mapping[str, Any]) -> None:
        if config.get("precision") in (None, "float32"):
            return
        asked = checks.choice("precision", config["precision"], PRECISIONS)
        if self.dtype != np.float32:
            raise ValueError(f"dtype must be float32 with precision {asked}, got {self.dtype}")
        widest = max(shape[1] for _, shape in self._shapes() if len(shape) == 2)
        vars(self)["precision"] = self._granted(asked, widest)


class QuantizableStack(Quantizable[Packing]):
    """A stack of layers, whose first input product has a precision of its own."""

    input_size: int | None
    input_precision: str | None  # None in a float layer, and where the input is already projected

    _kind = "recurrent"

    def quantize(self: NarrowStack, precision: str, *, input_precision: str | None = None) -> NarrowStack:
        """Make a copy of the layer whose products run in another precision.

        Parameters
        ----------
        precision : {"int16", "bfloat16", "int8", "float32"}
            A layer with over 131,072 inputs takes int16 for int8, as its `precision` then shows.
        input_precision : {"int16", "bfloat16", "int8", "float32"}, optional
            The precision of the product that reads `x`, whose features may differ widely in size. The default
            is float32 under int16, int16 under int8, and bfloat16 under bfloat16. If the features are all of
            a size, as embeddings are, pass `precision` here too.

        Returns
        -------
        layer
            A layer of the same class, which takes and gives float32. In a reduced precision it is for
            inference only: `forward`, `edit` and `load_state_dict` raise, so change the float layer and
            quantise that again. It keeps the float32 weights too, for `state_dict` and for files.
        """
        precision = checks.choice("precision", precision, PRECISIONS)
        if input_precision is None:
            input_precision = self._granted(precision, self.input_size or 0, raw=True)
        return self._quantized(precision=precision, input_precision=input_precision)

    def _configure(self, options: Options, backend: str | None) -> None:
        super()._configure(options, backend)
        vars(self).update(input_precision=None, _fixed=frozenset({*self._fixed, "input_precision"}))

    def _adopt_precision(self, config: Mapping[str, Any]) -> None:
        super()._adopt_precision(config)
        first = config.get("input_precision", self.precision)  # format 1 has one precision throughout
        if self.precision:
            first = checks.choice("input_precision", first, PRECISIONS)
            if self.input_size is not None:
                vars(self)["input_precision"] = self._granted(first, self.input_size)
        elif first not in (None, "float32"):
            raise ValueError(
                f"input_precision must be float32 or None without a narrow precision, got {first!r}"
            )

    def _is_mixed(self) -> bool:
        return self.input_precision not in (None, self.precision)

    def _export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        config, arrays = super()._export()
        return config | ({"input_precision": self.input_precision} if self._is_mixed() else {}), arrays
