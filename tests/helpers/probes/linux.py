import contextlib
import ctypes
import mmap
import os
import resource
import signal
from pathlib import Path

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.write.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t

SANITIZED = hasattr(_libc, "__asan_init")
# The names in lacking.py of what this system does not have.
LACKS = {"Windows's files", "a private copy of OpenMP"}


def count_threads():
    return len(os.listdir("/proc/self/task"))


def use_one_processor():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


@contextlib.contextmanager
def ticking(handler):
    """A signal comes every 10 ms, and needs no GIL to do so."""
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _status(field):
    lines = Path("/proc/self/status").read_bytes().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def resident_bytes():
    return _status(b"VmRSS")


def peak_bytes():
    return _status(b"VmHWM")


@contextlib.contextmanager
def room_for(megabytes):
    """Caps the address space at so much more than is in use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = _status(b"VmSize") + int(megabytes * 2**20)
    resource.setrlimit(resource.RLIMIT_AS, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def zero_pages(size):
    """Memory that is only to be read, and takes none."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)


def make_unreadable(address, size):
    assert _libc.mprotect(address, size, 0) == 0


def is_readable(address):
    reader, writer = os.pipe()
    written = _libc.write(writer, address, 1)
    os.close(reader), os.close(writer)
    return written == 1


def unload(library):
    assert _libc.dlclose(ctypes.c_void_p(library._handle)) == 0
