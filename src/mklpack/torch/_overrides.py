"""How a module gets another `forward` and keeps its class, through copies, pickles and TorchScript.

Much of PyTorch's world looks for `type(module) is nn.LSTM`, so the class stays, and a few methods are
overridden by attributes of the module itself. Unlike methods, those are not bound anew for a copy. So they
take over the usual ways of copying, and hide from whoever copies the module's `__dict__` by hand.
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
from torch.compiler import is_dynamo_compiling

from . import _internals, _pickles

ATTRIBUTE = "_mklpack"


class Attributes(dict[str, Any]):
    """A module's `__dict__`. An override can be looked up in it, but is neither listed nor copied."""

    __slots__ = ()

    def copy(self) -> dict[str, Any]:
        return {name: value for name, value in super().items() if not _is_override(name, value)}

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
        override: Any = self.get(ATTRIBUTE)
        other = override and memo.get(id(override.module()))
        if other is None or vars(other):
            return copy.deepcopy(self.copy(), memo)
        state = copy.deepcopy(self.copy(), memo)  # first, as it may give the other a new `__dict__`
        vars(other).update(state)
        copy.deepcopy(override, memo).install()
        return attributes_of(other)


class AttentiveAttributes(Attributes):
    """Tells the override when the module is asked for a weight, which `nn.Module.__getattr__` seeks here."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        if name == "_parameters" and not is_dynamo_compiling() and (override := self.get(ATTRIBUTE)):
            override.weights_were_asked_for()
        return dict.__getitem__(self, name)


class HiddenCall:
    """What stands around a module's whole call for a time. It is hidden as an override is."""


def _is_override(name: str, value: Any) -> bool:
    """Under any other name, a `forward` of ours is one that the user has put aside."""
    owner = value.__self__ if type(value) is MethodType else value
    owner = value.args[0] if type(value) is partial and value.args else owner
    if name == _internals.CALL_INSTEAD:
        return isinstance(owner, HiddenCall)
    return isinstance(owner, Override) and name in (ATTRIBUTE, owner.entry, *_METHODS, *_LISTERS)


def attributes_of(module: nn.Module) -> Attributes:
    if not isinstance(vars(module), Attributes):
        object.__setattr__(module, "__dict__", Attributes(vars(module)))
    return vars(module)  # type: ignore[return-value]


def make_ordinary(module: nn.Module) -> None:
    """Give a module that has no more overrides an ordinary `__dict__`, if it lacks one."""
    if isinstance(vars(module), Attributes):
        object.__setattr__(module, "__dict__", vars(module).copy())


def copies_itself(module: nn.Module, *more_ways: str) -> bool:
    """Whether its class has a way of copying of its own, which an override would pass by."""
    ways = "__reduce__", "__reduce_ex__", *more_ways
    return any(name in vars(cls) for cls in type(module).__mro__[:-1] for name in ways)


class Override:
    """What stands in for one method of one module. When it is made, the module may still be empty."""

    entry: str = "forward"  # that method
    settings: ClassVar[tuple[str, ...]] = ()  # the attributes that copies and pickles keep

    def __init__(self, module: nn.Module) -> None:
        # Weak, or the weights of a model that is let go would wait for the garbage collector.
        self.module: Callable[[], Any] = weakref.ref(module, self._outlive)
        self._attributes = attributes_of(module)
        self._class = type(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return *_pickles.reduced(type(self), self.module()), self._settings()

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.settings}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def label(self) -> str:
        """What `print(model)` adds to the module's line."""
        raise NotImplementedError

    def weights_were_set(self) -> None:
        """Called after `to` and `load_state_dict`."""

    def is_attentive(self) -> bool:
        """Whether it wants the next, which slows each look at a weight."""
        return False

    def weights_were_asked_for(self, state_dict: Any = None) -> None:
        """Called when they are read as attributes, listed, or put into this state dict."""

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
        return not (is_usual or _is_override(name, method))

    def install(self) -> None:
        """Put the overrides in place. Any other method that is already there wraps ours."""
        module = self.module()
        self._attributes, self._class = attributes_of(module), type(module)
        self._attributes[ATTRIBUTE] = self
        self._attributes.__class__ = AttentiveAttributes if self.is_attentive() else Attributes
        # torch.compile takes like modules for one only if their `forward` is a method.
        overrides: dict[str, Any] = {self.entry: MethodType(_rebindable(type(self).forward), self)}
        methods = _METHODS | _LISTERS if self.is_attentive() else _METHODS
        overrides |= {name: partial(function, self) for name, function in methods.items()}
        if not hasattr(type(module), "__deepcopy__"):  # a wrapper that passes attributes on would offer it
            del overrides["__deepcopy__"]
        for name, override in overrides.items():
            if not self.is_replaced(module, name):
                self._attributes[name] = override

    def remove(self) -> None:
        """Take the overrides away."""
        for name, value in list(dict.items(self._attributes)):
            if _is_override(name, value):
                del self._attributes[name]

    def install_twin(self, module: nn.Module) -> None:
        """Give a copy of the module an override like this one."""
        twin = type(self)(module)
        vars(twin).update(self._settings())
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
        return forward(owner if isinstance(owner, Override) else owner._mklpack, *args, **kwargs)

    # These two are quicker.
    def of_input(owner: Any, /, input: Any) -> Any:
        return forward(owner if isinstance(owner, Override) else owner._mklpack, input)

    def of_input_and_state(owner: Any, /, input: Any, hx: Any = None) -> Any:
        return forward(owner if isinstance(owner, Override) else owner._mklpack, input, hx)

    forms: dict[str, Any] = {"self input": of_input, "self input hx": of_input_and_state}
    return wraps(forward)(forms.get(" ".join(inspect.signature(forward).parameters), method))


# ---- The other methods that are overridden


def _extra_repr(override: Override) -> str:
    module = override.module()
    return ", ".join(filter(None, [type(module).extra_repr(module), override.label()]))


def _set_weights(name: str) -> Callable[..., Any]:
    def method(override: Override, *args: Any, **kwargs: Any) -> Any:
        module = override.module()
        try:
            return getattr(type(module), name)(module, *args, **kwargs)
        finally:
            override.weights_were_set()

    return method


def _list_modules(override: Override, *args: Any, **kwargs: Any) -> Any:
    module = override.module()
    if not is_dynamo_compiling():
        override.weights_were_asked_for()
    return type(module).named_modules(module, *args, **kwargs)


def _list_weights(override: Override, *args: Any, **kwargs: Any) -> Any:
    module = override.module()
    state_dict = type(module).state_dict(module, *args, **kwargs)
    if not is_dynamo_compiling():
        override.weights_were_asked_for(state_dict)
    return state_dict


def _reduce(override: Override, protocol: int) -> tuple[Any, ...]:
    module = override.module()
    state = module.__getstate__()
    return *_pickles.reduced(blank, type(module)), (
        state.copy() if isinstance(state, Attributes) else state,
        override,
    )


def _deepcopy(override: Override, memo: dict[int, Any]) -> Any:
    module = override.module()
    if not hasattr(type(module), "__deepcopy__"):  # it has lost its last parametrization
        del vars(module)["__deepcopy__"]
        return copy.deepcopy(module, memo)
    other = memo[id(module)] = type(module).__deepcopy__(module, memo)
    copy.deepcopy(override, memo).install()
    return other


def _replicate(override: Override) -> Any:
    module = override.module()
    replica = getattr(type(module), _internals.REPLICATOR)(module)
    override.install_twin(replica)
    return replica


def _scriptable(override: Override) -> Any:
    """A plain module on the same parameters, which `torch.jit.script` puts in this one's place."""
    module = override.module()
    plain = object.__new__(type(module))
    vars(plain).update(vars(module).copy())
    override.was_scripted()
    return plain


_METHODS: dict[str, Callable[..., Any]] = {
    "extra_repr": _extra_repr,
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deepcopy,
    "__prepare_scriptable__": _scriptable,
    _internals.REPLICATOR: _replicate,
    **{name: _set_weights(name) for name in _internals.WEIGHT_SETTERS},
}
_LISTERS: dict[str, Callable[..., Any]] = {
    "named_modules": _list_modules,  # which is how `parameters` reaches each module
    "state_dict": _list_weights,
}


def blank(cls: type[nn.Module]) -> Any:
    """An empty module, which becomes an accelerated one when it is given its state."""
    module = object.__new__(cls)
    vars(module)["__setstate__"] = partial(fill, module)
    return module


def fill(module: Any, state_and_override: tuple[Any, Override]) -> None:
    state, override = state_and_override
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    if override.module() is module:
        override.install()
    else:  # a shallow copy is given the original's
        override.install_twin(module)


_pickles.MAKERS["module"] = blank
