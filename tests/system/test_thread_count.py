"""The default thread count follows the host's limits, and threadpoolctl can lower it."""

import pytest
import threadpoolctl
from workload import run

import mklpack as mp
from mklpack._base import system
from mklpack._base.threads import _default_count

V1 = "4:cpuset:/\n3:cpu,cpuacct:/pod/box\n0::/\n"
V2 = "0::/pod/box\n"


def v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{folder}/cpu.cfs_period_us": "100000\n"}


# The text of /proc/self/cgroup, the files under /sys/fs/cgroup, and the count on 16 processors.
HOSTS = {
    "no cgroups": (None, {}, 16),
    "v2 unlimited": (V2, {"pod/box/cpu.max": "max 100000\n"}, 16),
    "v2": (V2, {"pod/box/cpu.max": "400000 100000\n"}, 4),
    "v2 rounded up": (V2, {"pod/box/cpu.max": "125000 50000\n"}, 3),
    "v2 under one processor": (V2, {"pod/box/cpu.max": "1000 100000\n"}, 1),
    "v2 above the affinity": (V2, {"pod/box/cpu.max": "6400000 100000\n"}, 16),
    "v2 tighter parent": (V2, {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "200000 100000"}, 2),
    "v2 tighter sibling": (V2, {"pod/other/cpu.max": "100000 100000"}, 16),
    "v2 namespace": ("0::/\n", {"cpu.max": "300000 100000\n"}, 3),
    "v1 unlimited": (V1, v1("pod/box", -1), 16),
    "v1": (V1, v1("pod/box", 500000), 5),
    "v1 own group at the top": (V1, v1(".", 200000), 2),
    "nonsense": ("what\n\n" + V2, {"pod/box/cpu.max": "100000 0", "pod/cpu.max": "a b c"}, 16),
}


@pytest.fixture
def sixteen_processors(monkeypatch):
    monkeypatch.setattr(system, "processors", lambda: set(range(16)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(("groups", "files", "count"), HOSTS.values(), ids=HOSTS)
def test_cpu_quota(sixteen_processors, tmp_path, groups, files, count):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _default_count(tmp_path) == count


@pytest.mark.parametrize(
    ("value", "count"),
    [("3", 3), (" 4 ", 4), ("5,2", 5), ("64", 16), ("", 16), ("0", 16), ("-2", 16), ("2.5", 16), ("all", 16)],
)
def test_omp_num_threads(sixteen_processors, monkeypatch, tmp_path, value, count):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert _default_count(tmp_path) == count


def test_affinity():
    script = """
import probes
probes.use_one_processor()
import mklpack as mp
print(mp.get_num_threads())
"""
    assert run(script, OMP_NUM_THREADS="8") == "1"


@pytest.mark.parametrize("order", ["threadpoolctl, mklpack", "mklpack, threadpoolctl"])
def test_threadpoolctl_limits_the_threads_that_really_start(order):
    script = f"""
import {order}, workload
mklpack.set_num_threads(3)
for limit in 1, 2:
    with threadpoolctl.threadpool_limits(limit):
        before = workload.count_threads()  # NumPy's BLAS may just have started some
        for backend in workload.backends():
            workload.results(backend)
        print(mklpack.get_num_threads(), 1 + workload.count_threads() - before)
print(mklpack.get_num_threads())
"""
    assert run(script).splitlines() == ["1 1", "2 2", "3"]


def test_threadpoolctl_lists_the_pool_and_can_pick_it_out(threads):
    (pool,) = (pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "mklpack")
    assert pool["num_threads"] == threads
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        assert mp.get_num_threads() == threads
    with threadpoolctl.threadpool_limits(1, user_api="mklpack"):
        assert mp.get_num_threads() == 1


def test_importing_starts_no_thread_and_leaves_the_environment_alone():
    script = """
import os, sys, numpy, probes
before = dict(os.environ), probes.count_threads()
import mklpack
assert (dict(os.environ), probes.count_threads()) == before
print("threadpoolctl" in sys.modules)
"""
    assert run(script) == "False"
