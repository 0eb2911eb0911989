"""Steps of the set-up that are done once."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def unless_done(stamp: Path, inputs: object) -> Iterator[bool]:
    """Gives whether the block has yet to succeed with these inputs."""
    yield not (stamp.exists() and stamp.read_text() == repr(inputs))
    stamp.write_text(repr(inputs))


def conda(folder: Path, platform: str, packages: list[str]) -> None:
    with unless_done(folder / ".conda", packages) as needed:
        if needed:
            shutil.rmtree(folder, ignore_errors=True)
            options = ["-y", "-q", "-c", "conda-forge", f"--platform={platform}", f"--prefix={folder}"]
            subprocess.run(["micromamba", "create", *options, *packages], check=True)
