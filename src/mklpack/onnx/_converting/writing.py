"""Writes a converted model, which takes the place of an earlier file only if ONNX Runtime loads it."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnxruntime import SessionOptions

from ...storage._replacing import replacing
from .._graphs import tensors
from .._library import checksum, library_path
from .._rewriting.changes import reason_of
from .._rewriting.outcome import OUR_FAULT
from .._sessions.native import CPU, native_session, serialize, silence

_ALIGNMENT = 2**16  # of a tensor in a data file, so that any system can map it
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def write(model: ir.Model, target: Path) -> None:
    """Replace `target`. A data file is named by its contents, so the old model keeps its own until then."""
    is_large = tensors.total_bytes(model) > tensors.MOST_MESSAGE_BYTES
    data_path, options = _data_path(model, target) if is_large else None, SessionOptions()
    with contextlib.ExitStack() as on_failure:
        with replacing(target) as file:
            if data_path:
                if not data_path.exists():
                    on_failure.callback(data_path.unlink, missing_ok=True)
                with replacing(data_path) as data_file:
                    _write_data(model, data_file, data_path.name)
                options.add_session_config_entry(_DATA_FOLDER, str(target.parent))
            message = tensors.message_of(model)
            try:
                _load(message, options)
            except Exception as error:
                problem = f"{target} was not written, since it would not load"
                raise RuntimeError(f"{problem}. {OUR_FAULT}: {reason_of(error)}") from error
            file.write(message)
        on_failure.pop_all()
    earlier = re.compile(re.escape(target.name) + r"\.[0-9a-f]{16}\.data")
    for path in target.parent.glob("*.data"):
        if earlier.fullmatch(path.name) and path != data_path:
            with contextlib.suppress(PermissionError):  # on Windows, while a session has it mapped
                path.unlink(missing_ok=True)


def check_loads(model: ir.Model) -> None:
    """Raise ONNX Runtime's error if it refuses a model. Nothing is written."""
    options = SessionOptions()
    _load(serialize(model, options), options)


def _load(message: bytes, options: SessionOptions) -> None:
    """As whoever is shipped the file will."""
    silence(options)
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(library_path())
    native_session(message, options).initialize_session([CPU], [{}], set())


def _data_path(model: ir.Model, target: Path) -> Path:
    stored = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    numbers = [each for each in stored if each is not None and each.dtype != ir.DataType.STRING]
    total = checksum(np.array([checksum(tensors.bytes_of(each)) for each in numbers], np.int64))
    return target.with_name(f"{target.name}.{total % 2**64:016x}.data")


def _write_data(model: ir.Model, file: BinaryIO, name: str) -> None:
    def place(data: NDArray[np.uint8]) -> tuple[str, int]:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.write(data.data)
        return name, offset

    tensors.make_external(model.graphs(), place)
