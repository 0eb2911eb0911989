"""How a module gets another `forward` and keeps its class, through copies, pickles and TorchScript.

Much of PyTorch's world looks for `type(module) is nn.LSTM`, so the class stays, and a few methods are
shadowed by attributes of the module itself. Unlike methods, those are not bound anew for a copy. So they take
over the usual ways of copying, and hide from whoever copies the module's `__dict__` by hand.
"""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from types import MethodType
from typing import Any, ClassVar

from torch import nn

from . import _internals

ATTRIBUTE = "_mklpack"


class Attributes(dict[str, Any]):
    """A module's `__dict__`. A shadow can be looked up in it, but is neither listed nor copied."""

    __slots__ = ()

    def copy(self) -> dict[str, Any]:
        return {name: value for name, value in super().items() if not _is_shadow(name, value)}

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """A parametrized module copies itself by way of this, and its copy stays accelerated."""
        shadow: Any = self.get(ATTRIBUTE)
        other = shadow and memo.get(id(shadow.module()))
        if other is None or vars(other):
            return copy.deepcopy(self.copy(), memo)
        state = copy.deepcopy(self.copy(), memo)
        vars(other).update(state)
        copy.deepcopy(shadow, memo).install()
        return attributes_of(other)


class HiddenCall:
    """What stands around a module's whole call for a time. It is hidden as a shadow is."""


def _is_shadow(name: str, value: Any) -> bool:
    """Under any other name, a `forward` of ours is one that the user has put aside."""
    owner = value.__self__ if type(value) is MethodType else value
    owner = value.args[0] if type(value) is partial and value.args else owner
    if name == _internals.CALL_INSTEAD:
        return isinstance(owner, HiddenCall)
    return isinstance(owner, Shadow) and name in (ATTRIBUTE, owner.entry, *_METHODS)


def attributes_of(module: nn.Module) -> Attributes:
    if type(vars(module)) is not Attributes:
        object.__setattr__(module, "__dict__", Attributes(vars(module)))
    return vars(module)  # type: ignore[return-value]


def make_ordinary(module: nn.Module) -> None:
    """Give a module that has no more shadows an ordinary `__dict__`."""
    object.__setattr__(module, "__dict__", vars(module).copy())


class Shadow:
    """What stands in for one method of one module. When it is made, the module may still be empty."""

    entry: str = "forward"  # that method
    settings: ClassVar[tuple[str, ...]] = ()  # the attributes that copies and pickles keep

    def __init__(self, module: nn.Module) -> None:
        # Weak, or the weights of a model that is let go would wait for the garbage collector.
        self.module: Callable[[], Any] = weakref.ref(module, self._outlive)
        self._attributes = attributes_of(module)
        self._class = type(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(),), {name: getattr(self, name) for name in self.settings}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def label(self) -> str:
        """What `print(model)` adds to the module's line."""
        raise NotImplementedError

    def weights_were_set(self) -> None:
        """Called after `to` and `load_state_dict`."""

    def was_scripted(self) -> None:
        """Called when TorchScript takes a plain module in this one's place."""

    @classmethod
    def is_replaced(cls, module: nn.Module, name: str) -> bool:
        """Whether the user has given the module itself another method of this name."""
        if name not in vars(module):
            return False
        method = vars(module)[name]
        # Removing a wrapper leaves the class's own method there, bound to the module.
        is_usual = getattr(method, "__self__", None) is module and (
            getattr(method, "__func__", None) is getattr(type(module), name, None)
        )
        return not (is_usual or _is_shadow(name, method))

    def install(self) -> None:
        """Put the shadows in place. Any other method that is already there wraps ours."""
        module = self.module()
        self._attributes, self._class = attributes_of(module), type(module)
        self._attributes[ATTRIBUTE] = self
        # torch.compile takes like modules for one only if their `forward` is a method.
        shadows: dict[str, Any] = {self.entry: MethodType(_rebindable(type(self).forward), self)}
        shadows |= {name: partial(function, self) for name, function in _METHODS.items()}
        if not hasattr(type(module), "__deepcopy__"):  # a wrapper that passes attributes on would offer it
            del shadows["__deepcopy__"]
        for name, shadow in shadows.items():
            if not self.is_replaced(module, name):
                self._attributes[name] = shadow

    def remove(self) -> None:
        """Take the shadows away."""
        for name, value in list(dict.items(self._attributes)):
            if _is_shadow(name, value):
                del self._attributes[name]

    def install_twin(self, module: nn.Module) -> None:
        """Give a copy of the module a shadow like this one."""
        twin = type(self)(module)
        vars(twin).update({name: getattr(self, name) for name in self.settings})
        twin.install()

    def _outlive(self, _: object) -> None:
        """The module is gone, but somebody may hold its `forward`. If nobody does, all is freed at once."""
        self.remove()
        heir = object.__new__(self._class)
        vars(heir).update(self._attributes)
        self.module = lambda: heir


@cache
def _rebindable(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Libraries take the function out of `module.forward`, wrap it, and bind that to the module."""

    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward(owner if isinstance(owner, Shadow) else owner._mklpack, *args, **kwargs)

    # These two are quicker.
    def of_input(owner: Any, /, input: Any) -> Any:
        return forward(owner if isinstance(owner, Shadow) else owner._mklpack, input)

    def of_input_and_state(owner: Any, /, input: Any, hx: Any = None) -> Any:
        return forward(owner if isinstance(owner, Shadow) else owner._mklpack, input, hx)

    forms: dict[str, Any] = {"self input": of_input, "self input hx": of_input_and_state}
    return wraps(forward)(forms.get(" ".join(inspect.signature(forward).parameters), method))


# ---- The other methods that are shadowed


def _extra_repr(shadow: Shadow) -> str:
    module = shadow.module()
    return ", ".join(filter(None, [type(module).extra_repr(module), shadow.label()]))


def _set_weights(name: str) -> Callable[..., Any]:
    def method(shadow: Shadow, *args: Any, **kwargs: Any) -> Any:
        module = shadow.module()
        try:
            return getattr(type(module), name)(module, *args, **kwargs)
        finally:
            shadow.weights_were_set()

    return method


def _reduce(shadow: Shadow, protocol: int) -> tuple[Any, ...]:
    module = shadow.module()
    state = module.__getstate__()
    return blank, (type(module),), (state.copy() if type(state) is Attributes else state, shadow)


def _deepcopy(shadow: Shadow, memo: dict[int, Any]) -> Any:
    module = shadow.module()
    if not hasattr(type(module), "__deepcopy__"):  # it has lost its last parametrization
        del vars(module)["__deepcopy__"]
        return copy.deepcopy(module, memo)
    other = memo[id(module)] = type(module).__deepcopy__(module, memo)
    copy.deepcopy(shadow, memo).install()
    return other


def _replicate(shadow: Shadow) -> Any:
    module = shadow.module()
    replica = getattr(type(module), _internals.REPLICATOR)(module)
    shadow.install_twin(replica)
    return replica


def _scriptable(shadow: Shadow) -> Any:
    """A plain module on the same parameters, which `torch.jit.script` puts in this one's place."""
    module = shadow.module()
    plain = object.__new__(type(module))
    vars(plain).update(vars(module).copy())
    shadow.was_scripted()
    return plain


_METHODS: dict[str, Callable[..., Any]] = {
    "extra_repr": _extra_repr,
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deepcopy,
    "__prepare_scriptable__": _scriptable,
    _internals.REPLICATOR: _replicate,
    **{name: _set_weights(name) for name in _internals.WEIGHT_SETTERS},
}


def blank(cls: type[nn.Module]) -> Any:
    """An empty module, which becomes an accelerated one when it is given its state. Pickles name this."""
    module = object.__new__(cls)
    vars(module)["__setstate__"] = partial(fill, module)
    return module


def fill(module: Any, state_and_shadow: tuple[Any, Shadow]) -> None:
    state, shadow = state_and_shadow
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    if shadow.module() is module:
        shadow.install()
    else:  # a shallow copy is given the original's
        shadow.install_twin(module)
