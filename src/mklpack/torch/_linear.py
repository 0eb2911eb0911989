"""The swap of nn.Linear."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .._bindings.torch.door import PackedLinear, dtype_of, need_gradient
from . import _compiled, _private
from ._design import backend_for
from ._gradients import differentiable
from ._swap import AS_FAST, Pack, Swap


class LinearSwap(Swap):
    classes = (nn.Linear,)
    has_products = True

    def compute(self, module: Any, x: Any) -> Any:
        # For one output, a packed product would compute a vector's width of them.
        if not self.frozen or module.out_features == 1:
            return self.decline(AS_FAST, x)
        weights = _private.weights(module, ("weight", "bias"))
        y = self.in_graph(x, *weights)
        return (
            differentiable(y, functional.linear, self.packs, x, *weights) if need_gradient(weights, x) else y
        )

    def in_graph(self, x: Tensor, *weights: Tensor) -> Any:
        dtype_of(x)
        return self.packed(list(weights), x.numel() // max(weights[0].shape[-1], 1)).forward(x)

    def pack(self, sources: list[Tensor], key: None) -> Pack:
        dtype, shape = dtype_of(sources[0]), sources[0].shape
        precision, reason = self.choose_precision("dense", dtype, shape[-1], shape[0])
        return Pack(PackedLinear(backend_for(dtype, precision), sources), precision, reason)

    def traced(self, x: Any) -> Any:
        module = self.module()
        if not _compiled.keeps_precision(self, x) or module.out_features == 1:
            return self.plain(x)
        weights = [each for each in (module.weight, module.bias) if each is not None]
        return _compiled.call(self, "linear", [x, *weights], [*x.shape[:-1], weights[0].shape[0]])[0]


_compiled.REFERENCES["linear"] = lambda _, *inputs: functional.linear(*inputs)

KINDS: tuple[type[Swap], ...] = (LinearSwap,)
