"""Run the numeric tests on the real instructions of every kernel build, on an x86-64 Debian machine.

What this processor has runs on it, and the rest in emulators: x86 in Bochs, and aarch64 in QEMU. It tests the
mklpack that this Python has installed, and a cross-compiled build of the work tree. Each build runs
operators.cpp, and then the tests that need only NumPy.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import aarch64
import bochs
import operators
from places import INSTALLED, ROOT, WORK

LAYERS = "activations", "batchnorm", "linear", "packed_weight", "quantize"
TESTS = [*(f"layers/test_{name}" for name in LAYERS), "recurrent/test_*", "system/test_guard_pages"]
# Each processor lacks the instructions of those before it, so a build that strays into them fails.
BOCHS_MODELS = {"avx512": "sapphire_rapids", "avx2": "arrow_lake"}
QEMU_MODELS = {"generic+sdot": "neoverse-n1", "generic": "cortex-a53"}


def pytest_arguments(builds: list[str]) -> list[str]:
    files = [str(path.relative_to(ROOT)) for name in TESTS for path in sorted(ROOT.glob(f"tests/{name}.py"))]
    options = ["-q", "--tb=short", "--color=no", "-p", "sample", "-p", "no:cacheprovider", "--assert=plain"]
    return [
        "-m",
        "pytest",
        *options,
        f"--builds={','.join(builds)}",
        *files,
    ]


def run_here(builds: list[str], arguments: list[str]) -> bool:
    if subprocess.call([operators.PROGRAM, operators.RECORD, *builds]):
        return False
    if not arguments:
        return True
    path = os.pathsep.join(filter(None, [str(ROOT / "tools/processors"), os.environ.get("PYTHONPATH")]))
    return not subprocess.call([sys.executable, *arguments], cwd=ROOT, env=os.environ | {"PYTHONPATH": path})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate-x86", action="store_true", help="even the builds that this processor runs")
    parser.add_argument("--only", choices=["x86", "aarch64"])
    parser.add_argument(
        "--cases", type=int, default=3, help="of each test, for each emulated build (default: %(default)s)"
    )
    parser.add_argument(
        "--operators", action="store_true", help="run only operators.cpp, which is far quicker"
    )
    args = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)

    listed = re.findall(
        r'^ +[A-Z]+\("([\w+]+)",', (ROOT / "src/mklpack/_engine/kernels/dispatch.cpp").read_text(), re.M
    )
    builds = [name for name in dict.fromkeys(listed) if not name.startswith("emulated")]
    if unknown := [b for b in builds if b not in QEMU_MODELS and b.partition("+")[0] not in BOCHS_MODELS]:
        sys.exit(f"no emulated processor is named for {unknown}")
    ask = "import json, mklpack._base.backends as b; print(json.dumps(b.core.instruction_sets()))"
    here = [
        name for name in json.loads(subprocess.check_output([sys.executable, "-c", ask])) if name in builds
    ]

    operators.compile_program("c++", INSTALLED / "_engine", operators.PROGRAM)
    subprocess.run([operators.PROGRAM, operators.RECORD], check=True)

    # The first run times each case, and the emulators take a sample of the quick ones.
    timings = f"--timings={(WORK / 'timings.json').relative_to(ROOT)}"
    runs: list[tuple[str, list[str], Callable[..., bool]]] = [("this processor", here, run_here)]
    for family, model in BOCHS_MODELS.items() if args.only != "aarch64" else ():
        if left := [
            b for b in builds if b.partition("+")[0] == family and (args.emulate_x86 or b not in here)
        ]:
            runs.append((f"{model} in Bochs", left, partial(bochs.run, model)))
    for build, model in QEMU_MODELS.items() if args.only != "x86" else ():
        if build in builds:
            runs.append((f"{model} in QEMU", [build], partial(aarch64.run, model)))

    report, failed = [], False
    for where, names, run in runs:
        print(f"\n{', '.join(names)} on {where}", flush=True)
        start = time.monotonic()
        sampling = [] if run is run_here else [f"--cases={args.cases}"]
        passed = run(names, [] if args.operators else [*pytest_arguments(names), timings, *sampling])
        failed |= not passed
        outcome = "passed" if passed else "FAILED"
        report.append(f"{outcome} in {time.monotonic() - start:3.0f} s on {where}: {', '.join(names)}")
    print("", *report, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
