"""Build a wheel for each Python that pyproject.toml declares, and try it. This is `make pythons`.

The oldest Python builds with the lowest versions that pyproject.toml allows, and runs the test suite on the
lowest too. The newest runs it on the latest. The interpreters are conda-forge's, by `micromamba`.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build/pythons"
SETTINGS = tomli.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PROJECT = SETTINGS["project"]
EXTRAS = PROJECT["optional-dependencies"]
USERS_EXTRAS = ["torch", "onnx", "keras", "storage", "bench"]
USERS_NEED = PROJECT["dependencies"] + [line for extra in USERS_EXTRAS for line in EXTRAS[extra]]
# Without the one PyTorch that `make test` uses.
TESTS_NEED = [line for line in EXTRAS["test"] if Requirement(line).name not in ("mklpack", "torch")]
PYTHONS = [line.split()[-1] for line in PROJECT["classifiers"] if "Python :: 3." in line]
SHOW_VERSIONS = """
import importlib.metadata, sys
print(*(f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:]), sep=", ")
"""
UV = [sys.executable, "-m", "uv"]


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=ROOT, check=True)


def floors(requirements: list[str]) -> dict[str, str]:
    """Each package, held to the lowest version that its requirement allows."""
    pins = {}
    for requirement in map(Requirement, requirements):
        lowest = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        if not lowest:
            sys.exit(f"pyproject.toml gives {requirement.name} no lowest version")
        pins[requirement.name] = f"{requirement.name}=={lowest[0]}"
    return pins


def constraints(file: Path, requirements: list[str]) -> Path:
    file.write_text("\n".join(floors(requirements).values()), encoding="utf-8")
    return file


def make_interpreter(version: str, folder: Path) -> Path:
    packages = [f"python={version}"]
    if version == PYTHONS[0]:
        # This build has no CUDA, and brings an MKL and an OpenMP of its own, which ours must live with.
        packages.append(f"py{floors(USERS_NEED)['torch']}=cpu_mkl*")
    run("micromamba", "create", "-qy", "-p", folder, "--override-channels", "-c", "conda-forge", *packages)
    return folder / "bin/python"


def build_wheel(version: str, python: Path, folder: Path) -> Path:
    options: list[str | Path] = ["-Csetup-args=-Dcpp_args=-Werror"]
    if version == PYTHONS[0]:
        options += ["-b", constraints(folder / "build-floors.txt", SETTINGS["build-system"]["requires"])]
    # Meson uses ccache if there is one, which knows a file again if the build folder lies as deep.
    with tempfile.TemporaryDirectory(dir=WORK.parent) as build:
        run(*UV, "build", "--wheel", "--python", python, "-o", folder, f"-Cbuild-dir={build}", *options)
    return next(folder.glob("*.whl"))


def check(version: str, pytest_arguments: list[str]) -> None:
    folder = WORK / version
    shutil.rmtree(folder, ignore_errors=True)
    python = make_interpreter(version, folder / "env")
    wheel = build_wheel(version, python, folder)
    install = [*UV, "pip", "install", "-q", "--python", python]
    if version == PYTHONS[0]:
        install += ["-c", constraints(folder / "floors.txt", USERS_NEED)]

    has_suite = version in (PYTHONS[0], PYTHONS[-1])
    run(*install, wheel, *(USERS_NEED + TESTS_NEED if has_suite else EXTRAS["onnx"]))
    run(python, "tools/probe_install.py")
    if has_suite:
        run(*install, "--no-deps", "-r", "examples/requirements-data.txt")
        run(python, "-c", SHOW_VERSIONS, *floors(USERS_NEED))
        # PyPI's ONNX Runtime loads the system's C++ library, which may be too old for conda's PyTorch.
        preload = [f"LD_PRELOAD={path}" for path in folder.glob("env/lib/libstdc++.so.6")]
        pytest = [python, "-m", "pytest", "-n", "2", "--dist", "worksteal", "-q"]
        run("env", *preload, *pytest, *pytest_arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PYTHONS, default=PYTHONS, help="these Pythons")
    parser.add_argument("--tests", type=shlex.split, default=[], help="arguments for pytest, as one word")
    args = parser.parse_args()
    failed = []
    for version in args.only:
        print(f"Python {version}", flush=True)
        try:
            check(version, args.tests)
        except subprocess.CalledProcessError as error:
            print(error, flush=True)
            failed.append(version)
    sys.exit(f"failed on Python {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
