"""The Convolution node at the edges of what it takes, beside ONNX Runtime's own operators."""

import numpy as np
import pytest
from onnx import helper
from onnx_sessions import RECENT, assert_same_error, assert_same_outputs, check, floats, model_of, plain

STORED = {"w": floats(24, 24, 4, scale=0.1), "b": floats(24), "pads": np.array([0, 0, 5, 0, 0, 1])}
FEEDS = {"x": floats(2, 24, 90)}
NODES = {
    "plain": [helper.make_node("Conv", ["x", "w", "b"], ["y"])],
    "padded": [helper.make_node("Conv", ["x", "w", "b"], ["y"], pads=[7, 9], strides=[2])],
    "same": [helper.make_node("Conv", ["x", "w"], ["y"], auto_pad="SAME_LOWER", strides=[2])],
    "cut": [helper.make_node("ConvTranspose", ["x", "w", "b"], ["y"], pads=[5, 2], strides=[2])],
    "reflected": [
        helper.make_node("Pad", ["x", "pads"], ["padded"], mode="reflect"),
        helper.make_node("Conv", ["padded", "w"], ["y"]),
    ],
}


def sessions(name):
    model = model_of(NODES[name], STORED, FEEDS)
    return check(model, FEEDS, "Convolution"), plain(model)


@RECENT
@pytest.mark.parametrize("name", NODES)
@pytest.mark.parametrize("shape", [(0, 24, 9), *((1, 24, length) for length in (0, 1, 3, 4, 5, 6))])
def test_short_and_empty_inputs_give_the_same_result_or_kind_of_error(name, shape):
    ours, theirs = sessions(name)
    feeds = {"x": floats(*shape)}
    try:
        theirs.run(None, feeds)
    except Exception:
        assert_same_error(ours, theirs, feeds, "too short")
    else:
        assert_same_outputs(ours, theirs, feeds)


@RECENT
@pytest.mark.parametrize("name", ["plain", "cut"])
@pytest.mark.parametrize("shape", [(1, 23, 9), (24, 9), (1, 24, 9, 1)])
def test_a_wrong_shape_is_the_same_kind_of_error(name, shape):
    assert_same_error(*sessions(name), {"x": floats(*shape)}, "X")
