import _ctypes
import contextlib
import ctypes
import mmap
import msvcrt
import os
import signal
from ctypes import byref, c_size_t, c_void_p

_kernel32 = ctypes.WinDLL("kernel32")
_kernel32.CreateToolhelp32Snapshot.restype = c_void_p
_THIS_PROCESS = _WAIT_FOR_CALLBACKS = c_void_p(-1)
_SNAPSHOT_OF_THREADS, _PAGE_NOACCESS, _IN_TIMER_THREAD = 4, 1, 0x20

SANITIZED = False
LACKS = {
    "fork",
    "cgroups",
    "resource limits",
    "Unix's files",
    "files in memory",
    "terminals as files",
    "a global scope of symbols",
    "other OpenMP runtimes",
    "PyTorch beside Intel's mkl module",
    "inherited affinity",
}


def count_threads():
    snapshot = c_void_p(_kernel32.CreateToolhelp32Snapshot(_SNAPSHOT_OF_THREADS, 0))
    entry, count = (ctypes.c_uint32 * 7)(28), 0  # THREADENTRY32, whose fourth word names the process
    more = _kernel32.Thread32First(snapshot, entry)
    while more:
        count += entry[3] == os.getpid()
        more = _kernel32.Thread32Next(snapshot, entry)
    _kernel32.CloseHandle(snapshot)
    return count


def use_one_processor():
    own, whole = c_size_t(), c_size_t()
    assert _kernel32.GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(whole))
    assert _kernel32.SetProcessAffinityMask(_THIS_PROCESS, c_size_t(own.value & -own.value))


@contextlib.contextmanager
def ticking(handler):
    """The system's timer calls the function that Python's own handler of Ctrl-C would."""
    before, timer = signal.signal(signal.SIGBREAK, handler), c_void_p()
    trip = ctypes.pythonapi.PyErr_SetInterruptEx, c_void_p(signal.SIGBREAK)
    assert _kernel32.CreateTimerQueueTimer(byref(timer), None, *trip, 10, 10, _IN_TIMER_THREAD)
    try:
        yield
    finally:
        _kernel32.DeleteTimerQueueTimer(None, timer, _WAIT_FOR_CALLBACKS)
        signal.signal(signal.SIGBREAK, before)


def _memory():
    counters = (c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS
    assert _kernel32.K32GetProcessMemoryInfo(_THIS_PROCESS, counters, ctypes.sizeof(counters))
    return counters


def resident_bytes():
    return _memory()[2]


def peak_bytes():
    return _memory()[1]


def room_for(megabytes):
    """No cap: tests that count on one are skipped."""
    return contextlib.nullcontext()


def zero_pages(size):
    return mmap.mmap(-1, size)


def make_unreadable(address, size):
    assert _kernel32.VirtualProtect(c_void_p(address), c_size_t(size), _PAGE_NOACCESS, byref(c_size_t()))


def is_readable(address):
    reader, writer = os.pipe()
    handle = c_void_p(msvcrt.get_osfhandle(writer))
    succeeded = _kernel32.WriteFile(handle, c_void_p(address), 1, byref(c_size_t()), None)
    os.close(reader), os.close(writer)
    return bool(succeeded)


def unload(library):
    _ctypes.FreeLibrary(library._handle)
