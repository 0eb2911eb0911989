"""Cross-compiles mklpack for Debian's aarch64 Python, and runs that in QEMU.

It needs the packages g++-aarch64-linux-gnu and qemu-user.
"""

import functools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import debian
import operators
from places import ROOT, WORK, guest_packages

PYTHON, BUILD, SITE = WORK / "python-aarch64", WORK / "build-aarch64", WORK / "site-aarch64"
SYSTEM, OPERATORS = WORK / "debian-aarch64", WORK / "operators-aarch64"
ENGINE = Path("src/mklpack/_engine/libmklpack.so")

LAUNCHER = """#!/bin/sh
export PYTHONHOME="{root}/usr" PYTHONPATH="{path}"
unset PYTHONDONTWRITEBYTECODE
exec qemu-aarch64 -L "{root}" -0 "$0" "{root}/usr/bin/python3" "$@"
"""
CROSS_FILE = """
[binaries]
c = 'aarch64-linux-gnu-gcc'
cpp = 'aarch64-linux-gnu-g++'
ar = 'aarch64-linux-gnu-ar'
strip = 'aarch64-linux-gnu-strip'
python = '{python}'

[built-in options]
c_args = ['-idirafter', '{root}/usr/include']
cpp_args = ['-idirafter', '{root}/usr/include', '-Werror']

[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
"""


def run_tool(*command: str | Path) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"PATH": path})


@functools.cache
def build_engine() -> None:
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]  # so that its C library is the compiler's
    root = debian.unpack(SYSTEM, suite, "arm64", ["python3", "libpython3-dev", "libstdc++6"])
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    path = [SITE, guest_packages("aarch64", version), ROOT / "tools/processors"]
    PYTHON.write_text(LAUNCHER.format(root=root, path=os.pathsep.join(map(str, path))))
    PYTHON.chmod(0o755)

    if not (BUILD / "build.ninja").exists():
        cross_file = WORK / "aarch64.ini"
        cross_file.write_text(CROSS_FILE.format(root=root, python=PYTHON))
        flat = ["--prefix=/", "-Dpython.platlibdir=/", "-Dpython.purelibdir=/"]
        run_tool("meson", "setup", BUILD, f"--cross-file={cross_file}", "-Dpython.bytecompile=-1", *flat)
    run_tool("ninja", "--quiet", "-C", BUILD, ENGINE)
    operators.compile_program("aarch64-linux-gnu-g++", BUILD / ENGINE.parent, OPERATORS)


@functools.cache
def build_package() -> None:
    run_tool("ninja", "--quiet", "-C", BUILD)
    shutil.rmtree(SITE, ignore_errors=True)
    run_tool("meson", "install", "--quiet", "--no-rebuild", "-C", BUILD, "--destdir", SITE)


def run(model: str, builds: list[str], arguments: list[str]) -> bool:
    """Tells whether the builds pass operators.cpp on that processor, and then Python with any arguments."""
    build_engine()
    variables = os.environ | {"QEMU_CPU": model, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    if subprocess.call(["qemu-aarch64", "-L", SYSTEM, OPERATORS, operators.RECORD, *builds], env=variables):
        return False
    if not arguments:
        return True
    build_package()
    return not subprocess.call([PYTHON, *arguments], cwd=ROOT, env=variables)
