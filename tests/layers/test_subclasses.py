"""A copy of a user's subclass keeps the attributes that its answers depend on."""

import copy
import pickle

import numpy as np
import pytest
from hostile import values
from support import assert_close

import mklpack as mp

X = values((3, 4))


class Scaling:
    def __init__(self, *arguments):
        self._scale = 3.0
        super().__init__(*arguments)
        self.__shift = 1.0

    def answer(self):
        y = X @ self if isinstance(self, mp.PackedWeight) else self(X)
        return self._scale * (y[0] if isinstance(y, tuple) else y) + self.__shift


class GRU(Scaling, mp.GRU):
    pass


class Linear(Scaling, mp.Linear):
    __slots__ = "_scale", "_unused"


class BatchNorm(Scaling, mp.BatchNorm):
    pass


class PackedWeight(Scaling, mp.PackedWeight):
    pass


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
@pytest.mark.parametrize("obj", [GRU(4, 5), Linear(4, 5), BatchNorm(4), PackedWeight(X.T)], ids=type)
def test_copies(obj, copier):
    twin = copier(copier(obj))
    np.testing.assert_array_equal(twin.answer(), obj.answer())
    assert twin._user_attributes() == {"_scale": 3.0, "_Scaling__shift": 1.0}


class Stream(mp.Stream):
    def __init__(self, scale):
        super().__init__(mp.GRU(4, 5), 3)
        self._scale = scale


def test_a_stream():
    stream = Stream(3.0)
    twin = pickle.loads(pickle.dumps(stream))
    assert (type(twin), vars(twin).keys(), twin._scale) == (Stream, vars(stream).keys(), 3.0)
    np.testing.assert_array_equal(twin.step(X), stream.step(X))


@pytest.mark.parametrize("cls", [GRU, Linear])
def test_quantize(cls):
    layer = cls(4, 5)
    assert_close(layer.quantize("bfloat16").answer(), layer.answer(), 0.02)


class Doubled(mp.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Inheriting(Doubled):
    pass


class WithConstant(mp.GRU):
    scale = 3.0


def labelled():
    layer = mp.BatchNorm(4)
    layer.label = "first"
    return layer


@pytest.mark.parametrize(
    ("layer", "lost"),
    [
        (GRU(4, 5), "answer.*_scale"),
        (Linear(4, 5), "_scale"),
        (Doubled(4, 5), "__call__"),
        (Inheriting(4, 5).quantize("int8"), "__call__"),
        (WithConstant(4, 5), "scale"),
        (labelled(), "label"),
    ],
    ids=type,
)
def test_a_file_refuses_what_it_would_lose(tmp_path, layer, lost):
    with pytest.raises(TypeError, match=rf"obj\['a'\].*plain.*{lost}.*state_dict"):
        mp.save(tmp_path / "file", {"a": layer})
    assert not list(tmp_path.iterdir())


class Preset(mp.GRU):
    """Only a constructor."""

    size: int

    def __init__(self):
        super().__init__(4, 5)


def test_a_file_takes_a_subclass_that_only_picks_options(tmp_path):
    layer = copy.deepcopy(Preset())
    mp.save(tmp_path / "file", layer)
    np.testing.assert_equal(mp.load(tmp_path / "file")(X), layer(X))
