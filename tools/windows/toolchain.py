"""Builds the wheel with conda-forge's Clang for MinGW-w64, and checks what its libraries need."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

from caching import conda, unless_done
from places import PYTHON, PYTHON_VERSION, ROOT, TOOLS, WORK

COMPILER = ["clangxx=22", "lld=22", "llvm-tools=22", "m2w64-sysroot_win-64"]
RUNTIME = ["libgcc-devel_win-64=15", "libstdcxx-devel_win-64=15"]
BUILDERS = ["cython", "meson>=1.10", "meson-python", "ninja", "uv"]
TARGET = "x86_64-w64-mingw32"
NO_DOT = PYTHON_VERSION.replace(".", "")
BUILT_FOR = WORK / "built-for"  # Windows's NumPy and MKL, for their headers and libraries

# Parts of Windows 10 itself, Python, and what the wheel brings or depends on.
MAY_BE_NEEDED = re.compile(rf"(kernel32|api-ms-win-(core|crt)-.*|python{NO_DOT}|libmklpack|mkl_rt\.3)\.dll")


def compiler(name: str) -> list[str]:
    gcc = next((TOOLS / "lib/gcc" / TARGET).iterdir())
    system = TOOLS / TARGET / "sysroot/usr"
    headers = [gcc / "include/c++", gcc / "include/c++" / TARGET] if name == "clang++" else []
    return [
        str(TOOLS / "bin" / name),
        f"--target={TARGET}",
        f"--sysroot={system}",
        *(f"-isystem{folder}" for folder in headers),
        "--start-no-unused-arguments",
        *("-fuse-ld=lld", "-pthread", f"-L{gcc}", f"-B{gcc}"),
        "--end-no-unused-arguments",
    ]


def install_for_windows(folder: Path, *arguments: str | Path) -> None:
    """uv, unlike pip, reads a requirement's markers as the other system would."""
    options = ["-q", "--system-certs", f"--python={TOOLS / 'bin/python'}", "--python-platform=windows"]
    command = [TOOLS / "bin/uv", "pip", "install", *options, f"--target={folder}", *arguments]
    subprocess.run(command, check=True, cwd=ROOT)


def set_up() -> None:
    conda(TOOLS, "linux-64", [f"python={PYTHON_VERSION}", "pip", *COMPILER, *RUNTIME])
    with unless_done(TOOLS / ".builders", BUILDERS) as needed:
        if needed:
            subprocess.run([TOOLS / "bin/python", "-m", "pip", "install", "-q", *BUILDERS], check=True)
    packages = ["numpy", "mkl>=2026,<2027", "mkl-include>=2026,<2027"]
    with unless_done(BUILT_FOR / ".packages", packages) as needed:
        if needed:
            install_for_windows(BUILT_FOR, "--no-deps", *packages)


def describe_machine() -> list[str]:
    """meson's options for a cross build."""
    cross_file, python_file = WORK / "cross.ini", WORK / "build-details.json"
    cache = ["ccache"] if shutil.which("ccache") else []
    cross_file.write_text(f"""
[binaries]
c = {cache + compiler("clang")}
cpp = {cache + compiler("clang++")}
ar = '{TOOLS}/bin/llvm-ar'
strip = '{TOOLS}/bin/llvm-strip'

[built-in options]
cpp_args = ['-Werror']
c_link_args = ['-s']
cpp_link_args = ['-s']

[host_machine]
system = 'windows'
cpu_family = 'x86_64'
cpu = 'x86_64'
endian = 'little'
""")
    python = {
        "schema_version": "1.0",
        "base_prefix": str(PYTHON),
        "platform": "win-amd64",
        "language": {"version": PYTHON_VERSION},
        "implementation": {"name": "cpython"},
        "abi": {"flags": [], "extension_suffix": f".cp{NO_DOT}-win_amd64.pyd", "stable_abi_suffix": ".pyd"},
        "libpython": {"dynamic": f"libs/python{NO_DOT}.lib", "link_extensions": True},
        "c_api": {"headers": "include"},
    }
    python_file.write_text(json.dumps(python))
    # meson reads these files only for a new build folder.
    with unless_done(WORK / ".machine", [cross_file.read_text(), python]) as needed:
        if needed:
            shutil.rmtree(WORK / "build", ignore_errors=True)
    return [f"--cross-file={cross_file}", f"-Dpython.build_config={python_file}"]


def build_wheel() -> Path:
    """Of the work tree as it is. Only what has changed is compiled again."""
    folder = WORK / "wheel"
    shutil.rmtree(folder, ignore_errors=True)
    settings = [f"-Csetup-args={option}" for option in (*describe_machine(), "-Dmkl=enabled")]
    settings.append("-Cinstall-args=--tags=runtime,python-runtime")  # and so no import libraries
    pip = [TOOLS / "bin/python", "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    variables = os.environ | {
        "PATH": f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(BUILT_FOR),
        "_PYTHON_HOST_PLATFORM": "win-amd64",
    }
    command = [*pip, f"--wheel-dir={folder}", f"-Cbuild-dir={WORK / 'build'}", *settings, ROOT]
    subprocess.run(command, check=True, env=variables)
    (wheel,) = folder.glob("*-win_amd64.whl")
    check_imports(wheel)
    return wheel


def check_imports(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        for name in archive.namelist():
            if name.endswith((".pyd", ".dll")):
                command = [TOOLS / "bin/llvm-readobj", "--coff-imports", archive.extract(name, folder)]
                needed = re.findall(r"Name: (\S+)", subprocess.check_output(command, text=True))
                if extra := [each for each in needed if not MAY_BE_NEEDED.fullmatch(each.lower())]:
                    raise SystemExit(f"{name} needs {', '.join(extra)}, which Windows does not have")
                if "/_engine/" in name and f"python{NO_DOT}.dll" in map(str.lower, needed):
                    raise SystemExit(f"{name} needs Python, and must run converted files without it")
