"""The checkout, and the folders that are kept between runs."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HERE = Path(__file__).resolve().parent
WORK = ROOT / "build/windows"

TOOLS = WORK / "tools"  # for Linux: the cross compiler, and a Python that runs the build
PYTHON = WORK / "python"  # for Windows, with all that the tests import
WINE = WORK / "wine"
PYTHON_VERSION = "3.12"
