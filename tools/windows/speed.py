"""Times the same calls under Wine and on the Linux build that this Python has, turn by turn."""

import subprocess
import sys

import wine
from places import HERE

ROUNDS = 21
# Intel's OpenMP would spin through the other process's turn.
BRIEF_SPINS = {"KMP_BLOCKTIME": "1"}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def ask(process: subprocess.Popen[str], request: str) -> str:
    print(request, file=process.stdin, flush=True)
    return process.stdout.readline().strip() or sys.exit(process.stderr.read())


def compare() -> int:
    calls = HERE / "calls.py"
    with (
        subprocess.Popen([sys.executable, calls], **PIPES) as linux,
        subprocess.Popen(wine.command(calls), env=wine.environment() | BRIEF_SPINS, **PIPES) as windows,
    ):
        names = ask(linux, "names").split(";")
        print("Windows's time over Linux's, each the least of alternating rounds; and Linux's time.\n")
        print("| Call | 1 thread | 2 threads |\n|---|--:|--:|")
        for name in names:
            cells = []
            for threads in 1, 2:
                request = f"{threads};{name}"
                rounds = [(float(ask(windows, request)), float(ask(linux, request))) for _ in range(ROUNDS)]
                on_windows, on_linux = map(min, zip(*rounds, strict=True))
                cells.append(f"{on_windows / on_linux:.2f} ({1e6 * on_linux:,.1f} us)")
            print("|", " | ".join([name, *cells]), "|", flush=True)
    return 0
