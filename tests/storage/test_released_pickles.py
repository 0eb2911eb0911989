"""Pickles that a released version wrote still open, and give the answers that they gave."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close

import mklpack as mp
from mklpack.torch._swaps.base import installed_swap

PICKLES = sorted((Path(__file__).parent / "files").glob("*.pickle"))


def answer(stored, x):
    if isinstance(stored, torch.nn.Module):
        with torch.no_grad():
            return stored(torch.from_numpy(x.copy()))[0].numpy()
    if isinstance(stored, mp.Gradients):
        return stored.input
    if isinstance(stored, mp.Stream):
        return stored.run(x)
    if isinstance(stored, mp.PackedWeight):
        return x @ stored
    y = stored(x)
    return y if isinstance(y, np.ndarray) else y[0]


def opened(name):
    return pickle.loads((Path(__file__).parent / "files" / name).read_bytes())


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.stem)
def test_a_released_pickle_gives_its_answer(native, path):
    stored = opened(path.name)
    # Whether bfloat16 rounds the rows too depends on the instruction set.
    tolerance = 1e-2 if "bfloat16" in path.stem else 1e-6
    assert_close(answer(stored["object"], stored["x"]), stored["y"], tolerance)
    again = pickle.loads(pickle.dumps(opened(path.name)["object"]))
    assert_close(answer(again, stored["x"]), stored["y"], tolerance)


ACCELERATED = {
    "pickle1_accelerated": (False, None),
    "pickle1_accelerated_frozen": (True, None),
    "pickle2_accelerated": (False, None),
    "pickle2_accelerated_cell": (True, None),
    "pickle2_accelerated_frozen": (True, None),
    "pickle2_accelerated_int16": (True, "int16"),
    "pickle2_accelerated_linear": (True, None),
}


@pytest.mark.parametrize("name", ACCELERATED)
def test_an_accelerated_model_comes_back_accelerated(name):
    stored = opened(f"{name}.pickle")
    for model in stored["object"], pickle.loads(pickle.dumps(stored["object"])):
        answer(model, stored["x"])
        swaps = [swap for module in model.modules() if (swap := installed_swap(module))]
        assert {(swap.frozen, swap.precision) for swap in swaps} == {ACCELERATED[name]}
        for swap in swaps:
            if not isinstance(swap.module(), torch.nn.Linear):  # of which PyTorch may keep a small one
                assert swap.ran_in == (swap.precision or "float32")


@pytest.mark.parametrize("name", ["pickle1_gradients", "pickle1_accelerated_frozen"])
def test_a_pickle_opens_before_mklpack_is_imported(name):
    path = Path(__file__).parent / "files" / f"{name}.pickle"
    subprocess.run(
        [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"],
        input=path.read_bytes(),
        check=True,
    )


def test_a_released_pickle_keeps_its_options_and_attributes():
    layer = opened("pickle1_lstm.pickle")["object"]
    assert (layer.note, layer.dropout, layer.clip, layer.proj_size) == ("kept", 0.25, 3.0, 2)
