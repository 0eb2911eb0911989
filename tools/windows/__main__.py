"""Builds the wheel for Windows into dist/, installs it under Wine, and runs the tests there.

Other arguments go to pytest. It needs wine and micromamba; all else is fetched into build/windows, once.
"""

import argparse
import shutil
import sys

import speed
import toolchain
import wine
from places import ROOT

NEEDS = {"wine": "Debian's packages wine and wine64", "micromamba": "micromamba, from conda-forge"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--speed", action="store_true", help="instead of testing, time it beside Linux's build"
    )
    options, for_pytest = parser.parse_known_args()
    if missing := [source for program, source in NEEDS.items() if not shutil.which(program)]:
        raise SystemExit(f"first install {' and '.join(missing)}")

    toolchain.set_up()
    wine.set_up()
    wheel = toolchain.build_wheel()
    (ROOT / "dist").mkdir(exist_ok=True)
    shutil.copy(wheel, ROOT / "dist")
    wine.install(wheel)
    if options.speed:
        return speed.compare()
    return wine.python(
        "-m", "pytest", "-n", "2", "--dist", "worksteal", "-q", "-rfEs", "--capture=sys", *for_pytest
    )


sys.exit(main())
