"""Arguments as people really pass them give the plain form's answer, or an error that names the cause."""

from collections import deque

import numpy as np
import pytest
import torch
from hostile import values

import mklpack as mp

X = values((3, 4)).astype(np.float32)


def loaded(weight):
    layer = mp.Linear(4, 3, bias=False)
    layer.load_state_dict({"weight": weight})
    return layer.state_dict()


def backward(layer, dy):
    return layer.backward(layer.forward(X)[1], dy).input


# Each takes an array shaped as X.
CALLS = {
    "x": lambda a: mp.GRU(4, 4, rng=0)(a),
    "forward": lambda a: mp.LSTM(4, 4, rng=0).forward(a)[0],
    "state": lambda a: mp.GRU(4, 4, 3, rng=0)(X, a),
    "c": lambda a: mp.LSTM(4, 4, 3, rng=0)(X, (None, a)),
    "dy": lambda a: backward(mp.RNN(4, 4, rng=0), a),
    "step": lambda a: mp.GRU(4, 4, rng=0).stream(3).step(a),
    "run": lambda a: mp.GRU(4, 4, rng=0).stream().run(a),
    "Linear": lambda a: mp.Linear(4, 4, rng=0)(a),
    "Linear's dy": lambda a: backward(mp.Linear(4, 4, rng=0), a),
    "BatchNorm": lambda a: mp.BatchNorm(4)(a),
    "packing": lambda a: X.T @ mp.PackedWeight(a),
    "matmul": lambda a: mp.PackedWeight(X.T).matmul(a),
    "tanh": mp.tanh,
    "tanh_backward": lambda a: mp.tanh_backward(X, a),
    "softmax": mp.softmax,
    "load_state_dict": loaded,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_masked_entry_is_refused(name):
    masked = np.ma.masked_greater(X, 0)
    for given in masked, list(masked), deque(masked), [list(row) for row in masked]:
        with pytest.raises(TypeError, match="masked entries"):
            CALLS[name](given)
    np.testing.assert_equal(CALLS[name](np.ma.masked_invalid(X)), CALLS[name](X))


def test_masked_lengths_and_outputs_are_refused():
    with pytest.raises(TypeError, match=r"lengths.*masked"):
        mp.GRU(4, 4)(X[:, None], lengths=np.ma.masked_equal([2], 2))
    for call in mp.tanh, mp.Linear(4, 4), mp.GRU(4, 4).stream(3).step, mp.PackedWeight(X.T @ X).matmul:
        with pytest.raises(TypeError, match=r"out.*masked"):
            call(X, out=np.ma.masked_greater(X, 0))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tensors_are_read_as_their_values(name, dtype):
    tensor = torch.tensor(X).to(dtype).requires_grad_()
    want = CALLS[name](tensor.detach().float().numpy())
    for given in tensor, list(tensor), deque(tensor), torch.nn.Parameter(tensor):
        np.testing.assert_equal(CALLS[name](given), want)


@pytest.mark.parametrize("tensor", [torch.ones(3, 4, device="meta"), torch.ones(3, 4).to_sparse()])
def test_a_tensor_without_plain_values_names_the_argument(tensor):
    with pytest.raises(TypeError, match="x cannot be read as an array"):
        mp.GRU(4, 4)(tensor)


@pytest.mark.parametrize("convert", [list, np.float16, np.float64, torch.tensor])
def test_whole_floats_count_as_integers(convert):
    layer, x = mp.GRU(4, 4, rng=0), values((3, 2, 4))
    np.testing.assert_equal(layer(x, lengths=convert([3.0, 1.0])), layer(x, lengths=[3, 1]))
    np.testing.assert_equal(layer(X, offsets=convert([0.0, 1.0, 3.0])), layer(X, offsets=[0, 1, 3]))
    for bad in 1.5, np.nan, np.inf:
        with pytest.raises(ValueError, match=f"lengths must hold integers, got {bad}"):
            layer(x, lengths=convert([3.0, bad]))


def test_names_may_be_spelled_as_other_libraries_do():
    assert mp.RNN(2, 2, nonlinearity="ReLU").nonlinearity == "relu"
    assert mp.GRU(2, 2, activations=["Hardsigmoid", "LeakyReLU"]).activations == (
        "hard_sigmoid",
        "leaky_relu",
    )
    assert mp.Linear(2, 2, backend="Native").quantize("INT8").precision == "int8"
    np.testing.assert_equal(mp.gelu(X, approximate="Tanh"), mp.gelu(X, approximate="tanh"))
    if mp.info()["mkl_version"]:
        assert mp.Linear(2, 2, backend="MKL").backend == "mkl"
        mp.set_backend("MKL")
        assert mp.get_backend() == "mkl"


@pytest.mark.parametrize("layer", [mp.GRU(2, 2), mp.Linear(2, 2), mp.BatchNorm(2)], ids=type)
@pytest.mark.parametrize("prefix", ["typo.", "", "part"])
def test_loading_nothing_is_an_error_even_without_strict(layer, prefix):
    arrays = {f"part.{name}": array for name, array in layer.state_dict().items()}
    with pytest.raises(ValueError, match=rf"prefix '{prefix}'.*none of.*'part\."):
        layer.load_state_dict(arrays, prefix=prefix, strict=False)
