"""The swaps of the state-space layers of transformers: the mixers, and the RMS norms of their models.

transformers is never imported here. A class is taken only if its code, and that of the functions which it
calls, is code that is known below. So a new release or a new family works if its equations are the same.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._bindings.torch.door import Unfit, obstacle
from .. import _internals
from .._swaps.base import Swap
from ..ssm import _operators
from . import mixers
from .fingerprints import fingerprint

TESTED = "5.27"  # the release that the fingerprints were taken from
_HELPERS = ("apply_mask", "causal_conv1d", "mamba")
_SCANS = ("mamba_selective_scan", "mamba2_chunk_scan", "selective_scan_fn", "mamba_chunk_scan_combined")
_HALVES = (torch.bfloat16, torch.float16)


def _maker_of(module: nn.Module) -> type | None:
    """The class in transformers that a module's is or derives from, if that is in a model with a scan."""
    for cls in type(module).__mro__:
        if cls.__module__.startswith("transformers.models."):
            file = sys.modules.get(cls.__module__)
            has_scan = "Mamba" in cls.__name__ or any(hasattr(file, name) for name in _SCANS)
            return cls if has_scan else None
    return None


class _KnownCode(Swap):
    makers = ("transformers.", "kernels.")  # the second, where it is installed, wraps each mixer's `forward`
    known: ClassVar[dict[str | None, Any]]  # by fingerprint: what stands for each `forward`

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.form: Any = None
        self._forward: Any = None  # the one that `form` stands for
        self._file: dict[str, Any] = {}  # the names in its class's file
        self._helpers: dict[str, Any] = {}  # those of them that went into the fingerprint, as they were then

    @classmethod
    def form_of(cls, module: nn.Module) -> Any:
        if not _version().startswith(TESTED.partition(".")[0] + "."):
            return None
        return cls.known.get(fingerprint(type(module).forward, _HELPERS))

    @classmethod
    def refusal(cls, module: nn.Module) -> str | None:
        return super().refusal(module) or (None if cls.form_of(module) else _unknown())

    def changed_method(self) -> str | None:
        if type(self.module()).forward is not self._forward:
            self._read_code()
        return super().changed_method()

    def _read_code(self) -> None:
        """Code gets patched, and a pickle may be loaded under another release."""
        module = self.module()
        self.form, self._forward = self.form_of(module), type(module).forward
        self._file = getattr(inspect.unwrap(self._forward), "__globals__", {})
        self._helpers = {name: each for name, each in self._file.items() if name.startswith(_HELPERS)}

    def weights_obstacle(self) -> str | None:
        own = self.module().parameters(False)
        return obstacle([each for each in own if not (each.is_cpu and each.dtype in _HALVES)])


def _version() -> str:
    return str(getattr(sys.modules.get("transformers"), "__version__", "?"))


def _unknown() -> str:
    return (
        f"its code in transformers {_version()} is not a version that mklpack knows. "
        f"Use transformers {TESTED} unpatched, or a newer mklpack"
    )


class MixerSwap(_KnownCode):
    """Its projections are modules of their own, which have their own swaps and precisions."""

    warns = True
    known: ClassVar[dict[str | None, Callable[[Any, Tensor, mixers.Context], Any]]] = {
        "9c1de20a864c": mixers.mamba,
        "cf1cd0d0689c": mixers.normalised_mamba,
        "655fee792124": mixers.zamba,
        "0b092b1c2703": mixers.mamba2,  # also Bamba, Granite, Nemotron-H and Zamba2
        "83de64653437": mixers.scaled_mamba2,
    }

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return "A_log" in module._parameters.keys() | getattr(module, "parametrizations", {}).keys() and (
            _maker_of(module) is not None
        )

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Any:
        if cache is None:
            cache = kwargs.pop("cache_params", None)  # its former name, which transformers still takes
        arguments = hidden_states, cache, attention_mask, kwargs
        return self.traced(*arguments) if is_dynamo_compiling() else self.call(*arguments)

    def plain(self, hidden: Tensor, cache: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
        module = self.module()
        return type(module).forward(module, hidden, cache, mask, **kwargs)

    def obstacle(self, module: nn.Module, arguments: Sequence[Any] = ()) -> str | None:
        reason = super().obstacle(module, arguments)
        # Autocast only narrows the projections, whose results the scans take as they come.
        return None if reason and "autocast" in reason else reason

    def compute(self, module: Any, hidden: Tensor, cache: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
        if not self._helpers.items() <= self._file.items():
            self._read_code()
        if reason := self._why_not(module, hidden, cache, kwargs):
            raise Unfit(reason)
        return self._mix(module, hidden, cache, mask, kwargs)

    def traced(self, hidden: Tensor, cache: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
        """The compiler would unroll the steps of transformers' scan. An exported program needs no mklpack."""
        module = self.module()
        if self.removed or _internals.is_exporting() or self._why_not(module, hidden, cache, kwargs):
            return self.plain(hidden, cache, mask, kwargs)
        return self._mix(module, hidden, cache, mask, kwargs)

    def _mix(self, module: Any, hidden: Tensor, cache: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
        seq_idx = kwargs.get("seq_idx")
        return self.form(
            module, hidden, mixers.Context(cache, mask, None if seq_idx is None else seq_idx.long())
        )

    def _why_not(self, module: Any, hidden: Tensor, cache: Any, kwargs: dict[str, Any]) -> str | None:
        if self.form is None:
            return _unknown()
        if not hidden.is_cpu:
            return f"it has a tensor on {hidden.device}, not on the CPU"
        if "_hf_hook" in module.conv1d.__dict__:
            return "its weights are offloaded. Load the model without a device_map"
        if kwargs.get("cu_seqlens") is not None or (cache is not None and kwargs.get("seq_idx") is not None):
            return "it was given packed sequences by cu_seqlens, or with a cache. Give only seq_idx"
        return None


class _NormSwap(_KnownCode):
    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        maker = _maker_of(module)
        return maker is not None and "RMSNorm" in maker.__name__ and cls.form_of(module) is not None

    def compute(self, module: Any, x: Tensor, gate: Tensor | None = None) -> Any:
        weight = module.weight
        # The families differ in the dtype that they give to a mixture.
        if self.form is None or not x.is_cpu or x.dtype != weight.dtype or x.shape[-1:] != weight.shape:
            raise Unfit
        if gate is not None and gate.shape != x.shape:
            raise Unfit
        group_size, norm_before_gate = self.form(module)
        return _operators.gated_norm(
            (x, weight, gate), group_size, module.variance_epsilon, norm_before_gate
        )[0]


def _whole(norm: Any) -> tuple[int, bool]:
    """Each form of a norm gives its group's size, and whether it comes before the gate."""
    return norm.weight.shape[0], False


def _grouped(norm: Any) -> tuple[int, bool]:
    return norm.group_size, False


def _falcon_h1(norm: Any) -> tuple[int, bool]:
    return norm.weight.shape[0] // norm.n_groups, norm.norm_before_gate


class RMSNormSwap(_NormSwap):
    known: ClassVar[dict[str | None, Any]] = {"776875eafaac": _whole, "3c2fa962d561": _whole}

    def forward(self, hidden_states: Tensor) -> Any:
        return self.traced(hidden_states) if is_dynamo_compiling() else self.call(hidden_states)


class GatedRMSNormSwap(_NormSwap):
    known: ClassVar[dict[str | None, Any]] = {"5094dc17388f": _grouped, "dce368e1adc7": _falcon_h1}

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
        return self.traced(hidden_states, gate) if is_dynamo_compiling() else self.call(hidden_states, gate)
