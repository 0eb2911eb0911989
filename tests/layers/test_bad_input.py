"""Every public call, with some arguments spoilt: a clear error that changes nothing, or the right answer.

Here the right answer is that of plain, contiguous arrays of the same values, on the default backend.
test_bad_input_answers.py checks which inputs are accepted, and their answers on every engine.
"""

import copy
import inspect
import re

import numpy as np
import pytest
from hostile import CLEAR, examples, fingerprint, rubbish, spoilt, values
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close

import mklpack as mp

T, N, INPUTS, H = 3, 2, 4, 5
STACK = {"num_layers": 2, "dropout": 0.5, "rng": 0}
OWNERS = {
    "RNN": lambda: mp.RNN(INPUTS, H, **STACK),
    "LSTM": lambda: mp.LSTM(INPUTS, H, peepholes=True, layer_norm=True, **STACK),
    "GRU": lambda: mp.GRU(INPUTS, H, recurrent_dropout=0.5, **STACK),
    "Linear": lambda: mp.Linear(INPUTS, H, activation="tanh", rng=0),
    "BatchNorm": lambda: mp.BatchNorm(INPUTS, axis=-1),
    "PackedWeight": lambda: mp.PackedWeight(values((INPUTS, H))),
    "Stream": lambda: mp.LSTM(INPUTS, H, **STACK).stream(N, (values((2, N, H)), values((2, N, H), 1))),
}
RECURRENT = "RNN", "LSTM", "GRU"
LAYERS = *RECURRENT, "Linear", "BatchNorm"
ACTIVATIONS = [name for name in mp.__all__ if name.endswith("_backward") or f"{name}_backward" in mp.__all__]
CALLS = [
    *(
        f"{owner}.{name}"
        for owner in LAYERS
        for name in ("__call__", "forward", "backward", "load_state_dict")
    ),
    *(f"{owner}.stream" for owner in RECURRENT),
    *(f"{owner}.quantize" for owner in (*RECURRENT, "Linear")),
    *(f"PackedWeight.{name}" for name in ("matmul", "repack")),
    *(f"Stream.{name}" for name in ("step", "run", "reset", "select", "resize")),
]


def good_arguments(kind, owner, method):
    """A right value for each parameter of the method."""
    x, y = values((T, N, INPUTS)), values((T, N, INPUTS if kind == "BatchNorm" else H), 1)
    state = (values((2, N, H), 2), values((2, N, H), 3)) if kind in ("LSTM", "Stream") else values((2, N, H))
    known = {"x": x, "a": x, "out": y, "dy": y, "state": state, "dstate": state, "b": values((INPUTS, H), 1)}
    known |= {"lengths": np.array([1, T]), "rows": np.array([1, 0]), "batch": N, "precision": "int8"}
    known["resets"] = values((T, N), 4) > 0
    if method == "step":
        known |= {"x": x[0], "out": y[0]}
    if method == "backward":
        known["tape"] = owner.forward(x)[1]
        known["accumulate_into"] = owner.backward(known["tape"], y).params
    if method == "load_state_dict":
        known["arrays"] = {name: array + 1 for name, array in owner.state_dict().items()}
    return known_or_default(getattr(owner, method), known)


def known_or_default(function, known):
    parameters = inspect.signature(function).parameters
    return {name: known.get(name, parameter.default) for name, parameter in parameters.items()}


def spoil_some(data, arguments):
    names = data.draw(st.lists(st.sampled_from(list(arguments)), min_size=1, max_size=2, unique=True))
    return {name: data.draw(spoilt(arguments[name]), label=name) for name in names}


def plain(value):
    """The same values in new arrays that need no conversion but that of their type."""
    if isinstance(value, np.ndarray):
        return np.array(value, value.dtype.newbyteorder("="), order="C")
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return type(value)(map(plain, value)) if type(value) in (tuple, list) else value


def arrays_in(value):
    if isinstance(value, np.ndarray):
        return [value]
    if isinstance(value, mp.Stream):
        return arrays_in(value.state)
    if isinstance(value, mp.PackedWeight):
        return [np.eye(value.shape[0]) @ value]
    if hasattr(value, "state_dict"):
        return arrays_in(value.state_dict())
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    return [array for part in parts for array in arrays_in(part)]


def assert_same_arrays(got, want):
    for a, b in zip(arrays_in(got), arrays_in(want), strict=True):
        assert a.dtype == b.dtype
        assert np.array_equal(np.isfinite(a), np.isfinite(b))
        assert_close(*(np.where(np.isfinite(b), array, 0) for array in (a, b)), 1e-5)


def assert_names_one_of(error, names):
    assert re.search(rf"\b({'|'.join(names)})\b", str(error)), f"{error!r} names none of {list(names)}"


def attempt(function, arguments, owner=None):
    """Whether the call was accepted, and its result. Checks what must hold either way."""
    written = {"out", "accumulate_into"}
    inputs = {name: value for name, value in arguments.items() if name not in written}
    before, inputs_before = fingerprint((owner, arguments)), fingerprint(inputs)
    try:
        result = function(**arguments)
    except CLEAR as error:
        assert_names_one_of(error, arguments)
        assert fingerprint((owner, arguments)) == before
        return False, None
    assert fingerprint(inputs) == inputs_before
    assert arguments.get("out") is None or result is arguments["out"]
    return True, result


@pytest.mark.parametrize("call", CALLS)
@examples(25)
@given(data=st.data())
def test_methods(call, data):
    kind, method = call.split(".")
    owner, twin = OWNERS[kind](), OWNERS[kind]()
    good, twins = good_arguments(kind, owner, method), good_arguments(kind, twin, method)
    changes = spoil_some(data, good)
    twins = plain(twins | changes)
    accepted, result = attempt(getattr(owner, method), good | changes, owner)
    if accepted:
        assert_same_arrays((result, owner), (getattr(twin, method)(**twins), twin))


@examples(200)
@given(name=st.sampled_from(ACTIVATIONS), data=st.data())
def test_activations(name, data):
    function = getattr(mp, name)
    good = known_or_default(function, {key: values((3, 5), i) for i, key in enumerate(["x", "dy", "out"])})
    arguments = good | spoil_some(data, good)
    twins = plain(arguments)
    accepted, result = attempt(function, arguments)
    if accepted:
        assert_same_arrays(result, function(**twins))


@pytest.mark.parametrize("kind", [*LAYERS, "PackedWeight"])
@examples(60)
@given(data=st.data())
def test_constructors(kind, data):
    sizes = dict.fromkeys(
        ["input_size", "hidden_size", "in_features", "out_features", "num_features"], INPUTS
    )
    good = known_or_default(getattr(mp, kind), sizes | {"b": values((INPUTS, H)), "rng": 0})
    accepted, made = attempt(getattr(mp, kind), good | spoil_some(data, good))
    if accepted:
        assert_same_arrays(copy.deepcopy(made), made)


@pytest.mark.parametrize("kind", LAYERS)
@examples(25)
@given(data=st.data())
def test_edits(kind, data):
    layer, twin = OWNERS[kind](), OWNERS[kind]()
    draft = data.draw(spoilt(layer.state_dict()).filter(lambda value: isinstance(value, dict)))
    try:
        with layer.edit() as p:
            p.clear()
            p.update(draft)
    except CLEAR as error:
        assert_names_one_of(error, ["edit", *layer.state_dict()])
    else:
        twin.load_state_dict(plain(draft))
    assert fingerprint(layer.state_dict()) == fingerprint(twin.state_dict())
    with layer.edit():  # no edit was left open
        pass


@examples(100)
@given(value=rubbish(), setting=st.sampled_from(["num_threads", "backend"]))
def test_settings(value, setting):
    put, get = getattr(mp, f"set_{setting}"), getattr(mp, f"get_{setting}")
    before = get()
    try:
        accepted, _ = attempt(put, dict.fromkeys(inspect.signature(put).parameters, value))
        assert get() == (value if accepted else before)
    finally:
        put(before)


@examples(60)
@given(
    linear=st.sampled_from(list(OWNERS)).map(lambda kind: OWNERS[kind]()) | rubbish(),
    bn=st.integers(H - 1, H).map(mp.BatchNorm) | rubbish(),
)
def test_fold_batch_norm(linear, bn):
    # Even the right kinds do not fit: this Linear has an activation.
    assert attempt(mp.fold_batch_norm, {"linear": linear, "bn": bn}) == (False, None)


@pytest.mark.parametrize("call", CALLS)
def test_closed_objects(call):
    kind, method = call.split(".")
    owner = OWNERS[kind]()
    arguments = good_arguments(kind, owner, method)
    before = fingerprint(arguments)
    (owner._layer if kind == "Stream" else owner).close()
    with pytest.raises(ValueError, match="closed"):
        getattr(owner, method)(**arguments)
    assert fingerprint(arguments) == before


@pytest.mark.parametrize("kind", LAYERS)
def test_every_other_layers_tape(kind):
    layer = OWNERS[kind]()
    arguments = good_arguments(kind, layer, "backward")
    for other in *(OWNERS[name]() for name in LAYERS), copy.copy(layer), copy.deepcopy(layer):
        tape = other.forward(values((T, N, INPUTS)))[1]
        assert attempt(layer.backward, arguments | {"tape": tape}, layer) == (False, None)


@pytest.mark.parametrize("kind", OWNERS)
def test_a_second_init_cannot_resize_a_live_object(kind):
    owner = OWNERS[kind]()
    before = fingerprint(owner)
    larger = {"PackedWeight": [np.ones((99, 99))], "Stream": [mp.LSTM(99, 99)], "BatchNorm": [99]}
    with pytest.raises(RuntimeError, match="already initialised"):
        owner.__init__(*larger.get(kind, [99, 99]))
    if kind != "Stream":
        with pytest.raises(RuntimeError, match="already initialised"):
            owner.__setstate__(owner.__getstate__())
    assert fingerprint(owner) == before


def test_a_pickle_that_claims_endless_layers_is_refused_without_counting_them():
    state = mp.GRU(2, 2).quantize("int8").__getstate__()
    state["config"]["options"]["num_layers"] = 2**60
    with pytest.raises(ValueError, match="weight_ih_l1"):
        mp.GRU.__new__(mp.GRU).__setstate__(state)


def test_every_public_call_with_arguments_is_covered():
    methods = {
        f"{kind}.{name}"
        for kind in OWNERS
        for name, member in inspect.getmembers(getattr(mp, kind), inspect.isroutine)
        if not name.startswith("_") and len(inspect.signature(member).parameters) > 1
    }
    assert methods <= set(CALLS)
    functions = {name for name in mp.__all__ if inspect.isfunction(getattr(mp, name))}
    functions = {name for name in functions if inspect.signature(getattr(mp, name)).parameters}
    files = {"save", "load"}  # storage/test_storage_fuzz.py
    assert functions == {*ACTIVATIONS, *files, "fold_batch_norm", "set_backend", "set_num_threads"}
