"""Speed up an ONNX model inside ONNX Runtime, write it as a file to ship, or take its layers out."""

from typing import TYPE_CHECKING, Any

from .._base.extras import require
from ._library import library_path

__all__ = [
    "accelerate",
    "accelerating",
    "convert",
    "explain",
    "library_path",
    "load_layers",
    "load_states",
    "tune",
]

# Running a converted file takes `library_path` alone, so that works without the packages that the rest need.
try:
    from ._loading.layers import load_layers, load_states  # isort: skip
    from ._converting.convert import convert
    from ._sessions.accelerate import accelerate
    from ._sessions.accelerating import accelerating
    from ._tuning.tune import explain, tune
except ModuleNotFoundError as error:
    _missing_package = str(error.name)

    if not TYPE_CHECKING:

        def __getattr__(name: str) -> Any:
            if name in __all__:
                require(_missing_package, extra="onnx")
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
