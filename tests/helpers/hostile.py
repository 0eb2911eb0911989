"""Hypothesis strategies for what callers really pass: odd layouts of good arrays, and plain rubbish."""

import pickle

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# What a refused call may raise. Anything else, such as an IndexError from deep inside, is not a clear error.
CLEAR = TypeError, ValueError, MemoryError


def examples(count):
    # The engine fixture only selects kernels, so the examples may share it.
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def values(shape, seed=0):
    """Multiples of 1/8, which every float type holds exactly."""
    return np.asarray(np.random.default_rng(seed).integers(-12, 13, shape) / 8, np.float32)


class Subclass(np.ndarray):
    pass


def _filled(target, array):
    target[...] = array
    return target


def _read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


# Each gives the same values and dtype in a writable array.
OUT_LAYOUTS = {
    "plain": np.copy,
    "fortran": lambda a: np.array(a, order="F"),
    "reversed": lambda a: _filled(np.empty_like(a)[(*[slice(None, None, -1)] * a.ndim, ...)], a),
    "strided": lambda a: _filled(np.empty((*a.shape, 3), a.dtype)[..., 1], a),
    "unaligned": lambda a: _filled(np.ndarray(a.shape, a.dtype, bytearray(a.nbytes + 1), 1), a),
    "subclass": lambda a: a.copy().view(Subclass),
}
LAYOUTS = OUT_LAYOUTS | {"swapped": lambda a: a.astype(a.dtype.newbyteorder()), "read-only": _read_only}


def layouts_of(array, layouts=LAYOUTS):
    return st.sampled_from(list(layouts)).map(lambda name: layouts[name](array))


SCALARS = [
    *(None, True, False, 0, 1, -1, 2, 3, 2**40, 2**63, -(2**63) - 1, 10**400, np.int8(2), np.uint64(2**63)),
    *(0.5, -0.5, 1e300, float("nan"), float("inf"), np.float16(1), 1j),
    *("", "tanh", "float64", "int8", "native", "\0", b"x", ..., int, range(2), slice(2)),
]
CONTAINERS = [
    *(
        [],
        (),
        {},
        {1},
        [None],
        (None, None),
        (None,) * 3,
        [[1], [2, 3]],
        ["a"],
        [2**70],
        [0.5],
        {"weight": 1},
    ),
    *(("elu", {"alpha": "a"}), ("elu", {"beta": 1}), ("relu", None), ("tanh", "tanh"), [[], {}]),
]
DTYPES = ["f2", "f4", ">f4", "f8", "g", "i1", "u8", "i8", "?", "c8", "U1", "O", "m8[s]", "f4,f4"]


def rubbish():
    """Values of any kind, some of which are right for some argument."""
    return st.sampled_from(SCALARS + CONTAINERS) | arrays_near((2,))


@st.composite
def shapes_near(draw, shape):
    """The shape itself, or one slip away from it."""
    shape, axis = list(shape), draw(st.integers(0, max(len(shape) - 1, 0)))
    size = shape[axis : axis + 1]
    slips = [size, [], [0], [1], [n + 1 for n in size], [max(n - 1, 0) for n in size], [1, *size]]
    shape[axis : axis + 1] = draw(st.sampled_from(slips))
    return tuple(shape[::-1] if draw(st.integers(0, 7)) == 7 else shape)


@st.composite
def arrays_near(draw, shape):
    """Arrays of about that shape, mostly float32, in any layout."""
    array = values(draw(shapes_near(shape)), draw(st.integers(0, 3)))
    dtype = np.dtype(draw(st.just("f4") | st.sampled_from(DTYPES)))
    if dtype.kind not in "fiubc":
        return np.zeros(array.shape, dtype)
    return draw(layouts_of(np.asarray(np.abs(array) if dtype.kind == "u" else array).astype(dtype)))


def spoilt(value):
    """What may come in place of a good argument."""
    if isinstance(value, np.ndarray):
        return st.one_of(arrays_near(value.shape), layouts_of(value), rubbish())
    if isinstance(value, tuple) and value:
        return st.tuples(*(st.just(part) | spoilt(part) for part in value)) | rubbish()
    if isinstance(value, dict) and value:
        keys = st.sampled_from(list(value))
        one_spoilt = keys.flatmap(lambda key: spoilt(value[key]).map(lambda part: value | {key: part}))
        one_missing = keys.map(lambda key: {name: part for name, part in value.items() if name != key})
        return st.one_of(one_spoilt, one_missing, st.just(value | {"extra": 1, 2: 3}), rubbish())
    return rubbish()


def fingerprint(value):
    """Equal before and after a call if and only if the call left the value alone."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, dict):
        return [(key, fingerprint(part)) for key, part in value.items()]
    if isinstance(value, (tuple, list)):
        return [fingerprint(part) for part in value]
    if type(value).__module__.startswith("mklpack") and not type(value).__name__.endswith("Tape"):
        return pickle.dumps(value)  # weights, statistics, the dropout generator and a stream's state
    return repr(value)
