"""Prints a process's peak bytes while it runs an ONNX file, and how many of them the runs add.

onnx_files.py starts it with the file, its inputs as an .npz file, and a precision, or "onnxruntime" for a
plain session.
"""

import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import mklpack.onnx


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(path: str, inputs: str, precision: str) -> None:
    options, feed = onnxruntime.SessionOptions(), dict(np.load(inputs))
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if precision == "onnxruntime":
        session = onnxruntime.InferenceSession(path, options)
    else:
        session = mklpack.onnx.accelerate(path, options, precision=precision)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = memory("VmRSS")
    for _ in range(2):  # the second allocates by what the first needed
        session.run(None, feed)
    print(memory("VmHWM"), memory("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
