"""Choosing a backend, an instruction set and a thread count, by call and by environment."""

import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mklpack as mp

MAKERS = {
    "PackedWeight": lambda **options: mp.PackedWeight(np.eye(3), **options),
    "RNN": lambda **options: mp.RNN(3, 3, **options),
    "LSTM": lambda **options: mp.LSTM(3, 3, **options),
    "GRU": lambda **options: mp.GRU(3, 3, **options),
    "Linear": lambda **options: mp.Linear(3, 3, **options),
    "BatchNorm": lambda **options: mp.BatchNorm(3, **options),
}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
ISAS = ["generic", "avx2", "avx512"]


@pytest.fixture(autouse=True)
def restore_settings():
    backend, count = mp.get_backend(), mp.get_num_threads()
    yield
    mp.set_backend(backend)
    mp.set_num_threads(count)


def python(code, **variables):
    """Runs `code` in a fresh interpreter, where only `variables` steer mklpack."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MKLPACK_", "OMP_"))}
    command = [sys.executable, "-c", f"import json, sys, mklpack as mp\n{code}"]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True, check=False)


@functools.cache
def fresh_info(**variables):
    process = python("mp.LSTM(3, 3)([[1, 2, 3]]); print(json.dumps(mp.info()))", **variables)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@each_maker
def test_an_object_takes_the_default_backend_and_keeps_it(engine, make):
    made = make()
    assert made.backend == mp.get_backend() == mp.info()["backend"] == engine.backend
    mp.set_backend("native")
    assert (made.backend, make().backend) == (engine.backend, "native")


@each_maker
def test_the_backend_argument_overrides_the_default(engine, make):
    mp.set_backend("native")
    assert make(backend=engine.backend).backend == engine.backend
    assert mp.get_backend() == "native"


def test_a_layer_computes_on_its_own_backend_whatever_the_default(engine):
    layer, x = mp.LSTM(40, 40, rng=0), np.random.default_rng(0).standard_normal((5, 3, 40))
    want, _ = layer(x)
    for default in ("native", "auto"):
        mp.set_backend(default)
        layer.load_state_dict(layer.state_dict())
        assert layer.backend == engine.backend
        np.testing.assert_array_equal(layer(x)[0], want)


@pytest.mark.parametrize("name", ["cuda", "", 1])
def test_an_unknown_backend_is_refused(name):
    before = mp.get_backend()
    with pytest.raises(ValueError, match=r"backend.*native"):
        mp.set_backend(name)
    for make in MAKERS.values():
        with pytest.raises(ValueError, match=r"backend.*native"):
            make(backend=name)
    assert mp.get_backend() == before


def test_auto_is_mkl_on_intel_and_native_elsewhere():
    info = fresh_info()
    want = "mkl" if "Intel" in info["cpu"] and info["mkl_version"] else "native"
    assert info["backend"] == want
    assert mp.GRU(3, 3, backend="auto").backend == want
    mp.set_backend("auto")
    assert mp.get_backend() == want


def test_info_describes_the_engine(engine):
    mp.set_num_threads(3)
    info = mp.info()
    assert json.loads(json.dumps(info)) == info
    assert (info["backend"], info["threads"]) == (engine.backend, 3)
    assert info["cpu"]
    assert info["reason"]
    assert engine.isa.startswith(info["isa"])
    assert (info["mkl_version"] is None) != (info["mkl_error"] is None)


def test_the_environment_sets_the_backend(engine):
    assert fresh_info(MKLPACK_BACKEND=engine.backend)["backend"] == engine.backend


def test_the_environment_caps_the_instruction_set_and_never_raises_it():
    best = fresh_info()["isa"]
    for cap in ISAS:
        assert fresh_info(MKLPACK_MAX_ISA=cap)["isa"] == min(cap, best, key=ISAS.index)


def test_a_plain_cap_leaves_out_the_dot_products():
    script = "from mklpack._bindings.numpy import engine; print(engine.get_instruction_set())"
    assert python(script, MKLPACK_MAX_ISA="avx2-plain").stdout.strip() in ("avx2", "generic")


@pytest.mark.parametrize("variable", ["MKLPACK_BACKEND", "MKLPACK_MAX_ISA"])
def test_a_misspelt_variable_stops_the_import(variable):
    process = python("", **{variable: "fastest"})
    assert process.returncode == 1
    last_line = process.stderr.splitlines()[-1]
    assert variable in last_line
    assert "fastest" in last_line


def test_empty_variables_count_as_unset():
    assert fresh_info(MKLPACK_BACKEND="", MKLPACK_MAX_ISA="") == fresh_info()


def test_the_environment_sets_the_thread_count():
    assert fresh_info(OMP_NUM_THREADS="1")["threads"] == 1


@pytest.mark.parametrize("count", [1, 2, np.int64(5)])
def test_the_thread_count_holds_for_every_python_thread(count):
    mp.set_num_threads(count)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(mp.get_num_threads).result() == mp.get_num_threads() == count


@pytest.mark.parametrize(
    ("count", "error"),
    [
        (0, ValueError),
        (-1, ValueError),
        (2**40, ValueError),
        (1.5, TypeError),
        ("2", TypeError),
        (None, TypeError),
    ],
)
def test_a_bad_thread_count_is_refused(count, error):
    mp.set_num_threads(2)
    with pytest.raises(error):
        mp.set_num_threads(count)
    assert mp.get_num_threads() == 2
