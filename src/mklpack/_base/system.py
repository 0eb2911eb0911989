"""What Python asks of Linux: processors, memory and libraries. `_engine/system/` is the same for C++."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path

MKL_RUNTIME, MKL_INTERFACE, TBB = "libmkl_rt.so.3", "libmkl_intel_lp64.so.3", "libtbb.so.12"
GNU_OPENMP = "libgomp.so.1"

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def processor_name() -> str:
    for line in _text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def openmp_binds() -> bool:
    """Whether OpenMP is told to tie threads to processors. It ties the thread that starts it, too."""
    values = (os.environ.get(name, "").strip().lower() for name in _BINDING_VARIABLES)
    return any(value not in ("", "false", "none", "disabled") for value in values)


def processors() -> set[int]:
    """Those that this thread may use, or might before OpenMP tied it to one of its places."""
    own = os.sched_getaffinity(0)
    if not openmp_binds():
        return own
    # To ask a runtime is to start it, which is fatal for the second of LLVM's and Intel's.
    exclusive = loaded_libraries("libomp", "libiomp5")
    runtimes = loaded_libraries("libgomp") + (exclusive if len(exclusive) == 1 else [])
    with keeping_affinity():
        return own.union(*map(_places, runtimes))


@contextlib.contextmanager
def keeping_affinity() -> Iterator[None]:
    """For calls that may start an OpenMP runtime."""
    before = os.sched_getaffinity(0)
    try:
        yield
    finally:
        if os.sched_getaffinity(0) != before:
            os.sched_setaffinity(0, before)


def count_cores() -> int:
    """Those that `processors` are on. Hyperthreads share one."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_text(Path(siblings.format(number))) or number for number in processors()})


def _places(path: str) -> Iterator[int]:
    with contextlib.suppress(OSError, AttributeError):
        runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
        for place in range(runtime.omp_get_num_places()):
            numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, numbers)
            yield from numbers


def processor_quotas(root: Path) -> Iterator[int]:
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
            if len(words) == 2 and all(map(is_count, words)):  # no quota is "max" or -1
                quota, period = map(int, words)
                yield -(-quota // period)


def loaded_libraries(*names: str) -> list[str]:
    """The paths of those in this process with such a name. A wheel's copy has a hash after it."""
    starts = tuple(name + end for name in names for end in (".", "-"))
    paths = (line[line.find("/") :] for line in _text(Path("/proc/self/maps")).splitlines())
    return sorted({path for path in paths if os.path.basename(path).startswith(starts)})


def load_library(path: str, *, for_all: bool = False) -> ctypes.CDLL | None:
    """None if it cannot be loaded. With `for_all`, libraries that are loaded later see its symbols first."""
    try:
        return ctypes.CDLL(path, os.RTLD_GLOBAL if for_all else os.RTLD_LOCAL)
    except OSError:
        return None


def function_addresses(path: str, *names: str) -> list[int]:
    """Of the functions that a loaded library calls by these names; 0 for any that is missing.

    The loader looks in the global scope, where LD_PRELOAD puts a library, before those that it was linked to.
    """
    everywhere, library = ctypes.CDLL(None), ctypes.CDLL(path, os.RTLD_NOLOAD)
    functions = (getattr(everywhere, name, None) or getattr(library, name, 0) for name in names)
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def is_forked() -> bool:
    """Whether this process is a fork that has run no program of its own."""
    fields = _text(Path("/proc/self/stat")).rpartition(")")[2].split()
    return bool(fields and int(fields[6]) & 0x40)  # PF_FORKNOEXEC, among the flags


def is_global_symbol(name: str) -> bool:
    return hasattr(ctypes.CDLL(None), name)
