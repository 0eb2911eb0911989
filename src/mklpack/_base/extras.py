"""Imports of optional packages."""

from importlib import import_module
from types import ModuleType


def require(module: str, *, extra: str) -> ModuleType:
    """Imports `module`, or says which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs the {error.name} package: pip install 'mklpack[{extra}]'", name=error.name
        ) from error
