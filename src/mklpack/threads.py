"""How many threads a call may use."""

import os

from . import checks
from ._core import team


def set_num_threads(n: int) -> None:
    """Sets the most threads that one call uses, for the whole process. Small calls use fewer."""
    team.set_count(checks.integer("n", n, 1, 2**31 - 1))


def get_num_threads() -> int:
    """The most threads that one call uses."""
    return team.get_count()


team.set_count(len(os.sched_getaffinity(0)))
