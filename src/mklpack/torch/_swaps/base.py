"""What every kind of accelerated module shares: the way of a call, its pack, and its warnings.

A kind is a subclass that names its `classes` and writes `compute`, and is listed in _kinds.py. A call that
the engine cannot take, a wrong one included, is left to PyTorch.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._bindings.numpy import engine
from ..._bindings.torch.door import call_swap, compute_or_leave, is_usual_call, obstacle, packed_for_swap
from .. import _internals
from .._dataflow import first_call
from .._overrides import ATTRIBUTE, Override
from . import compiled
from .packs import PackCache, have_new_aliases, note_state_dict
from .reasons import NOT_IN_TORCHSCRIPT, UNUSUAL, name_of, own_method

FULL = "float32"  # the engine's name for full precision, which is float64 in such a module


class Pack(NamedTuple):
    """Weights in the engine's form, the precision that they got, and the reason if it is wider than asked."""

    weights: Any
    precision: str = FULL
    reason: str | None = None


class Swap(Override):
    """What stands in for one module's `forward`.

    `frozen`, `precision` and `raw_input` may be set at any time, and hold from the next call. After a call,
    `ran_in` is the engine's precision, or None if PyTorch made it; and `reason` says why it was left to
    PyTorch or kept wider than asked. Both are None before the first.
    """

    classes: ClassVar[tuple[type[nn.Module], ...]] = ()
    # The methods that `forward` calls, whose work `compute` takes over; and who must have written them all.
    relies_on: ClassVar[tuple[str, ...]] = ()
    makers: ClassVar[tuple[str, ...]] = ("torch.nn.modules.",)
    has_products: ClassVar[bool] = False  # only then does it take a precision
    # Whether to warn when it is left to PyTorch. The loss of a precision is warned of in any kind.
    warns: ClassVar[bool] = False
    is_layer: ClassVar[bool] = True  # and not a container, which `print(model)` does not mark

    probes = _internals.PROBES
    settings = "frozen", "precision", "raw_input", "minds_raw", "path", "removed", "spare_copies"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.frozen = False
        self.precision: str | None = None
        self.raw_input: bool | None = None  # whether its input is raw features; the first call finds out
        self.minds_raw = True  # unless the user has said that it is not
        self.path = ""  # in the model that was accelerated
        self.spare_copies = 1.0  # of its weights, that a convolution's pack may hold beyond the first
        self.removed = False  # for whoever still holds its `forward`
        self.ran_in: str | None = None
        self.reason: str | None = None
        self.warned: set[str] = set()  # what has been warned of. The modules of a model share it.
        self.packs = PackCache()
        self.folded_packs = PackCache()  # with the batch norm that follows it, for the calls that are joined
        self.caches = [self.packs, self.folded_packs]
        self.handle: Tensor | None = None  # what a compiled graph knows it by
        # The class's methods when they were last found in order: all by name, and the one that is replaced.
        self.methods: list[tuple[str, Any]] = [(self.entry, None)]
        self.original: Any = None

    # ---- What a kind writes

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return isinstance(module, cls.classes)

    @classmethod
    def refusal(cls, module: nn.Module) -> str | None:
        """Why a module of this kind cannot be swapped, and what to do about it; or None if it can."""
        for name in (cls.entry, *cls.relies_on):
            if cls.is_replaced(module, name) or not cls.is_original(getattr(type(module), name, None)):
                return own_method(name)
        return None

    def weights_obstacle(self) -> str | None:
        """Why the engine cannot take the module's parameters as they are now, if it cannot."""
        return obstacle([each for each in self.module().parameters(False) if type(each) is nn.Parameter])

    def forward(self, input: Any) -> Any:
        """It has the signature of the module's own, so that keywords work."""
        return self.traced(input) if is_dynamo_compiling() else self.call(input)

    def compute(self, module: Any, *arguments: Any) -> Any:
        """The engine's result, or that of `decline`. It raises Unfit only before it has changed anything."""
        raise NotImplementedError

    def pack(self, sources: list[Tensor], key: Any) -> Pack:
        """For `packed`: weights in `self.precision`, which never read `sources` again."""
        raise NotImplementedError

    def traced(self, *arguments: Any) -> Any:
        """The call under torch.compile, which fuses a float module well. compiled.py keeps a precision."""
        return self.plain(*arguments)

    # ---- The way of a call

    # (*arguments): `compute` in the usual case, and otherwise one of the next two. It is compiled.
    call = call_swap

    def call_with_care(self, *arguments: Any) -> Any:
        if self.removed:
            return self.plain(*arguments)
        if self.is_layer and (watch := first_call.current()):
            return watch.run_swap(self, arguments)
        module = self.module()
        reason = self.obstacle(module, arguments)
        if reason is None:
            return compute_or_leave(self, module, arguments)
        if reason is _internals.UNDER_OWN_MODE:
            return _internals.outside_own_mode(self.call, *arguments)
        return self.leave(reason, *arguments)

    def leave(self, reason: str, *arguments: Any) -> Any:
        """As `decline`, with a warning if there is a reason and the call turns out to be right."""
        result = self.decline(reason or UNUSUAL, *arguments)
        if reason:
            self.warn_left(reason)
        return result

    def obstacle(self, module: nn.Module, arguments: Sequence[Any] = ()) -> str | None:
        """Why PyTorch has to make a call now, whatever its shapes; or None."""
        if is_usual_call(module, self.methods, _internals.PROBES):
            return None
        return self.changed_method() or _internals.claim_on(module, arguments)

    def changed_method(self) -> str | None:
        """Classes get patched, and parametrizations and sharding give a module another."""
        module = self.module()
        cls = type(module)
        methods = [(name, getattr(cls, name, None)) for name in (self.entry, *self.relies_on)]
        for name, method in methods:
            if not self.is_original(method) or (name != self.entry and self.is_replaced(module, name)):
                return own_method(name)
        self.methods, self.original, self._class = methods, methods[0][1], cls
        return None

    def decline(self, reason: str, *arguments: Any) -> Any:
        """Let PyTorch make a call, or raise its usual error for it. There is no warning."""
        self.ran_in, self.reason = None, reason
        return self.plain(*arguments)

    def plain(self, *arguments: Any) -> Any:
        """The module's own `forward`."""
        module = self.module()
        if len(arguments) > 1 and arguments[-1] is None and self.entry == "forward":  # it was not given
            arguments = arguments[:-1]
        return getattr(type(module), self.entry)(module, *arguments)

    # (sources, rows, key=None, folded=False): the weights that `pack(sources, key)` gives, for the present
    # values of `sources`. `rows` is how many rows each weight meets in this call. `key` is all else that the
    # pack depends on, apart from `precision` and `raw_input`. `folded` says which of the two caches keeps it.
    packed = packed_for_swap

    def choose_precision(
        self, kind: str, dtype: torch.dtype, inputs: int, outputs: int, raw: bool | None = None, **more: Any
    ) -> tuple[str, str | None]:
        """For `pack`: what the engine's rule gives a product, and the reason if that is wider than asked."""
        if self.precision is None:
            return FULL, None
        if dtype != torch.float32:
            reason = f"its weights are {dtype}. Call float() on the model"
            self.warn(
                f"runs {name_of(self.module(), self.path)} in full precision, not {self.precision}", reason
            )
            return FULL, reason
        raw = self.raw_input is not False if raw is None else raw
        return engine.choose_precision(kind, self.precision, inputs, outputs, raw=raw, **more)

    def _make_pack(self, sources: list[Tensor], key: tuple[Any, ...]) -> Pack:
        with torch.no_grad():
            return self.pack(sources, key[0])

    # ---- Its life

    def install(self) -> None:
        super().install()
        self.changed_method()
        self._count_aliases()
        if self.has_products and self.handle is None:
            self.handle = compiled.handle_for(self)
        if self.precision and self.raw_input is None:
            first_call.arm(self.module())

    def weights_were_set(self) -> None:
        for cache in self.caches:
            cache.drop()
        self._count_aliases()

    def is_attentive(self) -> bool:
        return self.frozen and self.has_products

    def weights_were_asked_for(self, state_dict: Any = None) -> None:
        if state_dict is not None:
            note_state_dict(state_dict)
        for cache in self.caches:
            if cache.entry is not None:
                cache.suspect_change()

    def _count_aliases(self) -> None:
        """So that those which are made later will be known for new."""
        if self.is_attentive():
            have_new_aliases(self.module()._parameters.values())

    def was_scripted(self) -> None:
        self.warn_left(NOT_IN_TORCHSCRIPT)

    def label(self) -> str:
        if not self.is_layer:
            return ""
        if self.precision and self.ran_in not in (None, self.precision):
            return f"mklpack={'full precision' if self.ran_in == FULL else self.ran_in}, not {self.precision}"
        return f"mklpack={self.precision or ('frozen' if self.frozen and self.has_products else 'on')}"

    @classmethod
    def is_original(cls, method: Any) -> bool:
        """A wrapper may copy a function's name and module, but it has its own globals."""
        return method is None or getattr(method, "__globals__", {}).get("__name__", "").startswith(cls.makers)

    # ---- Warnings

    def warn_left(self, reason: str) -> None:
        if self.warns or self.precision:
            self.warn(f"leaves {name_of(self.module(), self.path)} to PyTorch", reason)

    def warn(self, what: str, reason: str) -> None:
        """Once for a module of a kind that `warns`. The others are many, and the first speaks for them."""
        subject = f"module {self.path}" if self.warns else reason
        if subject not in self.warned:
            self.warned.add(subject)
            warnings.warn(f"mklpack {what}: {reason}", stacklevel=2)


def installed_swap(module: nn.Module) -> Swap | None:
    """The swap that `accelerate` gave to a module, if any."""
    swap: Swap | None = vars(module).get(ATTRIBUTE)
    return swap


def swap_of(module: nn.Module) -> Swap | None:
    """The same, but only if the module's `forward` is that swap's, and nothing has wrapped or patched it."""
    attributes = module.__dict__
    swap: Swap | None = attributes.get(ATTRIBUTE)
    owner: object = swap and getattr(attributes.get(swap.entry), "__self__", None)
    if swap is None or owner != swap:
        return None
    return swap if is_usual_call(module, swap.methods, ()) or not swap.changed_method() else None
