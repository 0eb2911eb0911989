"""From a module's options to the engine's stack, by way of a line of JSON that stands for the design.

Text can be hashed, compiled as a constant, passed to a custom operator and pickled.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base import backends
from ..._bindings.numpy.engine import Backend, get_instruction_set
from ..._bindings.torch.door import StackRunner, dtype_of
from ...recurrent.options import GRUOptions, LSTMOptions, RecurrentOptions, RNNOptions
from ...recurrent.sizes import StackSizes, new_stack

OPTIONS: dict[str, Any] = {"rnn": RNNOptions, "lstm": LSTMOptions, "gru": GRUOptions}

# Options that belong to a call.
_OF_A_CALL = "dtype", "batch_first", "dropout", "recurrent_dropout"
# The others that PyTorch's modules have.
_PYTORCHS = {"input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size", "nonlinearity"}


def describe(options: RecurrentOptions, backend: str | None = None) -> str:
    kind = next(name for name, cls in OPTIONS.items() if type(options) is cls)
    changed = {
        field.name: getattr(options, field.name)
        for field in dataclasses.fields(options)
        if getattr(options, field.name) != field.default and field.name not in _OF_A_CALL
    }
    return json.dumps([kind, backend, changed])


class ModuleDesign:
    """`features` and `state_sizes` are the last axes of x, h and any c; `shapes` those of the weights."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.kind, self.backend, changed = json.loads(text)
        self.options = OPTIONS[self.kind](**changed)
        sizes = StackSizes(self.options)
        self.shapes = dict(sizes.shapes())
        self.directions, self.sweeps = sizes.directions, sizes.layers * sizes.directions
        self.features = sizes.inputs
        self.state_sizes = (sizes.outputs, sizes.cells) if sizes.cells else (sizes.outputs,)
        self.is_pytorchs = (
            changed.keys() <= _PYTORCHS
            and changed["input_size"] is not None
            and changed.get("nonlinearity", "relu") == "relu"
        )

    @functools.cached_property
    def layers(self) -> tuple[tuple[str, int], ...]:
        """The design of each layer alone, and how many weights it has."""
        later = [self.directions * self.state_sizes[0]] * (self.options.num_layers - 1)
        texts = [
            describe(dataclasses.replace(self.options, input_size=inputs, num_layers=1), self.backend)
            for inputs in (self.options.input_size, *later)
        ]
        return tuple((text, len(design_from(text).shapes)) for text in texts)


design_from = functools.lru_cache(maxsize=1024)(ModuleDesign)


def backend_for(dtype: torch.dtype, precision: str = "float32", name: str | None = None) -> Backend:
    """The kernels of the backend so named, or of the present one."""
    return backends.find(name or backends.get_backend(), np.dtype(f"f{dtype.itemsize}"), precision)


class DesignRunner(StackRunner):
    """A design on a backend."""

    def __init__(
        self, text: str, dtype: torch.dtype, precision: str, first: str, default_backend: str
    ) -> None:
        self.design = design = design_from(text)
        name = (design.backend and backends.surviving(design.backend)) or default_backend
        stack = new_stack(
            design.options, backend_for(dtype, precision, name), backend_for(dtype, first, name)
        )
        super().__init__(stack, dtype, list(design.shapes.values()))


@functools.lru_cache(maxsize=1024)
def _runner(
    text: str, dtype: torch.dtype, precision: str, first: str, backend: str, instruction_set: str
) -> DesignRunner:
    return DesignRunner(text, dtype, precision, first, backend)


def runner_for(design: str, x: Tensor, precision: str = "float32", first: str = "float32") -> DesignRunner:
    """The runner for a tensor's dtype, on the present backend and instruction set."""
    return _runner(design, dtype_of(x), precision, first, backends.get_backend(), get_instruction_set())
