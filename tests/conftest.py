"""Fixtures that run a test on each backend, instruction set and thread count."""

import os
import random
import sys
from typing import NamedTuple

import numpy as np
import pytest
from lacking import lacked_by

import mklpack as mp
from mklpack._base import backends
from mklpack._bindings.numpy import engine as core

# The peers report their use over the network unless told not to.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

# tools/processors names the builds that it is testing; otherwise all that run here are, and MKL.
CHOSEN = os.environ.get("MKLPACK_TEST_BUILDS", "").split()
BUILDS = CHOSEN or core.instruction_sets()


def pytest_collection_modifyitems(items):
    for test in items:
        if need := lacked_by(test):
            test.add_marker(pytest.mark.skip(reason=f"it needs {need}"), append=False)


def seed_pytorch():
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


# These two are for the data of modules, and of the fixtures that tests share.
def pytest_collectstart():
    seed_pytorch()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    seed_pytorch()


@pytest.fixture(autouse=True)
def the_same_numbers_every_time():
    """Even in layers that are given no `rng`, and whichever tests have run before."""
    seed_pytorch()
    seeds, default_rng = random.Random(0), np.random.default_rng

    def seeded(seed=None):
        return default_rng(seeds.getrandbits(64) if seed is None else seed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np.random, "default_rng", seeded)
        yield


@pytest.fixture(autouse=True)
def forget_what_was_compiled():
    """torch.compile gives a function only eight graphs, which tests would otherwise take from each other."""
    yield
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()


class Engine(NamedTuple):
    backend: str
    isa: str


def native_engines():
    """Builds of one width differ only in their narrow products; `every_build` has the others."""
    best = {}
    for name in BUILDS:
        best.setdefault(name.partition("+")[0], name)
    if "avx512" in best:
        best.pop("emulated", None)
    return [Engine("native", name) for name in best.values()]


MKL = [Engine("mkl", BUILDS[0])] if not CHOSEN and mp.info()["mkl_version"] else []
GENERIC_MKL = [Engine("mkl", "generic")] if MKL else []  # the code around its narrow products has two builds


@pytest.fixture(autouse=True)
def keep_the_default_backend():
    before = backends._default  # which may be "auto", unlike get_backend()
    yield
    mp.set_backend(before)


def engine_id(engine):
    return engine.isa if engine.backend == "native" else "mkl" if engine in MKL else f"mkl on {engine.isa}"


def engine_fixture(name, engines):
    @pytest.fixture(name=name, params=engines, ids=engine_id)
    def fixture(request):
        isa = core.get_instruction_set()
        mp.set_backend(request.param.backend)
        core.set_instruction_set(request.param.isa)
        yield request.param
        core.set_instruction_set(isa)

    return fixture


engine = engine_fixture("engine", native_engines() + MKL)
native = engine_fixture("native", native_engines())
# For whole models, which take too long on the generic and emulated builds.
best_engine = engine_fixture("best_engine", native_engines()[:1] + MKL)
every_build = engine_fixture("every_build", [Engine("native", name) for name in BUILDS] + MKL + GENERIC_MKL)


@pytest.fixture(params=[1, 2, 3], ids="threads={}".format)
def threads(request):
    before = mp.get_num_threads()
    mp.set_num_threads(request.param)
    yield request.param
    mp.set_num_threads(before)


@pytest.fixture
def on_threads():
    """Calls a function on a given number of threads."""
    before = mp.get_num_threads()

    def call(count, function, *arguments):
        mp.set_num_threads(count)
        return function(*arguments)

    yield call
    mp.set_num_threads(before)
