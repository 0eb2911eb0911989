"""The file through which ONNX Runtime hands over an optimised model."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mklpack._base import system

ENDS_ABRUPTLY = """
import os
from mklpack._base import system

with system.scratch_file() as path, open(path, "wb") as file:
    file.write(b"weights")
    os._exit(7)
"""


def test_one_that_a_killed_process_had_is_gone_after_the_next_use(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with system.scratch_file() as in_use:
        Path(in_use).write_bytes(b"mine")
        killed = subprocess.run(
            [sys.executable, "-c", ENDS_ABRUPTLY], env=os.environ | {"TMPDIR": str(tmp_path)}
        )
        assert killed.returncode == 7
        with system.scratch_file():
            assert Path(in_use).read_bytes() == b"mine"
    assert not list(tmp_path.iterdir())
