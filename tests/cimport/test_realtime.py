"""On `native`, a stream's functions neither allocate nor lock, from the very first call on a new thread.

The test runs this file as a script, in a process where count_calls.c stands before the C library.
"""

import ctypes
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import capi
import numpy as np
import pytest
from capi import api
from reference import CELLS
from workload import SANITIZED

import mklpack as mp
from mklpack._bindings.numpy import engine as core


def count(function, *values):
    """The status, the allocations and the locks of one call."""
    words = [v.ctypes.data if isinstance(v, np.ndarray) else v for v in values]
    counts = (ctypes.c_long * 2)()
    pointer = ctypes.c_void_p(capi.address(function))
    return [ctypes.CDLL(None).count_calls(pointer, (ctypes.c_ssize_t * 6)(*words), counts), *counts]


def layers():
    for kind, options in CELLS.values():
        make = getattr(mp, kind)
        layer = make(9, 33, 2, **options)
        yield from (layer, *map(layer.quantize, ["int16", "bfloat16", "int8"]))
        yield make(None, 33, dtype="float64", **options)
    yield mp.LSTM(9, 33, activations=("hard_sigmoid", "gelu", "softplus"), clip=3.0)
    yield mp.LSTM(256, 256)  # enough work that Python's stream would share it among threads


def count_stream(s, dtype):
    x, y = np.ones((2, 30 * 3 * 256), dtype)
    suffix = capi.suffix(dtype)
    return [
        count("stream_step" + suffix, s, x, 256, y, 256),
        count("stream_step" + suffix, s, x, 256, x, 256),
        count("stream_run" + suffix, s, x, 3, 256, y, 256),
        count("stream_get_state" + suffix, s, x, y),
        count("stream_set_state" + suffix, s, x, y),
        count("stream_reset_row", s, 0),
        count("stream_reset", s),
    ]


def main():
    mp.set_backend("native")
    mp.set_num_threads(2)
    calls = []
    for isa in core.instruction_sets():
        core.set_instruction_set(isa)
        for layer, batch in itertools.product(layers(), (1, 30)):
            with capi.stream(layer, batch) as s, ThreadPoolExecutor(1) as new_thread:
                calls += new_thread.submit(count_stream, s, layer.dtype).result()
    control = count("stream_free", api.stream_new(mp.GRU(2, 2), 1))
    print(json.dumps({"calls": calls, "control": control[1:]}))


@pytest.mark.skipif(SANITIZED, reason="the sanitizer has the allocator")
def test_a_stream_neither_allocates_nor_locks(tmp_path):
    library, source = tmp_path / "count_calls.so", Path(__file__).with_name("count_calls.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-fno-builtin", "-o", library, source, "-ldl"], check=True)
    variables = os.environ | {"LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
    found = json.loads(subprocess.check_output([sys.executable, __file__], env=variables))
    assert all(found["control"]), "the counters miss the free and the GIL of stream_free"
    assert {tuple(call) for call in found["calls"]} == {(api.STATUS_OK, 0, 0)}


if __name__ == "__main__":
    main()
