"""What one door accepts or refuses, the others do too, each with its own kind of error."""

import contextlib
from functools import partial

import numpy as np
import onnx_models
import pytest
import torch
from capi import api
from doors import by_cimport, by_numpy, by_onnxruntime, by_pytorch
from doors.case import Case
from onnx_sessions import options_with
from support import assert_close
from torch import nn

import mklpack as mp
import mklpack.onnx
import mklpack.torch

STEPS, BATCH, INPUTS, HIDDEN = onnx_models.T, onnx_models.N, onnx_models.FEATURES, onnx_models.H
X = np.random.default_rng(0).standard_normal((STEPS, BATCH, INPUTS), np.float32)
MODEL = onnx_models.make_model(
    [onnx_models.recurrent_node("GRU", ["X", "W", "R", "B", "sequence_lens"], linear_before_reset=1)],
    onnx_models.random_weights("GRU"),
    {"X": X, "sequence_lens": np.zeros(BATCH, np.int32)},
)


class Refused(Exception):
    pass


@contextlib.contextmanager
def refusing_by(*errors):
    try:
        yield
    except errors as error:
        raise Refused(str(error)) from error


def layer():
    (gru,) = mklpack.onnx.load_layers(MODEL).values()
    return gru


def in_numpy(**arguments):
    with refusing_by(ValueError):
        return layer()(X, **arguments)[0]


def in_a_stream(**arguments):
    with refusing_by(ValueError):
        return layer().stream(BATCH).run(X, **arguments)


def in_cimport(lengths=None, resets=None):
    y = np.empty((STEPS, BATCH, HIDDEN), np.float32)
    lengths = None if lengths is None else np.array(lengths, np.intp)
    resets = None if resets is None else np.array(resets, np.uint8)
    with by_cimport.handle_of(layer()) as handle:
        status = api.layer_forward_f32(handle, X, *X.shape, lengths, resets, y, HIDDEN, None, None, 0, None)
    if status == api.STATUS_BAD_ARGUMENT:
        raise Refused("lengths")
    assert status == api.STATUS_OK
    return y


def in_pytorch(**arguments):
    module = mklpack.torch.GRU(INPUTS, HIDDEN)
    module.load_state_dict({name: torch.tensor(array) for name, array in layer().state_dict().items()})
    with torch.no_grad(), refusing_by(ValueError):
        return module(
            torch.from_numpy(X), **{name: torch.tensor(value) for name, value in arguments.items()}
        )[0]


def in_onnx_runtime(lengths):
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    session = mklpack.onnx.accelerate(MODEL, options_with())
    with refusing_by(InvalidArgument):
        return session.run(["Y"], {"X": X, "sequence_lens": np.array(lengths, np.int32)})[0][:, 0]


WITH_RESETS = [in_numpy, in_a_stream, in_cimport, in_pytorch]
WITH_LENGTHS = [*WITH_RESETS, in_onnx_runtime]


@pytest.mark.parametrize("door", WITH_LENGTHS)
def test_lengths_may_be_from_zero_to_all_steps(best_engine, door):
    lengths = [STEPS, 0, 1]
    feeds = {"X": X, "sequence_lens": np.array(lengths, np.int32)}
    assert_close(door(lengths=lengths), onnx_models.runtime(MODEL, feeds)[0][:, 0], 1e-5)


@pytest.mark.parametrize("bad", [-1, STEPS + 1])
@pytest.mark.parametrize("door", WITH_LENGTHS)
def test_a_length_beyond_those_is_refused(door, bad):
    message = "lengths" if door is in_cimport else f"must be from 0 to {STEPS}, got {bad}"
    with pytest.raises(Refused, match=message):
        door(lengths=[1, bad, 1])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("door", WITH_RESETS)
def test_resets_may_be_zeros_and_ones(best_engine, door, dtype):
    resets, want = np.zeros((STEPS, BATCH), dtype), layer()(X)[0]
    resets[2, 1], want[2:, 1] = 1, layer()(X[2:, 1])[0]
    assert_close(door(resets=resets), want, 1e-6)


@pytest.mark.parametrize("bad", [2, -1, 0.5, np.nan])
@pytest.mark.parametrize("door", [in_numpy, in_a_stream, in_pytorch])
def test_other_numbers_are_no_resets(door, bad):
    """The Cython interface takes bytes, each of which is true or false as in C."""
    with pytest.raises(Refused, match="resets must hold booleans, or only 0 and 1"):
        door(resets=np.full((STEPS, BATCH), bad))


NARROWING = [by_numpy, by_pytorch, by_onnxruntime]
SMALL = Case(partial(nn.GRU, 3, 5), (2, 1, 3), ())
LONG_SUM = Case(partial(nn.Linear, 2**17 + 1, 16), (2, 2**17 + 1), (), bounded=True)


@pytest.mark.parametrize("name", ["float16", "int4", ""])
@pytest.mark.parametrize("door", NARROWING)
def test_an_unknown_precision_is_refused_with_the_same_choices(door, name):
    with pytest.raises(ValueError, match="precision") as error:
        door.infer(SMALL, name)
    assert all(choice in str(error.value) for choice in ("float32", "int16", "bfloat16", "int8"))


def test_float32_is_a_precision():
    assert mp.GRU(3, 5).quantize("float32").precision is None
    for door in NARROWING:
        assert_close(door.infer(SMALL, "float32")["y"], SMALL.outputs["y"], 1e-6)


@pytest.mark.parametrize("door", NARROWING)
def test_int8_on_a_sum_that_could_overflow_is_int16(best_engine, door):
    y = door.infer(LONG_SUM, "int8")["y"]
    np.testing.assert_array_equal(y, door.infer(LONG_SUM, "int16")["y"])
    assert_close(y, LONG_SUM.outputs["y"], 3e-4)
