"""Makes our thread pool known to threadpoolctl, whichever of the two is imported first.

threadpoolctl has no entry points, and importing it sets an environment variable, which a library should not
do to its host. So we wait on sys.meta_path until somebody else imports it.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .._bindings.numpy import engine

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_NAME = "threadpoolctl"


def install() -> None:
    if sys.modules.get(_NAME) is None:
        sys.meta_path.insert(0, _Finder())
    else:
        _register(import_module(_NAME))  # waits, if another thread is still importing it


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "mklpack"
        filename_prefixes = (os.path.basename(engine.__file__).lower(),)
        check_symbols = ("PyInit_engine",)

        def get_num_threads(self) -> int:
            return engine.get_thread_count()

        def set_num_threads(self, num_threads: int) -> None:
            engine.set_thread_count(min(max(num_threads, 1), 2**31 - 1))

        def get_version(self) -> None:
            """Looking it up would take longer than all the rest of a `threadpool_limits`."""

    threadpoolctl.register(Controller)


class _Finder:
    """Finds threadpoolctl as the finders after it would, and has it loaded through a _Loader.

    It stays for good: taking it out could make another thread's import skip a finder.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _NAME:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """The real loader, with our registration after it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)
