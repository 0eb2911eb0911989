"""Compiles operators.cpp, which calls even the operators that the tests reach through PyTorch alone."""

import subprocess
from pathlib import Path

from places import ROOT, WORK

PROGRAM, RECORD = WORK / "operators", WORK / "operators.record"


def compile_program(compiler: str, engine_folder: Path, program: Path) -> None:
    """Links it to the engine in that folder."""
    options = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'src/mklpack'}"]
    engine = [f"-L{engine_folder}", f"-Wl,-rpath,{engine_folder}", "-lmklpack"]
    source = ROOT / "tools/processors/operators.cpp"
    subprocess.run([compiler, *options, source, *engine, "-o", program], check=True)
