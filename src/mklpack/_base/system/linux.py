"""What Python asks of Linux: processors, libraries and files."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from .common import NO_TBB, asks_for, is_count, named, openmp_binds, places_of

ENGINE_LIBRARY = "libmklpack.so"

_INTERFACE_GNU = 2  # MKL_INTERFACE_GNU in mkl_service.h
_THREADING_GNU = 3  # MKL_THREADING_GNU
_MFD_CLOEXEC = 1  # in sys/mman.h


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


# ---- The process ----

at_fork = os.register_at_fork


def is_forked() -> bool:
    """Whether this process is a fork that has run no program of its own."""
    fields = _text(Path("/proc/self/stat")).rpartition(")")[2].split()
    return bool(fields and int(fields[6]) & 0x40)  # PF_FORKNOEXEC, among the flags


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


# ---- Processors ----


@functools.cache
def processor_name() -> str:
    for line in _text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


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


# ---- Libraries ----


def load_engine() -> None:
    """Comes before the first compiled module is imported. Here their run paths find the engine."""


def _libraries() -> set[str]:
    maps = _text(Path("/proc/self/maps")).splitlines()
    return {line[line.find("/") :] for line in maps if " r-xp " in line and "/" in line}


def loaded_libraries(*names: str) -> list[str]:
    """The paths of those in this process with such a name."""
    return named(_libraries(), names)


def libraries_that_export(symbol: str) -> set[str]:
    """The real paths of those in this process that have such a function."""
    found = set()
    for path in _libraries():
        with contextlib.suppress(OSError):
            if hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), symbol):
                found.add(path)
    return found


def openmp_functions(path: str, *names: str) -> list[int]:
    """The addresses of those that a loaded library calls by these names; 0 for any that is missing.

    The loader looks in the global scope, where LD_PRELOAD puts a library, before those that it was linked to.
    """
    everywhere, library = ctypes.CDLL(None), ctypes.CDLL(path, os.RTLD_NOLOAD)
    functions = (getattr(everywhere, name, None) or getattr(library, name, 0) for name in names)
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def _load(*paths: str, for_all: bool = False) -> ctypes.CDLL | None:
    """The first that can be loaded. With `for_all`, libraries that are loaded later see its symbols first."""
    for path in paths:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path, os.RTLD_GLOBAL if for_all else os.RTLD_LOCAL)
    return None


def load_mkl() -> str | None:
    """Comes before the module that links MKL is imported. Returns the reason if calling MKL would be fatal.

    pip puts its libraries where the loader does not look. Once one is loaded, its name is enough. MKL picks
    its layers from environment variables, and ends the process if the pick lacks a library or a function.
    """
    runtime = _load(*places_of("mkl", "libmkl_rt.so.3"))
    if runtime is None:
        return None
    _choose_openmp(runtime)
    if asks_for("MKL_THREADING_LAYER", "TBB") and not _load(*places_of("tbb", "libtbb.so.12")):
        return NO_TBB
    if asks_for("MKL_INTERFACE_LAYER", "GNU"):
        return _complete_gnu_layer(runtime)
    return None


def _choose_openmp(runtime: ctypes.CDLL) -> None:
    """MKL would start Intel's OpenMP, and a second of that family, such as LLVM's, ends the process.

    So MKL gets the one that is there, or else GNU's, which any other may join later. Its sequential layer
    would do for us, but the choice holds for all in the process who use MKL.
    """
    if family := loaded_libraries("libomp", "libiomp5"):
        _load(family[0], for_all=True)
    elif not os.environ.get("MKL_THREADING_LAYER") and _load("libgomp.so.1", for_all=True):
        runtime.MKL_Set_Threading_Layer(_THREADING_GNU)  # does nothing if MKL has started


def _complete_gnu_layer(runtime: ctypes.CDLL) -> str | None:
    """GNU's interface layer, which conda selects, has no cblas _64 functions; Intel's supplies them."""
    runtime.MKL_Get_Max_Threads()  # the first call loads the layer, which so stays ahead for everybody else
    if not runtime.MKL_Set_Interface_Layer(0) & _INTERFACE_GNU:  # too late to set anything: this only asks
        return None
    if hasattr(ctypes.CDLL(None), "cblas_sgemm_64"):  # the global scope would win over Intel's layer
        return "another library has loaded MKL globally with MKL_INTERFACE_LAYER=GNU; set that to LP64"
    if not _load(*places_of("mkl", "libmkl_intel_lp64.so.3"), for_all=True):
        return "MKL_INTERFACE_LAYER asks for GNU, and libmkl_intel_lp64 is not installed"
    return None


# ---- Files ----


@contextlib.contextmanager
def scratch_file() -> Iterator[str]:
    """A path for a library to write to. The file is in memory, and goes however the process ends."""
    # A Python that was built for old C libraries, as conda's are, has no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"mklpack", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "r+b") as file:
        yield f"/proc/self/fd/{file.fileno()}"


def map_scratch_file(path: str) -> mmap.mmap:
    """Its contents and a byte more, since an empty file cannot be mapped. They outlast the file."""
    with open(path, "r+b") as file:
        file.truncate(file.seek(0, os.SEEK_END) + 1)
        return mmap.mmap(file.fileno(), 0)


def discard_pages(pages: mmap.mmap) -> None:
    """Frees what `map_scratch_file` gave, even if there are still views of it."""
    pages.madvise(mmap.MADV_REMOVE)


def unlimited_path(path: Path) -> Path:
    """A resolved path, in a form that may be longer than the system usually allows."""
    return path


def copy_permissions(old: Path, new: Path) -> None:
    """Lets the same people use a new file as may use the one that it will replace."""
    import shutil

    wanted, has = old.stat(), new.stat()
    if (wanted.st_uid, wanted.st_gid) != (has.st_uid, has.st_gid):
        try:
            os.chown(new, wanted.st_uid, wanted.st_gid, follow_symlinks=False)
        except OSError as error:
            reason = "a new file could not keep the owner and group of this one; remove it first"
            raise PermissionError(errno.EPERM, reason, str(old)) from error
    shutil.copystat(old, new)  # the mode and any access list; writing renews the time


def replace_file(new: Path, old: Path) -> None:
    """Gives `new` the name of `old`, in one step."""
    new.replace(old)
