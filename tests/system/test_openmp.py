"""mklpack beside OpenMP runtimes, which may end the process or tie its threads to processors."""

import ctypes.util
import os

import pytest
from workload import run

import mklpack as mp

needs_mkl = pytest.mark.skipif(not mp.info()["mkl_version"], reason="there is no MKL")
needs_libomp = pytest.mark.skipif(not ctypes.util.find_library("omp"), reason="there is no libomp")
needs_two_processors = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one processor")

BINDINGS = [
    {"OMP_PROC_BIND": "true"},
    {"OMP_PLACES": "threads"},
    {"KMP_AFFINITY": "granularity=fine,compact"},
    {"OMP_PROC_BIND": "close", "MKL_THREADING_LAYER": "GNU"},
]


@needs_mkl
@needs_libomp
def test_mkl_after_llvms_openmp():
    script = """
import ctypes, ctypes.util, os
llvm = ctypes.CDLL(ctypes.util.find_library("omp"))
region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.add(llvm.omp_get_thread_num()))
seen = set()
llvm.GOMP_parallel(region, None, 2, 0)

import workload
workload.assert_results(workload.results("mkl"), workload.results("mkl"))
workload.assert_close(workload.results("mkl")["lstm"], workload.results("native")["lstm"], 1e-5)
if not os.fork():
    workload.results("mkl")
    os._exit(0)
assert os.wait()[1] == 0
llvm.GOMP_parallel(region, None, 3, 0)

import mkl
mkl.set_dynamic(False)
mkl.set_num_threads(2)
print(seen, mkl.get_max_threads())
"""
    assert run(script) == "{0, 1, 2} 2"


@needs_mkl
@needs_libomp
def test_llvms_openmp_after_a_sequential_mkl():
    script = """
import ctypes, ctypes.util, workload
before = workload.results("mkl")
llvm, seen = ctypes.CDLL(ctypes.util.find_library("omp")), set()
region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.add(llvm.omp_get_thread_num()))
llvm.GOMP_parallel(region, None, 2, 0)
workload.assert_results(workload.results("mkl"), before)
print(seen)
"""
    assert run(script, MKL_THREADING_LAYER="SEQUENTIAL") == "{0, 1}"


@needs_mkl
@needs_two_processors
@pytest.mark.parametrize("variables", BINDINGS, ids=str)
def test_mkl_leaves_every_threads_affinity(variables):
    script = """
import os
before = os.sched_getaffinity(0)
import mklpack as mp, workload

def check():
    workload.results("mkl")
    for thread in os.listdir("/proc/self/task"):
        assert os.sched_getaffinity(int(thread)) == before

mp.info()
mp.set_num_threads(2)
check()
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(1) as pool:
    pool.submit(check).result()
    if not os.fork():
        check()
        os._exit(0)
assert os.wait()[1] == 0
"""
    run(script, **variables)


WORKERS = """
assert len(os.sched_getaffinity(0)) == 1  # or this tests nothing
others = set(os.listdir("/proc/self/task"))
mp.LSTM(512, 512)([[[0] * 512] * 8] * 8)
workers = set(os.listdir("/proc/self/task")) - others
free = all(os.sched_getaffinity(int(worker)) == before for worker in workers)
print(mp.get_num_threads(), free, bool(workers))
"""
LLVM = "import ctypes, ctypes.util; ctypes.CDLL(ctypes.util.find_library('omp')).omp_get_max_threads()"


@needs_two_processors
@pytest.mark.parametrize("order", ["{}; import mklpack as mp", "import mklpack as mp; {}"])
@pytest.mark.parametrize("neighbour", ["import torch", pytest.param(LLVM, marks=needs_libomp, id="libomp")])
def test_our_threads_are_not_tied_with_the_caller(order, neighbour):
    script = f"import os; before = os.sched_getaffinity(0); {order.format(neighbour)}"
    count = run("import mklpack; print(mklpack.get_num_threads())")
    assert run(script + WORKERS, OMP_PROC_BIND="true") == f"{count} True {count != '1'}"


def test_a_limit_from_outside_holds_under_openmp_too():
    script = """
import ctypes, os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
ctypes.CDLL("libgomp.so.1")
import mklpack
print(mklpack.get_num_threads())
"""
    assert run(script, OMP_PROC_BIND="true") == "1"
