"""What Python asks of Windows. `linux.py` says what each function is for."""

import contextlib
import ctypes
import functools
import mmap
import os
import struct
import sys
import time
import winreg
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR
from importlib import resources, util
from pathlib import Path
from typing import Any

from .common import NO_TBB, asks_for, named, places_of

assert sys.platform == "win32"  # for type checkers

ENGINE_LIBRARY = "libmklpack.dll"

_OPENMP = "libiomp5md.dll"
_THREADING_SEQUENTIAL = 1  # MKL_THREADING_SEQUENTIAL in mkl_service.h
_THIS_PROCESS, _THIS_THREAD = -1, -2  # as handles
_RELATION_PROCESSOR_CORE = 0
_DACL_SECURITY_INFORMATION = 4
_MEM_RESET, _PAGE_READWRITE = 0x80000, 4
_MAX_PATH, _LONGEST_PATH = 260, 32768  # in UTF-16, with the final zero
# Virus scanners and indexers open a new file for a moment. These are the seconds between tries to replace it.
_REPLACE_PAUSES = 0.001, 0.01, 0.05, 0.1, 0.3, 0.5

_kernel32, _advapi32 = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))


def _declare(function: Any, result: Any, *parameters: Any) -> Any:
    function.restype, function.argtypes = result, parameters
    return function


_memory_status = _declare(_kernel32.GlobalMemoryStatusEx, BOOL, c_void_p)
_allocate = _declare(_kernel32.VirtualAlloc, c_void_p, c_void_p, c_size_t, DWORD, DWORD)
_unlock = _declare(_kernel32.VirtualUnlock, BOOL, c_void_p, c_size_t)
_process_affinity = _declare(_kernel32.GetProcessAffinityMask, BOOL, HANDLE, *[POINTER(c_size_t)] * 2)
_thread_affinity = _declare(_kernel32.GetThreadGroupAffinity, BOOL, HANDLE, c_void_p)
_set_thread_affinity = _declare(_kernel32.SetThreadGroupAffinity, BOOL, HANDLE, c_void_p, c_void_p)
_topology = _declare(_kernel32.GetLogicalProcessorInformationEx, BOOL, DWORD, c_void_p, POINTER(DWORD))
_list_modules = _declare(_kernel32.K32EnumProcessModules, BOOL, HANDLE, c_void_p, DWORD, POINTER(DWORD))
_module_path = _declare(_kernel32.GetModuleFileNameW, DWORD, HANDLE, LPWSTR, DWORD)
_module_named = _declare(_kernel32.GetModuleHandleW, HANDLE, LPCWSTR)
_address_in = _declare(_kernel32.GetProcAddress, c_void_p, HANDLE, c_char_p)
_security = _declare(_advapi32.GetFileSecurityW, BOOL, LPCWSTR, DWORD, c_void_p, DWORD, POINTER(DWORD))
_set_security = _declare(_advapi32.SetFileSecurityW, BOOL, LPCWSTR, DWORD, c_void_p)


def _filled(fill: Callable[[Any, DWORD], object]) -> bytes:
    """The result of a function that takes a buffer and its size, and sets that to the size that it needs."""
    size = DWORD(0)
    while True:
        buffer = ctypes.create_string_buffer(room := size.value)
        succeeded = fill(buffer, size)
        if size.value <= room:
            if not succeeded:
                raise ctypes.WinError(ctypes.get_last_error())
            return buffer.raw[: size.value]


# ---- The process ----


def at_fork(**handlers: Callable[[], object]) -> None:
    """Nothing forks here."""


def is_forked() -> bool:
    return False


def memory_bytes() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, and then the physical memory's
    _memory_status(status)
    return int(status[1])


# ---- Processors. They come in groups of at most 64, each numbered from a multiple of 64. ----


@functools.cache
def processor_name() -> str:
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()


def _numbers(mask: int, group: int) -> set[int]:
    return {64 * group + bit for bit in range(64) if mask >> bit & 1}


def _cores() -> Iterator[set[int]]:
    records = _filled(lambda buffer, size: _topology(_RELATION_PROCESSOR_CORE, buffer, size))
    while records:  # each a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX
        size, mask, group = struct.unpack_from("<4xI24xQH", records)
        yield _numbers(mask, group)
        records = records[size:]


def _affinity() -> bytes:
    affinity = ctypes.create_string_buffer(16)  # GROUP_AFFINITY
    _thread_affinity(_THIS_THREAD, affinity)
    return affinity.raw


def processors() -> set[int]:
    """The process's, in this thread's group. A new thread gets those, whatever OpenMP did to its maker."""
    own, whole = c_size_t(), c_size_t()
    _process_affinity(_THIS_PROCESS, own, whole)
    mask, group = struct.unpack_from("<QH", _affinity())
    return _numbers(own.value or mask, group)  # a process with threads in several groups has no mask


def processor_quotas(root: Path) -> Iterator[int]:
    return iter(())


def count_cores() -> int:
    allowed = processors()
    return sum(1 for core in _cores() if core & allowed)


@contextlib.contextmanager
def keeping_affinity() -> Iterator[None]:
    before = _affinity()
    try:
        yield
    finally:
        if _affinity() != before:
            _set_thread_affinity(_THIS_THREAD, before, None)


# ---- Libraries. Windows has no run paths, but once a library is loaded, its name is enough. ----


def load_engine() -> None:
    ctypes.CDLL(str(resources.files("mklpack") / "_engine" / ENGINE_LIBRARY))


def _libraries() -> dict[str, int]:
    """Their handles, by their paths."""
    handles = _filled(lambda buffer, size: _list_modules(_THIS_PROCESS, buffer, size.value, size))
    path, found = ctypes.create_unicode_buffer(_LONGEST_PATH), {}
    for handle in memoryview(handles).cast("Q"):
        if _module_path(handle, path, len(path)):
            found[path.value] = handle
    return found


def loaded_libraries(*names: str) -> list[str]:
    return named(set(_libraries()), names)


def libraries_that_export(symbol: str) -> set[str]:
    return {
        os.path.realpath(path) for path, each in _libraries().items() if _address_in(each, symbol.encode())
    }


def openmp_functions(path: str, *names: str) -> list[int]:
    """PyTorch and MKL both link Intel's runtime, whatever the path."""
    runtime = _module_named(_OPENMP)
    return [(runtime and _address_in(runtime, name.encode())) or 0 for name in names]


def _load(*paths: str) -> ctypes.CDLL | None:
    for path in paths:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path)
    return None


def load_mkl() -> str | None:
    runtime = _load("mkl_rt.3.dll", *places_of("mkl", "mkl_rt.3.dll"))
    if runtime is None:
        return None
    if asks_for("MKL_THREADING_LAYER", "TBB"):
        return None if _load("tbb12.dll", *places_of("tbb", "tbb12.dll")) else NO_TBB
    if not _can_start_openmp(Path(loaded_libraries("mkl_rt.3")[0]).with_name(_OPENMP)):
        runtime.MKL_Set_Threading_Layer(_THREADING_SEQUENTIAL)  # does nothing if MKL has started
    return None


def _can_start_openmp(own: Path) -> bool:
    """MKL starts the copy of Intel's OpenMP that lies beside it, and a second copy ends the process.

    PyTorch's wheel has one, and may be imported at any time. The sequential layer would always do for us, but
    the choice holds for all in the process who use MKL.
    """
    copies = [Path(path) for path in loaded_libraries("libiomp5md", "libomp")]
    with contextlib.suppress(ValueError):  # for a stand-in, in sys.modules
        if (torch := util.find_spec("torch")) and torch.origin:
            copies += Path(torch.origin).parent.glob(f"lib/{_OPENMP}")
    return own.exists() and all(own.samefile(copy) for copy in copies)


# ---- Files ----


@contextlib.contextmanager
def scratch_file() -> Iterator[str]:
    """Others cannot open a file that goes with the process, so an empty one of those stands beside it.

    A scratch file without that mark was left by a process that was killed, and is removed.
    """
    import secrets
    import tempfile

    folder = Path(tempfile.gettempdir())
    for left in folder.glob("mklpack-*.scratch"):
        with contextlib.suppress(OSError):
            if not left.with_suffix(".live").exists():
                left.unlink()
    path = folder / f"mklpack-{secrets.token_hex(8)}.scratch"
    mark = os.open(path.with_suffix(".live"), os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
    try:
        path.touch(exist_ok=False)
        yield str(path)
    finally:
        os.close(mark)
        with contextlib.suppress(OSError):  # if somebody still has it open, a later call removes it
            path.unlink()


def map_scratch_file(path: str) -> mmap.mmap:
    """A copy, since a mapped file cannot be removed."""
    Path(path).touch()  # ONNX Runtime removes a file for which it had nothing
    pages = mmap.mmap(-1, os.path.getsize(path) + 1)
    with open(path, "rb") as file:
        file.readinto(pages)
    return pages


def discard_pages(pages: mmap.mmap) -> None:
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    _allocate(address, len(pages), _MEM_RESET, _PAGE_READWRITE)
    _unlock(address, len(pages))  # takes pages that were never locked out of the working set


def unlimited_path(path: Path) -> Path:
    text, prefix = str(path), "\\\\?\\"
    if len(text.encode("utf-16-le", "surrogatepass")) < 2 * _MAX_PATH or text.startswith(prefix):
        return path
    return Path(prefix + ("UNC" + text[1:] if text.startswith("\\\\") else text))


def copy_permissions(old: Path, new: Path) -> None:
    """The access list, if the file system has those."""
    part = _DACL_SECURITY_INFORMATION
    try:
        descriptor = _filled(lambda buffer, size: _security(str(old), part, buffer, size.value, size))
    except OSError:
        return
    _set_security(str(new), part, descriptor)


def replace_file(new: Path, old: Path) -> None:
    for pause in _REPLACE_PAUSES:
        try:
            return os.replace(new, old)
        except PermissionError as error:
            code = error.errno
            time.sleep(pause)
    raise PermissionError(code, "Windows replaces no file that a program has open or mapped", str(old))
