"""How many threads a call may use."""

import os
from pathlib import Path

from .._bindings.numpy import engine
from . import checks, system, thread_control

was_set = False  # until then, calls from PyTorch use its count


def set_num_threads(n: int) -> None:
    """Set the most threads that one call may use, for the whole process and both backends.

    Calls from PyTorch follow `torch.set_num_threads` until this has been called. ONNX sessions always use
    their own threads.

    Parameters
    ----------
    n : int
        At least 1. Small calls use fewer: a product takes a thread for about every million multiply-adds.
    """
    global was_set
    engine.set_thread_count(checks.integer("n", n, 1, 2**31 - 1))
    was_set = True


def get_num_threads() -> int:
    """Return the most threads that one call may use.

    At import, it is the least of the CPU affinity, `OMP_NUM_THREADS` and the container's CPU quota. The quota
    is rounded up to whole processors, and is read from `/sys/fs/cgroup` for cgroups of either version.
    """
    return engine.get_thread_count()


def _default_count(root: Path = Path("/")) -> int:
    limits = [len(system.processors()), *system.processor_quotas(root)]
    # A list has a count for each level of nesting. Like OpenMP, we ignore a value that makes no sense.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if system.is_count(outermost):
        limits.append(int(outermost))
    return min(limits)


engine.set_thread_count(_default_count())
if system.openmp_binds():
    for _number in system.processors():
        engine.allow_processor(_number)
thread_control.install()
