"""The checkout, the installed mklpack, the folder of the emulated machines, and the packages they need."""

import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build/processors"
INSTALLED = Path(importlib.util.find_spec("mklpack").origin).parent


def guest_packages(architecture: str, python_version: str) -> Path:
    """A folder with what the tests import, but for PyTorch, which would take an emulator minutes to load."""
    folder = WORK / f"packages-{architecture}-{python_version}"
    if not folder.exists():
        platforms = [f"--platform=manylinux_2_{minor}_{architecture}" for minor in (17, 28)]
        options = [
            "-q",
            "--no-warn-conflicts",
            "--only-binary=:all:",
            f"--python-version={python_version}",
            f"--target={folder}",
        ]
        packages = ["hypothesis", "numpy", "pytest", "threadpoolctl"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *platforms, *packages], check=True)
    return folder
