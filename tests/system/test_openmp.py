"""mklpack beside OpenMP runtimes, which may end the process or tie its threads to processors."""

import ctypes.util
import os
from importlib import metadata

import pytest
from workload import run

import mklpack as mp
from mklpack._base import system

needs_mkl = pytest.mark.skipif(not mp.info()["mkl_version"], reason="there is no MKL")
needs_libomp = pytest.mark.skipif(not ctypes.util.find_library("omp"), reason="there is no libomp")
needs_two_processors = pytest.mark.skipif(len(system.processors()) < 2, reason="there is one processor")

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
@pytest.mark.parametrize("variables", [{}, {"MKL_THREADING_LAYER": "SEQUENTIAL"}], ids=str)
def test_llvms_openmp_after_mkl(variables):
    script = """
import ctypes, ctypes.util, workload
before = workload.results("mkl")
llvm, seen = ctypes.CDLL(ctypes.util.find_library("omp")), set()
region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.add(llvm.omp_get_thread_num()))
llvm.GOMP_parallel(region, None, 2, 0)
workload.assert_results(workload.results("mkl"), before)
print(seen)
"""
    assert run(script, **variables) == "{0, 1}"


ONE_POOL = """
import torch
from mklpack.torch import accelerate
from workload import also_in_child, count_threads

torch.set_num_threads(3)
plain, x = torch.nn.GRU(256, 256).requires_grad_(False), torch.randn(32, 16, 256)
want = plain(x)[0]
torch.ones(1 << 20).sum()
before, model = count_threads(), accelerate(plain)

def check():
    assert abs(model(x)[0].numpy() - want.numpy()).max() < 1e-5

check()
print(before >= 3, count_threads() - before)
also_in_child(check)
check()
assert torch.ones(1 << 20).sum() == 1 << 20
"""


@needs_mkl
@pytest.mark.parametrize("first", ["LD_PRELOAD", "our mkl backend", "Intel's mkl module"])
def test_the_pool_that_pytorch_uses_is_the_one_borrowed(first):
    script, variables = "", {}
    if first == "LD_PRELOAD":
        (intel,) = (file.locate() for file in metadata.files("intel-openmp") if file.name == "libiomp5.so")
        variables = {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {intel}"}
    elif first == "our mkl backend":
        script = "import mklpack; mklpack.Linear(2, 2, backend='mkl')([1, 2])"
    else:
        script = "import mkl; mkl.get_max_threads()"
    assert run(script + ONE_POOL, **variables) == "True 0"


@needs_mkl
def test_mkl_starts_no_second_copy_of_openmp_even_before_pytorch_is_imported():
    script = """
import workload
from mklpack._base import system
workload.results("mkl")
import torch
torch.ones(1 << 20).sum()
print(len(system.loaded_libraries("libiomp5md")))
"""
    assert run(script) == "1"


@needs_mkl
def test_a_fork_while_another_thread_loads_mkl():
    script = """
import os, signal, sys, threading, time
import mklpack as mp

def slow_disk(event, arguments):
    if event == "import" and arguments[0] == "mklpack._bindings.numpy.mkl":
        importing.set()
        time.sleep(0.2)

importing = threading.Event()
sys.addaudithook(slow_disk)
threading.Thread(target=mp.info).start()
assert importing.wait(60)
if not os.fork():
    signal.alarm(30)
    mp.Linear(2, 2, backend="mkl")([1, 2])
    os._exit(0)
print(os.wait()[1])
"""
    assert run(script) == "0"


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
