"""One table runs each operator through every door that has it, on both backends and at each precision."""

import itertools
from functools import partial

import numpy as np
import pytest
from doors import by_cimport, by_numpy, by_onnxruntime, by_pytorch
from doors.case import Case
from reference import assert_all_close, assert_all_equal
from torch import nn

from mklpack._bindings.numpy.engine import set_host_products_are_tuned

DOORS = {"numpy": by_numpy, "cimport": by_cimport, "pytorch": by_pytorch, "onnxruntime": by_onnxruntime}
ALL = tuple(DOORS)
NOT_ONNX = "numpy", "cimport", "pytorch"
HOSTS = "pytorch", "onnxruntime"

# Each is large enough to be worth taking from a host, and none is a whole number of vectors.
RECURRENT = {
    "rnn": Case(partial(nn.RNN, 21, 37), (9, 3, 21), ALL),
    "rnn, relu": Case(partial(nn.RNN, 21, 37, nonlinearity="relu", bias=False), (9, 1, 21), ALL),
    "lstm": Case(partial(nn.LSTM, 21, 37), (9, 3, 21), ALL),
    "lstm, deep and bidirectional": Case(partial(nn.LSTM, 21, 37, 2, bidirectional=True), (15, 7, 21), ALL),
    "lstm, projected": Case(partial(nn.LSTM, 21, 37, proj_size=19), (9, 3, 21), NOT_ONNX),
    "gru": Case(partial(nn.GRU, 21, 37, 2), (9, 3, 21), ALL),
    "gru, one step": Case(partial(nn.GRU, 21, 37), (1, 1, 21), ALL),
}
DENSE = {
    "linear, a few rows": Case(partial(nn.Linear, 701, 777), (3, 701), ALL, bounded=True),
    "linear, many rows": Case(partial(nn.Linear, 531, 1001, bias=False), (47, 3, 531), ALL, bounded=True),
}
CONVOLUTION = {
    "convolution": Case(partial(nn.Conv1d, 67, 70, 3, padding=1), (2, 67, 45), HOSTS, bounded=True),
    "convolution, strided": Case(partial(nn.Conv1d, 67, 70, 8, stride=4), (1, 67, 203), HOSTS, bounded=True),
    "convolution, dilated in groups": Case(
        partial(nn.Conv1d, 134, 140, 5, dilation=2, groups=2), (1, 134, 61), HOSTS, bounded=True
    ),
    "convolution, transposed": Case(
        partial(nn.ConvTranspose1d, 131, 70, 4, stride=2, padding=1), (1, 131, 45), HOSTS, bounded=True
    ),
}
NORM = {
    "batch norm of rows": Case(partial(nn.BatchNorm1d, 67), (2003, 67), ALL),
    "batch norm of sequences": Case(partial(nn.BatchNorm1d, 13), (5, 13, 2051), ALL),
    "instance norm": Case(partial(nn.InstanceNorm1d, 14, affine=True), (2, 14, 5003), HOSTS),
    "instance norm of one signal": Case(partial(nn.InstanceNorm1d, 1), (1, 1, 2**18 + 1), HOSTS),
}
POINTWISE = {name: Case(module, (1, 7, 20011), ALL) for module, name in by_numpy.FUNCTIONS.items()}
WITH_PRODUCTS = RECURRENT | DENSE | CONVOLUTION
CASES = WITH_PRODUCTS | NORM | POINTWISE
TRAINED = {name: case for name, case in CASES.items() if "numpy" in case.doors}
TRAINED_BY_PYTORCH_ITSELF = DENSE["linear, a few rows"], *POINTWISE.values()  # they would not gain

# The relative error of y. Below the first bound, a product cannot have been narrowed.
ERRORS = {"int16": (2e-6, 7e-4), "bfloat16": (1e-4, 1e-2), "int8": (3e-4, 3e-2)}
FLOAT32_ROUNDING = 1e-6


def each_of(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def pytorch_takes_live_weights(case, engine):
    """A Linear on `mkl` would be the very call that PyTorch makes."""
    return engine.backend == "native" or case not in DENSE.values()


@pytest.fixture(autouse=True)
def as_on_any_processor():
    """So that PyTorch's door takes the same calls everywhere."""
    before = set_host_products_are_tuned(False)
    yield
    set_host_products_are_tuned(before)


@each_of(CASES)
@pytest.mark.filterwarnings("ignore:ONNX export mode.*instance_norm:UserWarning")  # it has no stored means
def test_float32(best_engine, case):
    for door in case.doors:
        assert_all_close(DOORS[door].infer(case, "float32"), case.outputs, 1e-5)
    if pytorch_takes_live_weights(case, best_engine):
        assert_all_close(by_pytorch.infer(case, "float32", frozen=False), case.outputs, 1e-5)


@pytest.mark.parametrize("precision", ERRORS)
@each_of(WITH_PRODUCTS)
def test_a_precision_means_the_same_in_each_door(best_engine, case, precision):
    doors = [door for door in case.doors if door != "cimport" or case in RECURRENT.values()]
    results = {door: DOORS[door].infer(case, precision) for door in doors}
    errors = {door: distance(outputs["y"], case.outputs["y"]) for door, outputs in results.items()}
    least, most = ERRORS[precision]
    if len(case.x) == 1 and case in RECURRENT.values():
        least = 0  # a lone step from zeros has only its input product, which is kept wider
    if case in CONVOLUTION.values():
        least = 0  # it takes a wider precision where that has the quicker method
    assert all(least <= error <= most for error in errors.values()), errors
    for one, other in itertools.combinations(doors, 2):
        apart = distance(results[one]["y"], results[other]["y"])
        assert apart <= errors[one] / 3 + FLOAT32_ROUNDING, f"{one} and {other} round differently"


@pytest.mark.parametrize("precision", ["float32", *ERRORS])
@each_of(RECURRENT)
def test_packed_recurrent_weights_give_the_same_bits(case, precision):
    first, *others = (DOORS[door].infer(case, precision) for door in case.doors)
    for outputs in others:
        assert_all_equal(outputs, first)


@each_of(TRAINED)
def test_gradients(best_engine, case):
    found = [by_numpy.train(case), by_cimport.train(case)]
    if case not in TRAINED_BY_PYTORCH_ITSELF:
        found.append(by_pytorch.train(case, frozen=not pytorch_takes_live_weights(case, best_engine)))
    for gradients in filter(None, found):
        assert_all_close(gradients, case.gradients, 1e-4)
