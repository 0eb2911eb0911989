"""The lifetime of an object that owns packed weights, and what a copy of one takes along."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MemberDescriptorType
from typing import Any, Generic, TypeVar

Held = TypeVar("Held")
Self = TypeVar("Self", bound="Closeable[Any]")


class Closeable(Generic[Held]):
    """Holds one immutable set of weights at a time.

    A call reads the reference once and computes on that, so replacing or dropping it never disturbs a running
    call, and the memory goes when its last user does.
    """

    _weights: Held | None = None
    _closed = False
    _internal = frozenset({"_weights", "_closed", "_internal"})  # the attributes that are not a user's

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Notes the attributes that are set meanwhile as internal: a copy makes its own."""
        before = set(vars(self))
        yield
        self._internal = self._internal | (set(vars(self)) - before)

    def _user_attributes(self) -> dict[str, Any]:
        """What a subclass or a caller has put on this object, in its dict or in slots."""
        attributes = {name: value for name, value in vars(self).items() if name not in self._internal}
        for cls in type(self).__mro__:
            for name, slot in vars(cls).items():
                if isinstance(slot, MemberDescriptorType):
                    with suppress(AttributeError):  # an empty slot
                        attributes[name] = slot.__get__(self)
        return attributes

    def _set_user_attributes(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            if isinstance(slot := getattr(type(self), name, None), MemberDescriptorType):
                slot.__set__(self, value)
            else:
                vars(self)[name] = value

    def _require_new(self) -> None:
        """A second __init__ would give new sizes to calls, streams and tapes that hold the old weights."""
        if self._weights is not None or self._closed:
            raise RuntimeError(f"this {type(self).__name__} is already initialised")

    def _current(self) -> Held:
        weights = self._weights
        if weights is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        return weights

    def _replace(self, weights: Held) -> None:
        # No lock, which a fork could leave held: close sets its flag first, so a racing store is undone.
        self._current()
        self._weights = weights
        if self._closed:
            self._weights = None

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._weights is None

    def close(self) -> None:
        """Free the weights without waiting for garbage collection, as leaving a `with` block does.

        A running call is not disturbed. Later use raises `ValueError`, and closing again does nothing.
        """
        self._closed = True
        self._weights = None

    def __enter__(self: Self) -> Self:
        self._current()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
