"""The swap of instance norm. PyTorch's layer norm and group norm are as quick as the engine's."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ..._bindings.torch.door import Unfit, dtype_of, instance_norm
from .functions import Activation, Function, FunctionSwap, least_values, number


def _instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
    after: Activation | None = None,
    in_place: bool = False,
) -> Tensor:
    """The last two are for an nn.Sequential: the activation that follows, and whether the input is spare."""
    if running_mean is not None or running_var is not None or use_input_stats is not True:
        raise Unfit
    return instance_norm(input, weight, bias, number(eps), after, in_place)


_LEAST, _OPTIONS = least_values("norm", saves_more=True), ("running_mean", "running_var", "eps")
_INSTANCE_NORM = Function(functional.instance_norm, _instance_norm, _LEAST, 1.5, _OPTIONS)


class InstanceNormSwap(FunctionSwap):
    classes = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
    functions = dict.fromkeys(classes, _INSTANCE_NORM)
    relies_on = "_check_input_dim", "_get_no_batch_dim", "_apply_instance_norm"
    weight_names = "weight", "bias"

    def options(self, module: Any, x: Tensor) -> dict[str, Any]:
        dtype_of(x)
        is_batch = x.dim() == module._get_no_batch_dim() + 1
        if not is_batch or module.track_running_stats or x.shape[1] != module.num_features:
            raise Unfit
        return super().options(module, x)


FUNCTIONS = (_INSTANCE_NORM,)
