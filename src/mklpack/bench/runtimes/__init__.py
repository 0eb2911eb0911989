"""One adapter for each runtime. Only a worker process imports those of the peers.

An adapter has `VERSION`, `set_threads(count)`, and `prepare(case, data, entrant, threads)`, which loads,
packs and compiles, and returns a `Call`. The arrays in `data` are the adapter's own.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple


class Call(NamedTuple):
    # What is timed.
    run: Callable[[], Any]
    # From what `run` returned to what is checked: "y", "dx", and each weight's gradient under its name.
    answer: Callable[[Any], dict[str, Any]] = lambda y: {"y": y}
    # Entered once around many calls.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
