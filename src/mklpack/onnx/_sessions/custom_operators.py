"""Finds the libraries of a model's custom operators, which a copy of its options lacks."""

from __future__ import annotations

import os
from collections.abc import Callable

from onnxruntime import SessionOptions

from ..._base.system import libraries_that_export
from .._graphs.reading import Source
from .._library import library_path
from .native import lacks_operator, native_session, silence


def libraries_needed_by(source: Source, new_options: Callable[[], SessionOptions]) -> list[str]:
    """Options do not say whose operators they have. They must have those that no other library has."""
    loaded = libraries_that_export("RegisterCustomOps") - {os.path.realpath(library_path())}

    def is_needed(library: str) -> bool:
        silence(options := new_options())
        try:
            for other in loaded - {library}:
                options.register_custom_ops_library(other)
            native_session(source, options)
        except Exception as error:
            return lacks_operator(error)
        return False

    return sorted(filter(is_needed, loaded))
