"""Packs that follow the tensors that they were made from.

Each call looks at a tensor's address, shape and version. But PyTorch counts no change that is made through
`.data`, NumPy or another process, nor any to a tensor from inference mode, so values are compared too. To
compare them all would take as long as a short call. Such a call compares a sample, which shows a change to a
whole tensor, unless there is a reason to suspect a smaller one:

- the pack is new, or a backward pass has come through it;
- somebody has asked the module for its weights;
- and for as long as it lives, they have made an alias of one.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from threading import RLock
from typing import Any

from torch import Tensor, nn

from ..._base import system
from ..._bindings.torch.door import PackCheck, PackEntry
from .. import _internals
from .._tensors import storage_of

_SUSPECT_CALLS = 3  # after a pack is made, or its weights are asked for
_SUSPECT_CALLS_AFTER_BACKWARD = 256  # unless they find a change
# A model's own code may ask for a weight in every call. So beyond an allowance, in lines or else in whole
# comparisons, each of those has to be earned by so many calls.
_ALLOWED_LINES, _LEAST_ALLOWED, _CALLS_TO_EARN_ONE = 1 << 20, 3 * _SUSPECT_CALLS, 256

_forks = 0  # between the first process and this one


def _count_fork() -> None:
    global _forks
    _forks += 1


system.at_fork(after_in_child=_count_fork)


class PackCache(PackCheck):
    """Holds one pack for any number of threads, and makes it again when its sources change."""

    def __init__(self) -> None:
        self._drops = 0
        self._earned_at = 0  # the count of calls by which all its comparisons will have been earned
        self._locks: dict[int, Any] = {}  # by `_forks`: a thread that held one at a fork is not in the child

    def renew(self, sources: list[Tensor], key: Any, make: Callable[[list[Tensor], Any], Any]) -> Any:
        with self._locks.setdefault(_forks, RLock()):
            drops, new = self._drops, PackEntry(sources, key)
            if not _take_over(new, self.entry):
                self.entry = None  # or the old pack would live on beside the new one
                self.suspect_calls, self._earned_at = _SUSPECT_CALLS, 0
                new.pack = make(sources, key)
                if not new.is_current(sources):  # it changed meanwhile, so only this call may use it
                    return new.pack
            if drops == self._drops:
                self.entry = new
            return new.pack

    def drop(self) -> None:
        """Forget the pack, and any that is being made."""
        self.entry = None
        self._drops += 1

    def expect_change(self) -> None:
        """For a backward pass. An optimiser may change a few values, and not count it."""
        self.suspect_calls = _SUSPECT_CALLS_AFTER_BACKWARD

    def suspect_change(self) -> None:
        """For when the weights have been asked for."""
        entry, more = self.entry, _SUSPECT_CALLS - self.suspect_calls
        if entry is None or more <= 0:
            return
        unearned = max(self._earned_at - self.calls, 0) + more * _CALLS_TO_EARN_ONE
        if unearned <= _CALLS_TO_EARN_ONE * max(_ALLOWED_LINES // (entry.lines + 1), _LEAST_ALLOWED):
            self.suspect_calls, self._earned_at = _SUSPECT_CALLS, self.calls + unearned

    def stays_suspect(self, sources: list[Tensor]) -> bool:
        return have_new_aliases(sources)


def _take_over(new: PackEntry, old: PackEntry | None) -> bool:
    """Reuse a pack of the same values, as for a caller who has waited, or for a pruned weight."""
    if old is None or old.key != new.key:
        return False
    if [each.values for each in old.fingerprints] != [each.values for each in new.fingerprints]:
        return False
    new.pack = old.pack
    return True


# ---- Aliases. Those that a model had when it was accelerated or loaded belong to its making, and a state
# dict is seldom kept for writing to. To suspect either would slow a model for good.

_usual_holders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by storage
# The tensors that were made for state dicts, by storage and id. They may outlive their dicts in others.
_listed: weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[int, Tensor]] = (
    weakref.WeakKeyDictionary()
)
# Those to which other modules may have added since they were noted, as one with a tied weight does.
_unfinished: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_state_dict(state_dict: Any) -> None:
    """For when a frozen module has just added its weights."""
    if isinstance(state_dict, dict):
        _note_latest(reversed(state_dict.values()))
    if isinstance(state_dict, OrderedDict):  # as PyTorch makes it. A plain one has no weak references.
        _unfinished[id(state_dict)] = state_dict


def _note_latest(backwards: Iterable[Any]) -> None:
    """Go back through the values of a state dict, as far as one that has been noted."""
    for value in backwards:
        storage = storage_of(value) if type(value) is Tensor else None
        if storage is not None and storage in _usual_holders:
            listed = _listed.setdefault(storage, weakref.WeakValueDictionary())
            if id(value) in listed:
                return
            listed[id(value)] = value


def have_new_aliases(weights: Iterable[Any]) -> bool:
    """Whether more tensors lie on the storage of any Parameter than did when this was first asked."""
    found = False
    for weight in weights:
        storage = storage_of(weight) if type(weight) is nn.Parameter else None
        if storage is not None:
            holders = _internals.count_holders(storage)
            usual = _usual_holders[storage] = min(holders, _usual_holders.get(storage, holders))
            found |= holders > usual and holders > usual + _count_listed(storage)
    return found


def _count_listed(storage: Any) -> int:
    with contextlib.suppress(KeyError):  # another thread took the last
        while _unfinished:
            _note_latest(reversed(list(_unfinished.popitem()[1].values())))
    references = _listed[storage].valuerefs() if storage in _listed else []
    return sum(storage_of(reference()) is storage for reference in references)
