"""How many threads a call may use."""

import os
from collections.abc import Iterator
from pathlib import Path

from .._core import team
from . import checks, thread_control


def set_num_threads(n: int) -> None:
    """Sets the most threads that one call uses, for the whole process. Small calls use fewer."""
    team.set_count(checks.integer("n", n, 1, 2**31 - 1))


def get_num_threads() -> int:
    """The most threads that one call uses.

    It starts as the least of the CPU affinity, the cgroup's CPU quota and OMP_NUM_THREADS.
    """
    return team.get_count()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quotas of this process's cgroups and of all above them, rounded up to whole processors."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, colon, group = line.partition(":")[2].partition(":")
        if "cpu" in controllers.split(","):  # version 1
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        elif colon and not controllers:  # version 2
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        else:
            continue
        # A container may be told its path on the host, and yet have its own group at the top of the mount.
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            words = [word for file in files for word in _text(mount / folder / file).split()]
            if len(words) == 2 and all(map(_is_count, words)):  # no quota is "max" or -1
                quota, period = map(int, words)
                yield -(-quota // period)


def _is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def _default_count(root: Path = Path("/")) -> int:
    limits = [len(os.sched_getaffinity(0)), *_quotas(root)]
    # A list has a count for each level of nesting. Like OpenMP, we ignore a value that makes no sense.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if _is_count(outermost):
        limits.append(int(outermost))
    return min(limits)


team.set_count(_default_count())
thread_control.install()
