"""What every layer has: state dicts, edits, tapes, gradients, copies and closing."""

import copy
import functools
import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import assert_all_close, assert_all_equal, named

import mklpack as mp

MAKERS = {
    "RNN": functools.partial(mp.RNN, 6, 6, 2, nonlinearity=("elu", {"alpha": 0.5}), reverse=True),
    "LSTM": functools.partial(mp.LSTM, 6, 5, 2, proj_size=3, peepholes=True, bidirectional=True, clip=2.0),
    "GRU": functools.partial(mp.GRU, 6, 6, batch_first=True, activations=("hard_sigmoid", "tanh")),
    "Linear": functools.partial(mp.Linear, 6, 6, activation="tanh"),
    "BatchNorm": functools.partial(mp.BatchNorm, 6, axis=-1, activation="tanh"),
}
STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}
# Every layer above maps this shape to itself.
X, DY = np.random.default_rng(0).standard_normal((2, 4, 3, 6), np.float32)
X.flags.writeable = DY.flags.writeable = False

each_clone = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))], ids=["deepcopy", "pickle"]
)


def random_weights(layer, seed):
    rng = np.random.default_rng(seed)
    arrays = {name: rng.uniform(-0.5, 0.5, a.shape).astype(a.dtype) for name, a in layer.state_dict().items()}
    if "running_var" in arrays:
        arrays |= {"running_var": arrays["running_var"] + 1, "num_batches_tracked": np.array(seed)}
    return arrays


@pytest.fixture(params=MAKERS)
def make(request):
    """Makes a layer whose weights, statistics included, depend on `seed` alone."""

    def make(seed=1, **options):
        layer = MAKERS[request.param](**options)
        layer.load_state_dict(random_weights(layer, seed))
        return layer

    return make


def arrays_in(result):
    return {"y": result[0], **named(result[1])} if isinstance(result, tuple) else {"y": result}


def arrays_of(g):
    return {"x": g.input, **({} if g.state is None else named(g.state)), **g.params}


def gradients(layer, x=X, **options):
    return layer.backward(layer.forward(x)[1], DY, **options)


def assert_same_layer(got, want):
    """The same plain weights, and the same packed ones, forward and backward."""
    assert_all_equal(got.state_dict(), want.state_dict())
    assert_all_close(arrays_in(got(X)), arrays_in(want(X)), 1e-6)
    assert_all_close(arrays_of(gradients(got)), arrays_of(gradients(want)), 1e-6)


def test_options_are_read_only_attributes_that_rebuild_the_layer(make):
    layer = make(dtype=np.float64)
    assert (layer.dtype, layer.precision) == (np.float64, None)
    assert repr(layer).startswith(type(layer).__name__)
    for name in layer.options:
        with pytest.raises(AttributeError):
            setattr(layer, name, getattr(layer, name))
    twin = type(layer)(**json.loads(json.dumps(layer.options)))
    twin.load_state_dict(layer.state_dict())
    assert_same_layer(twin, layer)


@pytest.mark.parametrize("dtype", ["float16", "int32", "complex64", "no such type"])
def test_bad_dtype(make, dtype):
    with pytest.raises((ValueError, TypeError), match="dtype"):
        make(dtype=dtype)


@pytest.mark.parametrize(
    ("kind", "bound"), [(mp.RNN, 1 / 10), (mp.LSTM, 1 / 10), (mp.GRU, 1 / 10), (mp.Linear, 1 / 8)]
)
def test_initial_weights_are_uniform_as_in_pytorch_and_follow_rng(kind, bound):
    arrays = kind(64, 100, rng=3).state_dict()
    assert_all_equal(kind(64, 100, rng=np.random.default_rng(3)).state_dict(), arrays)
    unseeded = [kind(64, 100).state_dict() for _ in range(2)]
    for name, array in arrays.items():
        assert -bound <= array.min() < -0.8 * bound
        assert 0.8 * bound < array.max() <= np.float32(bound)
        assert array.std() == pytest.approx(bound / np.sqrt(3), rel=0.2)
        assert not np.array_equal(unseeded[0][name], unseeded[1][name])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_are_new_arrays_of_the_layers_dtype(engine, make, dtype):
    layer = make(dtype=dtype)
    result, tape = layer.forward(X)
    groups = [arrays_in(result), arrays_in(layer(X)), arrays_in(layer(X))]
    groups += [arrays_of(layer.backward(tape, DY)) for _ in range(2)]
    results = [array for group in groups for array in group.values()]
    assert all(array.dtype == dtype and array.flags.writeable for array in results)
    for a, b in itertools.combinations([*results, X, DY], 2):
        assert not np.shares_memory(a, b)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_real_types_from_outside_numpy_are_converted(make, name):
    dtype = getattr(pytest.importorskip("ml_dtypes"), name)  # as Keras, JAX and ONNX hand them out
    layer, want, x = make(), make(), X.astype(dtype)
    weights = {key: array.astype(dtype) for key, array in random_weights(layer, 2).items()}
    layer.load_state_dict(weights)
    want.load_state_dict({key: array.astype(np.float32) for key, array in weights.items()})
    assert_same_layer(layer, want)
    assert_all_equal(arrays_in(layer(x)), arrays_in(layer(x.astype(np.float32))))


@pytest.mark.parametrize("dtype", [[("value", "f4")], "V4", "m8[s]"], ids=str)
def test_records_bytes_and_times_are_not_real_numbers(make, dtype):
    with pytest.raises(TypeError, match="x must hold real numbers"):
        make()(np.zeros(X.shape, dtype))


def test_inference_and_backward_change_nothing(engine, make):
    layer = make()
    _, tape = layer.forward(X)
    before = {name: a.copy() for name, a in layer.state_dict().items()}
    first = arrays_in(layer(X))
    layer(-X)
    layer.backward(tape, DY)
    assert_all_close(arrays_in(layer(X)), first, 1e-6)
    assert_all_equal(layer.state_dict(), before)


def test_state_dict_is_a_read_only_snapshot(make):
    layer = make()
    snapshot = layer.state_dict()
    for array in snapshot.values():
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
    layer.state_dict().clear()
    layer.forward(X)
    with layer.edit() as p:
        for array in p.values():
            array += 1
    assert_all_equal(snapshot, random_weights(layer, 1))


def test_load_state_dict_converts_copies_and_repacks(engine, make):
    layer = make()
    gradients(layer)
    arrays = {name: np.array(a, order="F") for name, a in random_weights(layer, 2).items()}
    first = next(iter(arrays))
    arrays[first] = arrays[first].astype(">f8")
    layer.load_state_dict(arrays)
    for array in arrays.values():
        array[...] = 0
    assert_same_layer(layer, make(2))


def test_prefix_picks_one_layer_out_of_a_model(make):
    layer = make()
    model = {f"{seed}.{name}": a for seed in (2, 3) for name, a in random_weights(layer, seed).items()}
    layer.load_state_dict(model, prefix="2.")
    assert_same_layer(layer, make(2))


def test_loading_without_strict_takes_what_is_there(make):
    layer = make()
    name, array = next(iter(random_weights(layer, 2).items()))
    layer.load_state_dict({name: array, "stranger": array}, strict=False)
    assert_all_equal(layer.state_dict(), random_weights(layer, 1) | {name: array})
    with pytest.raises(ValueError, match=name):
        layer.load_state_dict({name: array[1:]}, strict=False)


FAULTS = {
    "missing": (lambda p, name: p.pop(name), ValueError),
    "unexpected": (lambda p, name: p.update({f"{name}_2": p[name]}), ValueError),
    "shape": (lambda p, name: p.update({name: p[name][1:]}), ValueError),
    "broadcastable": (lambda p, name: p.update({name: 1.0}), ValueError),
    "complex": (lambda p, name: p.update({name: p[name] + 0j}), TypeError),
}


@pytest.mark.parametrize(("spoil", "error"), FAULTS.values(), ids=FAULTS)
def test_loads_and_edits_are_all_or_nothing(make, spoil, error):
    layer = make()
    arrays = random_weights(layer, 2)
    last = [name for name in arrays if name not in STATISTICS][-1]
    spoil(arrays, last)
    with pytest.raises(error, match=last):
        layer.load_state_dict(arrays)
    with pytest.raises(error, match=last), layer.edit() as p:
        p.update(random_weights(layer, 2))
        spoil(p, last)
    with layer.edit():
        pass
    assert_same_layer(layer, make())


@pytest.mark.parametrize("in_place", [False, True])
def test_an_edit_takes_effect_on_exit_and_not_after(engine, make, in_place):
    layer, before = make(), arrays_in(make()(X))
    with layer.edit() as p:
        for name, array in random_weights(layer, 2).items():
            if in_place:
                p[name][...] = array
            else:
                p[name] = array
        assert_all_close(arrays_in(layer(X)), before, 1e-6)
    for array in p.values():
        if array.flags.writeable:
            array[...] = 0
    assert_same_layer(layer, make(2))


def test_changing_any_one_weight_equals_a_fresh_layer(engine, make):
    layer, fresh = make(), make()
    for name in gradients(layer).params:
        before = arrays_in(layer(X))["y"]
        with layer.edit() as p:
            p[name].flat[-1] += 0.5
        assert not np.array_equal(arrays_in(layer(X))["y"], before), name
    fresh.load_state_dict(layer.state_dict())
    assert_same_layer(layer, fresh)


def test_an_exception_discards_the_edit(make):
    layer = make()
    with pytest.raises(KeyboardInterrupt), layer.edit() as p:
        for array in p.values():
            array += 1
        raise KeyboardInterrupt
    assert_same_layer(layer, make())


def test_a_second_edit_raises_and_spares_the_first(make):
    layer = make()
    with layer.edit() as p:
        p.update(random_weights(layer, 2))
        for _ in range(2):
            with pytest.raises(RuntimeError, match="edit"), layer.edit():
                pass
        with pytest.raises(RuntimeError, match="edit"):
            layer.load_state_dict(random_weights(layer, 3))
    assert_same_layer(layer, make(2))


def test_there_is_one_gradient_for_each_trainable_parameter(make):
    layer = make()
    g = gradients(layer)
    trainable = {name: a.shape for name, a in layer.state_dict().items() if name not in STATISTICS}
    assert {name: a.shape for name, a in g.params.items()} == trainable
    assert g.input.shape == X.shape
    assert (g.state is None) == isinstance(layer, mp.Linear | mp.BatchNorm)


@pytest.mark.parametrize(("input_grad", "param_grad"), [(True, False), (False, True), (False, False)])
def test_skipping_a_gradient_leaves_the_others(engine, make, input_grad, param_grad):
    layer = make()
    want, got = gradients(layer), gradients(layer, input_grad=input_grad, param_grad=param_grad)
    assert (got.input is not None, got.params is not None) == (input_grad, param_grad)
    if input_grad:
        assert_all_close({"x": got.input}, {"x": want.input}, 1e-6)
    if param_grad:
        assert_all_close(got.params, want.params, 1e-6)
    if want.state is not None:
        assert_all_close(named(got.state), named(want.state), 1e-6)


@pytest.mark.parametrize("order", "CF")
def test_accumulate_into_adds_in_place(engine, make, order):
    layer = make()
    first, second = gradients(layer), gradients(layer, 1 - X)
    total = {name: a.copy(order) for name, a in first.params.items()}
    arrays = dict(total)
    g = gradients(layer, 1 - X, accumulate_into=total)
    assert all(g.params[name] is array for name, array in arrays.items())
    want = arrays_of(second) | {name: a + second.params[name] for name, a in first.params.items()}
    assert_all_close(arrays_of(g), want, 1e-5)


@pytest.mark.parametrize(
    "spoil",
    [None, lambda a: a[1:], lambda a: a.astype(np.float64), lambda a: np.broadcast_to(a, a.shape), list],
    ids=["missing", "shape", "dtype", "read-only", "list"],
)
def test_a_bad_accumulator_is_not_added_to(make, spoil):
    layer = make()
    total = gradients(layer).params
    last, array = total.popitem()
    before = copy.deepcopy(total)
    with pytest.raises((ValueError, TypeError), match="accumulate_into"):
        gradients(layer, accumulate_into=total | ({last: spoil(array)} if spoil else {}))
    assert_all_equal(total, before)


def test_a_tape_keeps_its_weights_and_data_for_any_number_of_passes(engine, make):
    layer, x = make(), X.copy()
    result, tape = layer.forward(x)
    for array in (x, *arrays_in(result).values()):
        array[...] = np.nan
    layer.load_state_dict(random_weights(layer, 2))
    gradients(layer, -X)
    want = arrays_of(gradients(make()))
    for _ in range(2):
        assert_all_close(arrays_of(layer.backward(tape, DY)), want, 1e-6)


def test_backward_refuses_other_tapes_and_wrong_shapes(make):
    layer = make()
    for other in (make(), copy.deepcopy(layer), mp.Linear(6, 6), mp.GRU(6, 6)):
        with pytest.raises(ValueError, match="tape"):
            layer.backward(other.forward(X)[1], DY)
    with pytest.raises(TypeError, match="tape"):
        layer.backward(None, DY)
    with pytest.raises(ValueError, match="dy"):
        layer.backward(layer.forward(X)[1], DY[1:])


def test_one_layer_and_one_tape_serve_many_threads(engine, make):
    layer, want_outputs, want_gradients = make(), arrays_in(make()(X)), arrays_of(gradients(make()))
    _, tape = layer.forward(X)
    layer.load_state_dict(random_weights(layer, 1))
    with ThreadPoolExecutor(4) as pool:
        for g, result in pool.map(lambda _: (layer.backward(tape, DY), layer(X)), range(16)):
            assert_all_close(arrays_of(g), want_gradients, 1e-6)
            assert_all_close(arrays_in(result), want_outputs, 1e-6)


@pytest.mark.parametrize("close", [False, True])
def test_a_running_call_finishes_on_the_weights_it_began_with(engine, make, close):
    layer = make()
    want = arrays_in(layer(X))

    class Interfering:
        """An input that replaces the weights when the call reads it."""

        def __array__(self, dtype=None, copy=None):
            layer.load_state_dict(random_weights(layer, 2))
            if close:
                layer.close()
            return X

    assert_all_close(arrays_in(layer(Interfering())), want, 1e-6)


def test_a_closed_layer_raises(make):
    with make() as layer:
        (_, tape), arrays = layer.forward(X), layer.state_dict()
    layer.close()
    assert type(layer).__name__ in repr(layer)
    for use in (
        lambda: layer(X),
        lambda: layer.forward(X),
        lambda: layer.backward(tape, DY),
        layer.state_dict,
        lambda: layer.load_state_dict(arrays),
        lambda: layer.edit().__enter__(),
        lambda: pickle.dumps(layer),
    ):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_an_open_edit_does_not_revive_a_closed_layer(make):
    layer = make()
    with pytest.raises(ValueError, match="closed"), layer.edit():
        layer.close()
    with pytest.raises(ValueError, match="closed"):
        layer(X)


@each_clone
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_copy_is_equal_and_independent(engine, make, clone, dtype):
    with make(dtype=dtype) as layer:
        twin = clone(layer)
        assert (type(twin), twin.options, twin.backend) == (type(layer), layer.options, layer.backend)
        layer.load_state_dict(random_weights(layer, 2))
    assert_same_layer(twin, make(dtype=dtype))


@each_clone
def test_the_dropout_generator_travels_with_a_copy(clone):
    layer = mp.GRU(6, 6, 2, dropout=0.5, rng=0)
    layer.forward(X)
    twin = clone(layer)
    for _ in range(2):
        assert_all_close(arrays_in(twin.forward(X)[0]), arrays_in(layer.forward(X)[0]), 1e-6)


def test_a_tape_says_that_it_cannot_be_copied():
    _, tape = mp.GRU(2, 2).forward(np.ones((1, 2)))
    with pytest.raises(TypeError, match="tape"):
        copy.deepcopy(tape)
