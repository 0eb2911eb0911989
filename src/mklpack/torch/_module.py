"""How a module gets another `forward` and keeps its class, through copies, pickles and TorchScript.

Much of PyTorch's world looks for `type(module) is nn.LSTM`, so the class stays, and a few methods are
shadowed by attributes of the module itself. Those are not bound anew for a copy, as methods are, so copying
is one of the things that they take over.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from .._bindings.torch.door import fingerprint
from . import _private
from ._call import Unfit
from ._design import pack, precision_obstacle

ATTRIBUTE = "_mklpack"
NOT_ITS_OWN = "its weights are computed for each call, or are not those that it had at `accelerate`"
# Every attribute that `Swap.install` may set.
_SHADOWS = (
    *(ATTRIBUTE, "forward", "__reduce_ex__", "__prepare_scriptable__"),
    *(_private.REPLICATOR, *_private.WEIGHT_SETTERS),
)

# By a parameter's id, the frozen modules that own it. They keep both the parameter and the set alive.
_owners: weakref.WeakValueDictionary[int, weakref.WeakSet[Swap]] = weakref.WeakValueDictionary()


def name_of(module: nn.Module) -> str:
    return f"{getattr(module, 'original_name', type(module).__name__)}({module.extra_repr()})"


class Swap:
    """What stands in for one module's `forward`. Each kind of module has a subclass."""

    classes: tuple[type[nn.Module], ...] = ()

    def __init__(self, module: nn.Module, frozen: bool, precision: str | None) -> None:
        self.frozen, self.precision = frozen, precision
        self.warned = False
        self.trained = False  # whether a backward pass may have reached its weights since `refresh`
        # Weak, or the weights of a model that is let go would wait for the garbage collector.
        self.module: Callable[[], Any] = weakref.ref(module, self._outlive)
        self._attributes = vars(module)
        self._class = type(module)
        self._own: dict[int, nn.Parameter] = {}  # by id: those that a frozen module may pack
        self._sharers: list[weakref.WeakSet[Swap]] = []  # the owners of each
        self.drop_pack()

    def __reduce__(self) -> tuple[Any, ...]:
        return swap_for, (self.module(), self.frozen, self.precision)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        """Put the attributes in place. A `forward` that is already there wraps ours."""
        self._attributes, self._class = vars(self.module()), type(self.module())
        shadows = {
            "__reduce_ex__": partial(Swap._reduce, self),
            "__prepare_scriptable__": partial(Swap._scriptable, self),
            _private.REPLICATOR: partial(Swap._replicate, self),
        }
        if self.frozen:
            shadows |= {name: partial(Swap._set_weights, self, name) for name in _private.WEIGHT_SETTERS}
        self._attributes.update(shadows, **{ATTRIBUTE: self})
        # Of all that can be called, PyTorch's compilers and exporters understand a partial best.
        self._attributes.setdefault("forward", partial(type(self).forward, self))
        self.refresh()

    def remove(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Take ours out of a module's attributes, and return them. Any other name is the user's."""
        for name in _SHADOWS:
            value = attributes.get(name)
            if value is self or (type(value) is partial and value.args and value.args[0] is self):
                del attributes[name]
        return attributes

    def refresh(self) -> None:
        """Take the module's present parameters for its own, and have all their owners pack again."""
        for owners in self._sharers:
            owners.discard(self)
        self._own = {id(each): each for each in self.module().parameters(recurse=False) if self.frozen}
        self._sharers = [_owners.setdefault(number, weakref.WeakSet()) for number in self._own]
        for owners in self._sharers:
            owners.add(self)
        for swap in self.with_sharers():
            swap.drop_pack()
            swap.trained = False

    def with_sharers(self) -> set[Swap]:
        return {self}.union(*self._sharers)

    def drop_pack(self) -> None:
        # A fingerprint, the pack, and the memory that it came from, so that no new weight gets that address.
        self._packed: tuple[object, Any, object] = None, None, None

    def admit(self, module: nn.Module) -> None:
        """Raise Unfit if PyTorch has to make this call, whatever its tensors."""
        if reason := _private.observer():
            raise Unfit(reason)
        if _private.intercepted():
            raise Unfit("it runs under a TorchFunctionMode")
        if type(module) is not self._class:  # as parametrizations and sharding arrange
            if type(module).forward is not self._class.forward:
                raise Unfit("it has its own forward")
            self._class = type(module)

    def packed(self, weights: list[Any], design: str | None, count_edits: Any) -> Any:
        """The weights of a stack or a Linear, packed; or None if they are not the module's own.

        They are packed again if one has moved, if `design` is another, or if `count_edits` sees a change.
        """
        source = fingerprint(weights, count_edits), design
        packed_from, packed, _ = self._packed
        if source == packed_from:
            return packed
        if not all(id(weight) in self._own for weight in weights):
            self.warn_of_precision(NOT_ITS_OWN)
            return None
        obstacle = self.precision and precision_obstacle(weights, self.precision)
        if obstacle:
            self.warn_of_precision(obstacle)
        packed = pack(design, weights, None if obstacle else self.precision)
        self._packed = source, packed, [weight.untyped_storage() for weight in weights]
        return packed

    def plain(self, input: Any, hx: Any = None) -> Any:
        """The module's own `forward`."""
        module = self.module()
        return type(module).forward(module, input, *(() if hx is None else (hx,)))

    def leave(self, reason: str, *arguments: Any) -> Any:
        """Let PyTorch make a call, or raise its usual error for it."""
        result = self.plain(*arguments)
        if reason:
            self.warn(f"leaves {name_of(self.module())} to PyTorch: {reason}")
        return result

    def warn(self, message: str) -> None:
        """Only once for a module."""
        if not self.warned:
            self.warned = True
            warnings.warn(f"mklpack {message}", stacklevel=2)

    def warn_of_precision(self, reason: str) -> None:
        if self.precision:
            self.warn(f"runs {name_of(self.module())} in full precision, not {self.precision}: {reason}")

    def _outlive(self, _: object) -> None:
        """The module is gone, but somebody may hold its `forward`. If nobody does, all is freed at once."""
        heir = object.__new__(self._class)
        vars(heir).update(self.remove(self._attributes))
        self.module = lambda: heir

    def _set_weights(self, name: str, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        try:
            return getattr(type(module), name)(module, *args, **kwargs)
        finally:
            self.refresh()

    def _reduce(self, protocol: int) -> tuple[Any, ...]:
        module = self.module()
        return _blank, (type(module),), self.remove(dict(module.__getstate__())) | {ATTRIBUTE: self}

    def _replicate(self) -> Any:
        module = self.module()
        replica = getattr(type(module), _private.REPLICATOR)(module)
        self.remove(vars(replica))
        type(self)(replica, self.frozen, self.precision).install()
        return replica

    def _scriptable(self) -> Any:
        """A plain module on the same parameters, which `torch.jit.script` puts in this one's place."""
        module = self.module()
        plain = object.__new__(type(module))
        vars(plain).update(self.remove(dict(vars(module))))
        message = f"mklpack leaves {name_of(module)} to PyTorch: TorchScript cannot call mklpack"
        warnings.warn(message, stacklevel=2)
        return plain


def kind_of_swap(module: nn.Module) -> type[Swap] | None:
    kinds = [kind for base in Swap.__subclasses__() for kind in (base, *base.__subclasses__())]
    return next((kind for kind in kinds if isinstance(module, kind.classes)), None)


# Pickles of accelerated models name the next two functions, which may not move.


def swap_for(module: nn.Module, frozen: bool, precision: str | None) -> Swap:
    kind = kind_of_swap(module)
    assert kind is not None
    return kind(module, frozen, precision)


def _blank(cls: type[nn.Module]) -> nn.Module:
    """An empty module, which becomes an accelerated one when it is given its state."""
    module = object.__new__(cls)
    vars(module)["__setstate__"] = partial(_restore, module)
    return module


def _restore(module: Any, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    swap = state.get(ATTRIBUTE) or state["_mklpack_cache"]  # the second is from version 0.1
    module.__setstate__({name: value for name, value in state.items() if not name.startswith(ATTRIBUTE)})
    if not isinstance(swap, Swap) or swap.module() is not module:  # a shallow copy has the original's
        swap = swap_for(module, swap.frozen, swap.precision)
    swap.install()
