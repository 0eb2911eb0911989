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
from places import ROOT, WORK, guest_packages

PYTHON, BUILD, SITE = WORK / "python-aarch64", WORK / "build-aarch64", WORK / "site-aarch64"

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


@functools.cache
def build() -> None:
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]  # so that its C library is the compiler's
    root = debian.unpack(WORK / "debian-aarch64", suite, "arm64", ["python3", "libpython3-dev", "libstdc++6"])
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    path = [SITE, guest_packages("aarch64", version), ROOT / "tools/processors"]
    PYTHON.write_text(LAUNCHER.format(root=root, path=os.pathsep.join(map(str, path))))
    PYTHON.chmod(0o755)

    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    meson = functools.partial(subprocess.run, check=True, cwd=ROOT, env=tools)
    if not (BUILD / "build.ninja").exists():
        cross_file = WORK / "aarch64.ini"
        cross_file.write_text(CROSS_FILE.format(root=root, python=PYTHON))
        flat = ["--prefix=/", "-Dpython.platlibdir=/", "-Dpython.purelibdir=/"]
        meson(["meson", "setup", BUILD, f"--cross-file={cross_file}", "-Dpython.bytecompile=-1", *flat])
    meson(["ninja", "--quiet", "-C", BUILD])
    shutil.rmtree(SITE, ignore_errors=True)
    meson(["meson", "install", "--quiet", "--no-rebuild", "-C", BUILD, "--destdir", SITE])


def run(model: str, arguments: list[str]) -> bool:
    """Tells whether Python succeeds with these arguments, on that processor."""
    build()
    variables = os.environ | {"QEMU_CPU": model, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return not subprocess.call([PYTHON, *arguments], cwd=ROOT, env=variables)
