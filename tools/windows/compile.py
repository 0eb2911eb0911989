"""The C compiler of the tests under Wine: `python compile.py clang ...` has Linux run the cross compiler.

Wine can start a program of Linux's but cannot wait for it, so its output and its status come back in files.
"""

import _winapi
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETTINGS = json.loads(Path(sys.prefix, "compilers.json").read_text("utf-8"))


def for_linux(argument: object) -> str:
    text = re.sub(r"\b([CZ]):[\\/]|(?<=^-[IL])([CZ]):[\\/]", drive, str(argument))
    return text.replace("\\", "/")


def drive(found: re.Match[str]) -> str:
    return SETTINGS["drives"][found[1] or found[2]]


with tempfile.TemporaryDirectory() as folder:
    script, output, status = (Path(folder, name) for name in ("script", "output", "status"))
    # It has no OpenMP library, and Cython's loops then run on one thread.
    arguments = [for_linux(each) for each in sys.argv[2:] if each != "-fopenmp"]
    command = shlex.join([*SETTINGS[sys.argv[1]], *arguments])
    here, there = (shlex.quote(for_linux(each)) for each in (os.getcwd(), folder))
    lines = (
        f"cd {here}",
        f"{command} >{there}/output 2>&1",
        f"echo $? >{there}/s",
        f"mv {there}/s {there}/status",
    )
    script.write_bytes("\n".join(lines).encode())
    line = subprocess.list2cmdline(["sh", for_linux(script)])
    _winapi.CreateProcess(r"Z:\bin\sh", line, None, None, False, 0, None, None, None)
    while not status.exists():
        time.sleep(0.05)
    sys.stdout.buffer.write(output.read_bytes())
    sys.exit(int(status.read_text()))
