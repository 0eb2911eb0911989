"""Install mklpack in each supported way, in a clean environment outside the checkout, and use it there.

What gets installed is the last commit, for the Python that runs this script.
"""

import argparse
import functools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
import zipfile
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parents[1]
BUILD_TOOLS = ["cython", "meson-python", "ninja", "numpy"]
MKL_EXISTS = platform.machine() == "x86_64"
NOT_BUILT = "built without MKL"
IMPORT_LIMIT_MS = 50

# Other processes add nothing to the thread's own time. os.environ would miss a library's setenv.
IMPORT_PROBE = """
import ctypes, itertools, json, sys, time, numpy
def variables():
    environ = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    return set(itertools.takewhile(bool, environ))
before, modules, start = variables(), set(sys.modules), time.thread_time()
import mklpack
ms = 1000 * (time.thread_time() - start)
changed = [entry.partition(b"=")[0].decode() for entry in before ^ variables()]
loaded = [name for name in set(sys.modules) - modules if hasattr(sys.modules[name], "__file__")]
foreign = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names - {"mklpack", "numpy"}
print(json.dumps([ms, changed, sorted(foreign)]))
"""


class CheckError(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckError(message)


class Environment:
    """A new virtual environment, whose commands see none of the caller's library paths or settings."""

    def __init__(self, folder: Path, *venv_options: str) -> None:
        folder.mkdir()
        self.folder = folder
        hidden = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHON", "MKL")
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
        self.variables["PATH"] = f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"
        self.run(sys.executable, "-m", "venv", *venv_options, "venv")

    def run(self, *command: str | Path) -> str:
        words = [str(word) for word in command]
        result = subprocess.run(words, cwd=self.folder, env=self.variables, capture_output=True, text=True)
        require(result.returncode == 0, f"{' '.join(words)} failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def install(self, *arguments: str | Path) -> None:
        self.run("python", "-m", "pip", "install", *arguments)

    def clone(self) -> Path:
        self.run("git", "clone", ROOT, "clone")
        return self.folder / "clone"


def check_backends(env: Environment, why_not_mkl: str | None = None) -> None:
    """Both backends train an LSTM; or native does, and mkl is refused for the given reason."""
    why_not_mkl = why_not_mkl if MKL_EXISTS else NOT_BUILT
    found = json.loads(env.run("python", ROOT / "tools/probe_install.py"))
    require(Path(found["file"]).is_relative_to(env.folder), f"another mklpack was imported: {found}")
    require(
        found["working"] == (["native"] if why_not_mkl else ["native", "mkl"]), f"wrong backends: {found}"
    )
    if why_not_mkl:
        require(why_not_mkl in found["mkl_error"], f"info() does not say {why_not_mkl!r}: {found}")
        require(found["mkl_error"] in found["refusal"], f"asking for mkl gives another reason: {found}")
    print(f"  an LSTM trains on {' and '.join(found['working'])}, with NumPy {found['numpy']}")
    if why_not_mkl:
        print(f"  mkl: {found['mkl_error']}")


def check_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        files = {PurePosixPath(name): archive.read(name) for name in archive.namelist() if name[-1] != "/"}
    package = [path for path in files if path.parts[0] == "mklpack"]
    modules = [path for path in package if re.fullmatch(r"\w+\.cpython-[\w-]+\.so", path.name)]
    wanted = [
        PurePosixPath("mklpack", name) for name in ("cython_api.pxd", "py.typed", "_engine/libmklpack.so")
    ]
    imported = [path for path in modules if b"PyInit_" in files[path]]  # one is for ONNX Runtime to load
    wanted += [path.with_name(path.name.partition(".")[0] + ".pyi") for path in imported]
    missing = [str(path) for path in wanted if path not in files]
    require(not missing, f"the wheel lacks {missing}")
    require(any(path.name == "LICENSE" for path in files), "the wheel lacks the licence")
    known = {*wanted, *modules, *(path for path in package if path.suffix in (".py", ".pyi"))}
    strays = [str(path) for path in files if path not in known and not path.parts[0].endswith(".dist-info")]
    require(not strays, f"the wheel should not hold {strays}")

    # MKL, NumPy and Cython are found in a build environment, and Python's headers wherever Python is.
    places = [
        str(ROOT),
        tempfile.gettempdir() + "/",
        sysconfig.get_path("include"),
        "site-packages/",
        ".mesonpy-",
    ]
    for path in package:
        leaks = [place for place in places if place.encode() in files[path]]
        require(not leaks, f"{path} names the build machine's {leaks}")
    print(f"  {wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB, with stubs, without MKL or a build path")


def check_import(env: Environment) -> None:
    runs = [json.loads(env.run("python", "-c", IMPORT_PROBE)) for _ in range(5)]
    ms, changed, foreign = min(runs)
    require(not changed, f"import mklpack changes the variables {changed}")
    require(not foreign, f"import mklpack imports {foreign}")
    # CI's machine is busy, so there the time is only reported.
    require(ms < IMPORT_LIMIT_MS or "CI" in os.environ, f"import mklpack adds {ms:.0f} ms to NumPy's import")
    print(f"  import mklpack adds {ms:.0f} ms to NumPy's import, and changes no variable")


def check_consumer(env: Environment, builder: str) -> None:
    """Builds examples/consumer against the installed mklpack, and runs it on each backend."""
    project = shutil.copytree(
        ROOT / "examples/consumer",
        env.folder / builder,
        ignore=shutil.ignore_patterns("*.so", "*.c", "build"),
    )
    env.install(*BUILD_TOOLS, "setuptools")
    if builder == "cythonize":
        env.run("cythonize", "-i", *project.glob("*.pyx"))
    else:
        env.install("--no-build-isolation", "--no-deps", project)
    module = next(env.folder.glob(f"{builder if builder == 'cythonize' else 'venv'}/**/decoding.*.so"))
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", env.run("readelf", "--dynamic", module))
    require(not any("mkl" in name for name in needed), f"the consumer links {needed}")
    for backend in ["native", "mkl"] if MKL_EXISTS else ["native"]:
        result = env.run("env", f"MKLPACK_BACKEND={backend}", "python", project / "compare.py")
        print(f"  consumer built with {builder}: {result.strip()}")


class Modes:
    """Each public method is one way to install, given a folder that does not exist yet."""

    def __init__(self, scratch: Path, wheel: Path | None) -> None:
        self._scratch, self._given = scratch, wheel

    @functools.cached_property
    def _wheel(self) -> Path:
        if self._given:
            return self._given.resolve()
        env = Environment(self._scratch / "builder")
        env.install("build")
        env.run("python", "-m", "build", "--outdir", "dist", env.clone())  # an sdist, and the wheel from that
        return next(env.folder.glob("dist/*.whl"))

    def wheel(self, folder: Path) -> None:
        check_contents(self._wheel)
        env = Environment(folder)
        env.install(self._wheel)
        check_backends(env)
        check_import(env)
        env.run("mklpack", "info")
        check_consumer(env, "cythonize")
        check_consumer(env, "meson-python")

    def no_compiler(self, folder: Path) -> None:
        check_contents(self._wheel)
        env = Environment(folder)
        env.variables["PATH"] = str(folder / "venv/bin")
        for name in "CC", "CXX":
            env.variables.pop(name, None)
        # The tests' own PyTorch: the latest may come with gigabytes of CUDA.
        torch = re.findall(r'"(torch==[\d.]+)"', (ROOT / "pyproject.toml").read_text())
        env.install("--no-compile", "--only-binary=:all:", f"{self._wheel}[torch,onnx]", *torch)
        env.install("--no-compile", "huggingface_hub")  # for the demo
        env.install("--no-compile", "--no-deps", "-r", ROOT / "examples/requirements-data.txt")
        check_backends(env)
        for script in "examples/demo.py", "tools/probe_accelerate.py":
            print(textwrap.indent(env.run("python", ROOT / script), "  "), end="")

    def user(self, folder: Path) -> None:
        env = Environment(folder, "--system-site-packages")  # without which there is no user site
        env.variables["PYTHONUSERBASE"] = str(folder / "home")
        env.install("--user", "--ignore-installed", self._wheel)
        check_backends(env)

    def target(self, folder: Path) -> None:
        env = Environment(folder)
        env.install("--target", "packages", self._wheel)
        env.variables["PYTHONPATH"] = str(folder / "packages")
        check_backends(env, "MKL's libraries could not be loaded")

    def git(self, folder: Path) -> None:
        env = Environment(folder)
        env.install(f"git+{ROOT.as_uri()}")
        check_backends(env)

    def editable(self, folder: Path) -> None:
        env = Environment(folder)
        env.install(*BUILD_TOOLS, *(["mkl-devel==2026.*"] if MKL_EXISTS else []))
        env.install("--no-build-isolation", "--editable", env.clone())
        check_backends(env)
        check_consumer(env, "meson-python")

    def no_mkl(self, folder: Path) -> None:
        env = Environment(folder)
        env.install(*BUILD_TOOLS, "patchelf", "rich", "threadpoolctl")
        env.install("--no-build-isolation", "--no-deps", env.clone())
        require(not list(folder.rglob("libmkl*")), "MKL was installed")
        check_backends(env, NOT_BUILT)


def main() -> None:
    names = [name for name in vars(Modes) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", metavar="mode", help=f"{', '.join(names)} (default: all)")
    parser.add_argument(
        "--wheel", type=Path, help="use this wheel in the modes that take one, and build none"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.modes if name not in names]:
        parser.error(f"mode must be one of {', '.join(names)}, got {unknown[0]!r}")
    if args.wheel and not args.wheel.is_file():
        parser.error(f"there is no file {args.wheel}")
    failed = []
    with tempfile.TemporaryDirectory(prefix="mklpack-installs-") as temporary:
        scratch = Path(temporary).resolve()
        modes = Modes(scratch, args.wheel)
        for name in args.modes or names:
            print(f"{name}, on Python {platform.python_version()}", flush=True)
            start = time.monotonic()
            try:
                getattr(modes, name)(scratch / name)
                print(f"  passed in {time.monotonic() - start:.0f} s", flush=True)
            except CheckError as error:
                print(f"  FAILED: {error}", flush=True)
                failed.append(name)
            shutil.rmtree(scratch / name, ignore_errors=True)  # each holds a copy of MKL
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
