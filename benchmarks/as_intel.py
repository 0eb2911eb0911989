"""Runs a command in which MKL, PyTorch's copy included, takes the processor for one of Intel's.

    python benchmarks/as_intel.py mklpack bench published

MKL keeps its best kernels for Intel processors. This lets one of AMD's show whether a layer that beats
PyTorch here would also beat those kernels. It needs a C compiler, and changes nothing outside the command.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# MKL calls these through the dynamic linker, so a library that is loaded first can answer for them.
ANSWERS = """
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
"""


def main(command: list[str]) -> int:
    if not command:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "as_intel.so")
        compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", str(library)]
        subprocess.run(compiler, input=ANSWERS, text=True, check=True)
        preloaded = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()
        # The second has mklpack's benchmarks take only the calls that it would take on such a processor.
        environment = os.environ | {"LD_PRELOAD": preloaded, "MKLPACK_BENCH_AS_INTEL": "1"}
        return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
