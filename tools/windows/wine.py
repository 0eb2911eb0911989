"""Windows's Python under Wine, with all that the tests need."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import toolchain
from caching import conda, unless_done
from places import HERE, PYTHON, PYTHON_VERSION, ROOT, WINE, WORK

SITE = PYTHON / "Lib/site-packages"
DATA = ROOT / "examples/requirements-data.txt"
# These put their libraries outside site-packages, so they are left to Windows's own pip.
INTELS = ["mkl", "mkl-service"]
ONNXRUNTIME = WORK / "onnxruntime"  # for its C header, which is the same on any system


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def environment() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return variables | {
        "WINEPREFIX": str(WINE),
        "WINEDEBUG": "-all",
        # Microsoft's own C and C++ libraries, as on Windows; and no .NET, browser, menus or debugger.
        # Without the manager of drives, opening a file takes a third of the time.
        "WINEDLLOVERRIDES": "ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b;"
        "mscoree,mshtml,winemenubuilder.exe,winedbg.exe,mountmgr.sys=",
        "WINEPATH": ";".join(windows_path(PYTHON / folder) for folder in ("", "Scripts")),
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP cannot read Wine's account of the processors
        "HF_HUB_ETAG_TIMEOUT": "300",  # an inherited one may be too long for Windows's sockets
        "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine 8 only pretends to make them
        "CC": f"python {shlex.quote(f'Z:{HERE}/compile.py')} clang",
        "CXX": f"python {shlex.quote(f'Z:{HERE}/compile.py')} clang++",
        "ONNXRUNTIME_PREFIX": windows_path(ONNXRUNTIME),
        "DIST_EXTRA_CONFIG": windows_path(PYTHON / "setuptools.cfg"),
    }


def command(*arguments: str | Path) -> list[str]:
    words = (windows_path(each) if isinstance(each, Path) else each for each in arguments)
    return ["wine", str(PYTHON / "python.exe"), *words]


def python(*arguments: str | Path) -> int:
    """Its exit status. Wine gives it no usable handle for a file or a terminal of ours, so it gets pipes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command("-u", *arguments), cwd=ROOT, env=environment(), **pipes) as process:
        process.stdin.close()
        while text := process.stdout.read1():
            print(text.decode("cp1252", "replace"), end="", flush=True)
    return process.returncode


def pip(*arguments: str | Path) -> None:
    if python("-m", "pip", "install", "-q", "--no-compile", "--no-warn-script-location", *arguments):
        raise SystemExit("pip failed under Wine")


def set_up() -> None:
    conda(PYTHON, "win-64", [f"python={PYTHON_VERSION}", "pip"])
    shutil.rmtree(PYTHON / "lib", ignore_errors=True)  # that pip, where Linux would have it; it hides Lib
    # These two crash Wine 8, and the standard library does without them.
    (PYTHON / "DLLs/_wmi.pyd").unlink(missing_ok=True)
    (SITE / "wine.pth").write_text("import _winapi; vars(_winapi).pop('CopyFile2', None)\n")
    compilers = {name: toolchain.compiler(name) for name in ("clang", "clang++")}
    drives = {"C": f"{WINE}/drive_c/", "Z": "/"}
    (PYTHON / "compilers.json").write_text(json.dumps(compilers | {"drives": drives}))
    (PYTHON / "setuptools.cfg").write_text("[build_ext]\ncompiler = mingw32\n")
    conda(ONNXRUNTIME, "linux-64", ["--no-deps", "onnxruntime-cpp"])
    with unless_done(WINE / ".ready", "win10") as needed:
        if needed:
            subprocess.run(["wine", "winecfg", "-v", "win10"], check=True, env=environment())
            library = WINE / "drive_c/windows/system32/bcryptprimitives.dll"
            if not library.exists():
                options = ["-shared", "-o", library, HERE / "random.c"]
                subprocess.run([*toolchain.compiler("clang"), *options], check=True)

    wanted = [(ROOT / "pyproject.toml").read_text(), DATA.read_text()]
    with unless_done(PYTHON / ".packages", wanted) as needed:
        if needed:
            (excluded := PYTHON / "excluded.txt").write_text("\n".join(INTELS))
            toolchain.install_for_windows(
                SITE, "-r", "pyproject.toml", "--extra=test", "--excludes", excluded
            )
            toolchain.install_for_windows(SITE, "--no-deps", "-r", DATA, "pip")


def install(wheel: Path) -> None:
    pip("--force-reinstall", "--no-deps", wheel)
    pip(f"{windows_path(wheel)}[bench]")
