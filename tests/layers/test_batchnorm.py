"""BatchNorm against two passes in float64. test_layer_contract.py has what all layers share."""

import functools
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from activation_reference import LAYOUTS, SPECS, differentiate, in_torch, noise, train
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_all_close, assert_all_equal
from support import assert_close

import mklpack as mp

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}

each_dtype = pytest.mark.parametrize("dtype", TOLERANCE)
each_mode = pytest.mark.parametrize("use_global_stats", [False, True], ids=["batch", "running"])
# Vectors run across the channels in the first, and along each channel in the second.
each_layout = pytest.mark.parametrize("shape", [(300, 5), (6, 5, 50)], ids=str)


def batch_norm(channels, **options):
    """A layer with random weights and statistics, which float32 holds exactly."""
    layer = mp.BatchNorm(channels, **options)
    weight, bias, mean, var = noise(0, 4, channels)
    arrays = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": var**2 + 0.5}
    layer.load_state_dict(arrays, strict=False)
    return layer


def reference(layer, x, dy, use_global_stats=False):
    """The output and the gradients, by autograd on the definition."""
    state = layer.state_dict()

    def normalize(x, weight=1, bias=0):
        x = x.movedim(layer.axis, -1)
        if use_global_stats:
            mean, var = (torch.tensor(state[name]).double() for name in ("running_mean", "running_var"))
        else:
            rows = x.reshape(-1, layer.num_features)
            mean = rows.mean(0)
            var = (rows - mean).square().mean(0)
        y = (x - mean) / (var + layer.eps).sqrt() * (weight**0 if layer.fix_gamma else weight) + bias
        return in_torch(layer.activation)(y).movedim(-1, layer.axis)

    return differentiate(
        normalize, dy, x=x, **{name: state[name] for name in ("weight", "bias") if layer.affine}
    )


def check(layer, x, dy, use_global_stats=False):
    want, tolerance = reference(layer, x, dy, use_global_stats), TOLERANCE[layer.dtype.name]
    assert_close(layer(x, use_global_stats=use_global_stats), want["y"], tolerance)
    assert_all_close(train(layer, x, dy, use_global_stats=use_global_stats), want, tolerance)


def data(*shape):
    return 2 * noise(1, *shape) + 1, noise(2, *shape)


# ---- Values and gradients ----


@each_dtype
@each_mode
def test_every_axis_of_two_to_five(engine, dtype, use_global_stats):
    for shape in (6, 9), (3, 7, 5), (3, 9, 1, 7), (2, 3, 7, 1, 9):
        for axis in range(-1, len(shape)):
            check(batch_norm(shape[axis], axis=axis, dtype=dtype), *data(*shape), use_global_stats)


# Each way of cutting an array into tiles: (before the channels, channels, after them).
TILINGS = {
    "one channel": (40, 1, 1),
    "one row": (1, 3, 5),
    "joined rows": (512, 3, 1),
    "joined rows with some left over": (1001, 7, 3),
    "joined rows in bands": (20_003, 9, 1),
    "bands": (700, 130, 1),
    "groups": (30, 1203, 1),
    "groups of short runs in bands": (100, 37, 47),
    "the shortest long runs": (5, 9, 48),
    "groups of long runs": (9, 70, 63),
    "groups of long runs in bands": (140, 3, 515),
    "runs longer than a tile": (2, 2, 70_001),
}


@pytest.mark.parametrize("shape", TILINGS.values(), ids=TILINGS)
def test_every_tiling(engine, shape):
    x, dy = data(*shape)
    check(batch_norm(shape[1]), x, dy)
    check(batch_norm(shape[1], activation="tanh", dtype="float64"), x, dy)
    check(batch_norm(shape[1], activation="elu"), x, dy, use_global_stats=True)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_each_activation(engine, spec):
    for shape, dtype, use_global_stats in itertools.product([(9, 19), (3, 2, 51)], TOLERANCE, [False, True]):
        layer = batch_norm(shape[1], activation=spec, dtype=dtype)
        if spec[0] == "sqrt":
            layer.load_state_dict({"bias": np.full(shape[1], 30)}, strict=False)
        check(layer, *data(*shape), use_global_stats)


@each_mode
def test_without_affine(engine, use_global_stats):
    layer = batch_norm(5, affine=False, eps=0.3)
    assert list(layer.state_dict()) == ["running_mean", "running_var", "num_batches_tracked"]
    check(layer, *data(7, 5), use_global_stats)


@each_mode
def test_fix_gamma_acts_as_one_and_has_no_gradient(engine, use_global_stats):
    (x, dy), layer = data(7, 5, 3), batch_norm(5, fix_gamma=True)
    check(layer, x, dy, use_global_stats)
    assert not train(layer, x, dy, use_global_stats=use_global_stats)["weight"].any()


def test_backward_with_running_statistics_by_hand(engine):
    layer = mp.BatchNorm(1, eps=1)
    layer.load_state_dict({"weight": [3], "bias": [5], "running_mean": [1], "running_var": [3]}, strict=False)
    got = train(layer, [[3], [7]], [[2], [4]], use_global_stats=True)
    assert_all_close(got, {"y": [[8], [14]], "x": [[3], [6]], "weight": [14], "bias": [6]}, 0)


@each_mode
@each_layout
@pytest.mark.parametrize("activation", [None, "tanh"])
def test_skipping_a_gradient_leaves_the_other(engine, use_global_stats, shape, activation):
    (x, dy), layer = data(*shape), batch_norm(5, activation=activation)
    _, tape = layer.forward(x, use_global_stats=use_global_stats)
    both = layer.backward(tape, dy)
    assert_array_equal(layer.backward(tape, dy, param_grad=False).input, both.input)
    assert_all_equal(layer.backward(tape, dy, input_grad=False).params, both.params)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_equals_a_contiguous_copy(layout):
    for shape in (6, 1), (4, 3, 5), (2, 7, 3, 4), (2, 9, 3, 2, 4):
        (x, dy), layer = data(*shape), batch_norm(shape[1])
        assert_array_equal(layer(layout(x)), layer(x))
        assert_all_equal(train(layer, layout(x), dy), train(layer, x, dy))
        assert_all_equal(train(layer, x, layout(dy)), train(layer, x, dy))


@each_mode
@each_layout
def test_out_may_be_strided_or_overlap_the_input(engine, use_global_stats, shape):
    layer = functools.partial(batch_norm(5, activation="relu"), use_global_stats=use_global_stats)
    original = data(*shape)[0]
    for choose in np.zeros_like, np.asfortranarray, lambda x: x, lambda x: x.base[1:]:
        x = np.concatenate([original, original[:1]])[:-1]
        out = choose(x)
        assert layer(x, out=out) is out
        assert_array_equal(out, layer(original))


# ---- Hard inputs ----


@each_layout
@pytest.mark.parametrize("offset", [1e4, 1e6])
@pytest.mark.parametrize("activation", [None, "tanh"])
def test_unit_noise_on_a_large_offset(engine, shape, offset, activation):
    check(batch_norm(5, activation=activation), noise(1, *shape) + np.float32(offset), noise(2, *shape))


@each_layout
def test_a_gradient_on_a_large_offset(engine, shape):
    check(batch_norm(5, affine=False), noise(1, *shape), noise(2, *shape) + np.float32(1e4))


@each_dtype
def test_an_outlier_in_first_place_does_not_spoil_the_variance(engine, dtype):
    x = noise(1, 100_000, 1)
    x[0] = 1e4
    _, tape = mp.BatchNorm(1, dtype=dtype).forward(x)
    assert_allclose(tape.var, x.astype(np.float64).var(), rtol=1e-8 if dtype == "float32" else 1e-13)


@each_dtype
@each_layout
def test_constant_channels_give_exactly_the_bias(engine, dtype, shape):
    def spread(values):
        return np.broadcast_to(np.reshape(values, (5, 1)[: len(shape) - 1]), shape)

    x, layer = spread([0, 0.1, -123.456, 1e7 / 3, 1e10]), batch_norm(5, dtype=dtype)
    y, tape = layer.forward(x)
    assert_array_equal(y, spread(layer.state_dict()["bias"]))
    assert not tape.var.any()

    closed = batch_norm(5, activation="relu", dtype=dtype)
    closed.load_state_dict({"bias": np.full(5, -1e-6)}, strict=False)
    assert not any(array.any() for array in train(closed, x, noise(2, *shape)).values())


@functools.cache
def millions_of_rows():
    x = noise(1, 2**22, 2) + np.float32(100)
    channels = np.ascontiguousarray(x.T, np.float64)
    return x, channels.mean(1), channels.var(1)


def test_statistics_of_millions_of_rows(engine):
    x, mean, var = millions_of_rows()
    _, tape = mp.BatchNorm(2).forward(x)
    assert_allclose(tape.mean, mean, rtol=1e-14)
    assert_allclose(tape.var, var, rtol=1e-12)


def test_a_variance_beyond_float32_overflows_only_in_the_running_one(engine):
    layer = mp.BatchNorm(1)
    y, tape = layer.forward([[1e30], [-1e30]])
    assert_allclose(y, [[1], [-1]], rtol=2e-7)
    assert_allclose(tape.var, 1e60, rtol=2e-7)
    assert (layer.state_dict()["running_mean"], layer.state_dict()["running_var"]) == (0, np.inf)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_gradients_where_the_variance_is_beyond_float32(engine, scale):
    (x, dy), layer = data(9, 3), batch_norm(3, eps=0)
    x *= np.float32(scale)
    got, want = train(layer, x, dy), reference(layer, x, dy)
    assert_all_close(got | {"x": got["x"] * scale}, want | {"x": want["x"] * scale}, 1e-5)


@each_layout
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_spoils_its_own_channel_only(engine, shape, bad):
    x, dy = data(*shape)
    want = train(batch_norm(5), x, dy)
    x[3, 2] = bad
    got = train(batch_norm(5), x, dy)
    for name in "y", "x":
        want[name][:, 2] = np.nan
        assert_array_equal(got[name], want[name])


@each_mode
@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4), (2, 3, 0)])
def test_an_empty_batch_changes_nothing(engine, use_global_stats, shape):
    layer, x = batch_norm(3), np.zeros(shape)
    got = train(layer, x, x, use_global_stats=use_global_stats)
    assert_all_close(got, {"y": x, "x": x, "weight": np.zeros(3), "bias": np.zeros(3)}, 0)
    assert_all_equal(layer.state_dict(), batch_norm(3).state_dict())


def test_batch_statistics_need_two_values_in_each_channel(engine):
    layer = batch_norm(3)
    for x in np.ones((1, 3)), np.ones((1, 3, 1, 1)):
        for call in layer.forward, functools.partial(layer, use_global_stats=False):
            with pytest.raises(ValueError, match="more than one value per channel"):
                call(x)
        check(layer, x, x, use_global_stats=True)
    assert_all_equal(layer.state_dict(), batch_norm(3).state_dict())
    check(layer, *data(1, 3, 4))


# ---- Running statistics ----


@pytest.mark.parametrize(("unbiased", "running_var"), [(True, 1.066667), (False, 1.025)])
def test_one_update_by_hand(engine, unbiased, running_var):
    layer, x = mp.BatchNorm(1, unbiased_running_var=unbiased), np.array([[1], [2], [3], [4]])
    y, tape = layer.forward(x)
    assert_close(y, (x - 2.5) / math.sqrt(1.25 + 1e-5), 2e-7)
    assert_all_equal({"mean": tape.mean, "var": tape.var}, {"mean": np.array([2.5]), "var": np.array([1.25])})
    want = {"weight": [1], "bias": [0], "running_mean": [0.25], "running_var": [running_var]}
    assert_all_close(layer.state_dict(), want | {"num_batches_tracked": 1}, 1e-6)


@each_dtype
@pytest.mark.parametrize("momentum", [0.1, 0.0, 1.0, None])
def test_training_follows_pytorch(engine, dtype, momentum):
    layer, peer = (
        batch_norm(5, momentum=momentum, dtype=dtype),
        torch.nn.BatchNorm1d(5, momentum=momentum).double(),
    )
    peer.load_state_dict({name: torch.tensor(array) for name, array in layer.state_dict().items()})
    for step in range(2, 6):
        x = noise(step, step, 5, 3) + step
        assert_close(layer.forward(x)[0], peer(torch.tensor(x).double()).detach(), TOLERANCE[dtype])
        assert_all_close(layer.state_dict(), dict(peer.state_dict()), TOLERANCE[dtype])
    assert_close(layer(x), peer.eval()(torch.tensor(x).double()).detach(), TOLERANCE[dtype])
    assert layer.state_dict()["num_batches_tracked"].dtype == np.int64


def test_only_forward_with_batch_statistics_updates_them(engine):
    (x, dy), layer = data(6, 3), batch_norm(3)
    layer(x)
    layer(x, use_global_stats=False)
    _, tape = layer.forward(x, use_global_stats=True)
    assert_all_equal(layer.state_dict(), batch_norm(3).state_dict())
    assert_array_equal(tape.var, layer.state_dict()["running_var"])

    want = layer.backward(tape, dy).input
    layer.forward(x)
    tape.mean[...] = tape.var[...] = np.nan
    assert_array_equal(layer.backward(tape, dy).input, want)


def test_an_edit_of_the_weights_keeps_updates_made_meanwhile():
    x, layer, twin = data(6, 3)[0], batch_norm(3), batch_norm(3)
    with layer.edit() as p:
        layer.forward(x)
        p["bias"][...] = p["running_var"][...] = 2
    twin.forward(x)
    twos = np.full(3, 2, np.float32)
    assert_all_equal(layer.state_dict(), twin.state_dict() | {"bias": twos, "running_var": twos})


def test_updates_from_many_threads_are_atomic(engine):
    """Each batch has one value in all its channels, so a torn update or read would leave them unequal."""
    layer = mp.BatchNorm(3000, momentum=None, dtype="float64")

    def step(value):
        layer.forward(np.full((2, 3000), value))
        return np.ptp(layer.state_dict()["running_mean"])

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(step, range(101)))
    assert layer.state_dict()["num_batches_tracked"] == 101
    assert_allclose(layer.state_dict()["running_mean"], 50, rtol=1e-12)


@pytest.mark.parametrize("shape", [(70_001, 5), (500, 700), (8, 50, 900), (300, 2, 600)], ids=str)
def test_threads_change_no_bit(engine, threads, shape):
    (x, dy), results = data(*shape), []
    for count in threads, 4:
        mp.set_num_threads(count)
        layer = batch_norm(shape[1], activation="relu")
        results.append(layer.state_dict() | train(layer, x, dy) | {"inference": layer(x)})
    assert_all_equal(*results)


# ---- Errors ----


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda bn: bn.forward(np.ones(3)), ValueError, r"x must have 2 to 5 axes, got shape \(3,\)"),
        (lambda bn: bn.forward(np.ones((3,) * 6)), ValueError, "x must have 2 to 5 axes"),
        (lambda bn: bn.forward(np.ones((3, 3))), ValueError, "x must have 3 channels along axis 2"),
        (lambda bn: bn.forward(np.ones((3, 3, 4))), ValueError, "x must have 3 channels along axis 2"),
        (lambda bn: bn.forward(np.ones((2, 2, 3), complex)), TypeError, "x must hold real"),
        (lambda bn: bn.forward(np.ones((2, 2, 3)), use_global_stats=None), TypeError, "use_global_stats"),
        (lambda bn: bn(np.ones((2, 2, 3)), out=np.ones((4, 3), "f4")), ValueError, "out must have shape"),
        (lambda bn: bn(np.ones((2, 2, 3)), out=np.ones((2, 2, 3))), ValueError, "out must have dtype"),
        (lambda bn: bn.load_state_dict({"num_batches_tracked": -1}, strict=False), ValueError, "num_batches"),
        (
            lambda bn: bn.load_state_dict({"num_batches_tracked": 0.5}, strict=False),
            ValueError,
            "num_batches",
        ),
    ],
)
def test_an_error_leaves_the_statistics_alone(call, error, message):
    layer = batch_norm(3, axis=2)
    with pytest.raises(error, match=message):
        call(layer)
    assert_all_equal(layer.state_dict(), batch_norm(3).state_dict())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eps", -1e-5),
        ("eps", np.nan),
        ("momentum", -0.1),
        ("momentum", 1.1),
        ("axis", 5),
        ("num_features", 0),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        mp.BatchNorm(**{"num_features": 3, name: value})


# ---- Folding ----


@each_dtype
@pytest.mark.parametrize(
    ("shape", "first", "second"),
    [
        ((7, 6), {}, {}),
        ((7, 6), {"bias": False}, {"activation": ("elu", {"alpha": 0.5}), "eps": 0.1}),
        ((7, 2, 3), {"flatten": True}, {"fix_gamma": True}),
        ((7, 2, 6), {}, {"affine": False, "axis": -1}),
    ],
)
def test_a_folded_layer_does_both(engine, dtype, shape, first, second):
    linear, bn, x = (
        mp.Linear(6, 5, dtype=dtype, rng=0, **first),
        batch_norm(5, dtype=dtype, **second),
        noise(1, *shape),
    )
    z = linear(x)
    folded, want = mp.fold_batch_norm(linear, bn), reference(bn, z, z, use_global_stats=True)["y"]
    assert_array_equal(linear(x), z)
    bn.forward(z)
    assert (type(folded), folded.dtype, folded.backend) == (mp.Linear, dtype, linear.backend)
    assert_close(folded(x), want, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("linear", "bn", "error", "message"),
    [
        (mp.Linear(2, 3, activation="relu"), mp.BatchNorm(3), ValueError, "linear must have no activation"),
        (mp.Linear(2, 3), mp.BatchNorm(2), ValueError, "bn must have linear's 3 features, got 2"),
        (mp.Linear(2, 3), mp.BatchNorm(3, axis=0), ValueError, "last axis"),
        (mp.Linear(2, 3).quantize("int8"), mp.BatchNorm(3), ValueError, "quantised"),
        (mp.BatchNorm(3), mp.Linear(2, 3), TypeError, "linear must be a Linear"),
    ],
)
def test_what_cannot_be_folded_is_refused(linear, bn, error, message):
    with pytest.raises(error, match=message):
        mp.fold_batch_norm(linear, bn)
