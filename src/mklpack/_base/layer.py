"""What every layer has: options, weights that change only by being repacked, tapes and gradients."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np

from .._bindings.numpy.engine import Backend, Edit, empty, is_being_edited
from . import backends, checks
from .arrays import Array, DType, as_real, check_out, check_shape, copy_of
from .closing import Closeable
from .options import Options

Packing = TypeVar("Packing")
Self = TypeVar("Self", bound="Layer[Any]")

_NOT_OPTIONS = ("backend", "precision", "input_precision")  # what else a repr shows


class Snapshot(Generic[Packing]):
    """One whole set of weights, plain and packed. It never changes."""

    __slots__ = "arrays", "backend", "packed"

    def __init__(self, arrays: dict[str, Array], backend: Backend, packed: Packing) -> None:
        self.arrays, self.backend, self.packed = arrays, backend, packed


class Gradients(NamedTuple):
    """What a layer's `backward` returns: a named tuple of the loss's gradients.

    Attributes
    ----------
    input : ndarray or None
        The gradient of `x`, in its shape. None with `input_grad=False`.
    state : ndarray, tuple or None
        The gradient of a recurrent layer's initial state, in its form and shape, even if no state was passed.
        None for other layers.
    params : dict or None
        The gradient of each parameter, by its name in `state_dict()`, summed over all steps and sequences.
        None with `param_grad=False`.
    """

    input: Any
    state: Any
    params: Any


class Tape(Generic[Packing]):
    """What one `forward` leaves for `backward`: the weights that it ran on, and its own copy of the data."""

    def __init__(self, layer: Layer[Packing], weights: Snapshot[Packing]) -> None:
        self._owner = layer._identity
        self._weights = weights

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tape cannot be copied or pickled; one tape serves any number of backward calls")


class Layer(Closeable[Snapshot[Packing]]):
    """A subclass names its `Options`, and supplies `_shapes`, `_initial` and `_pack`.

    Its constructor calls `_create`. `from_arrays` makes a layer without that constructor.
    """

    dtype: DType
    backend: str
    precision: str | None

    _Options: ClassVar[type[Options]]
    _options: Any = None  # an _Options
    _fixed: Collection[str] = ()  # the attributes that show the options
    _identity: object  # what a tape knows its layer by
    _rng: np.random.Generator | None = None
    _untrainable: str | None = (
        None  # what the original of an imported layer does in training, and this cannot
    )
    _internal = Closeable._internal | {"_rng", "_untrainable"}

    # ---- For subclasses ----

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and shape of each array in the state dict."""
        raise NotImplementedError

    def _initial(self, rng: Any) -> dict[str, Array]:
        """A new layer's arrays, given the constructor's `rng`."""
        raise NotImplementedError

    def _pack(self, arrays: dict[str, Array], backend: Backend) -> Packing:
        raise NotImplementedError

    def _convert(self, name: str, array: Array) -> Array:
        """The layer's own copy of an array of the right shape."""
        return copy_of(array, self.dtype)

    def _arrays(self) -> dict[str, Array]:
        """The current arrays themselves, not to be changed."""
        return self._current().arrays

    def _install(self, arrays: dict[str, Array], before: Mapping[str, Array]) -> None:
        """Swaps in new arrays. `before` has the earlier values of those that may have been left alone."""
        self._replace(self._snapshot(arrays))

    def _create(self, options: Options, backend: str | None, rng: Any = None) -> None:
        """Gives a blank layer new weights."""
        with self._setting_up():
            self._configure(options, backend)
            self._weights = self._snapshot(self._initial(rng))

    def _adopt(self, config: Mapping[str, Any], arrays: Mapping[str, Any], backend: str | None) -> None:
        """Gives a blank layer copies of `arrays`. See `from_arrays`."""
        with self._setting_up():
            self._configure(self._Options(**config["options"]), backend)
            checked = self._checked("arrays", arrays)  # first: until then the options may claim any size
            self._adopt_precision(config)
            if config.get("rng") is not None:
                self._rng = _generator_from(config["rng"])
            if config.get("untrainable") is not None:
                self._untrainable = str(config["untrainable"])
            self._weights = self._snapshot(checked)

    def _configure(self, options: Options, backend: str | None) -> None:
        self._require_new()
        shown = options.as_dict() | {
            "dtype": np.dtype(options.dtype),
            "backend": backends.resolve(backend),
            "precision": None,
        }
        self._internal = self._internal | set(shown)  # even if a subclass has set one already
        vars(self).update(shown, _options=options, _fixed=frozenset(shown), _identity=object())
        self._edits: dict[int, Any] = {}  # see Edit

    def _uniform(self, rng: Any, bound: float) -> dict[str, Array]:
        """Every array drawn evenly from -bound to bound. The draws do not depend on the dtype."""
        source = checks.generator(rng)
        arrays = {name: empty(shape, self.dtype) for name, shape in self._shapes()}
        for array in arrays.values():
            flat = array.reshape(-1)
            for start in range(0, flat.size, 2**16):
                part = flat[start : start + 2**16]
                part[:] = source.uniform(-bound, bound, part.size)
        self._rng = np.random.default_rng(source.integers(2**63, size=2))
        return arrays

    def _snapshot(self, arrays: dict[str, Array]) -> Snapshot[Packing]:
        backend = backends.find(self.backend, self.dtype, self.precision)
        return Snapshot(arrays, backend, self._pack(arrays, backend))

    def _adopt_precision(self, config: Mapping[str, Any]) -> None:
        if (precision := config.get("precision")) is not None:
            raise ValueError(f"precision must be None for a {type(self).__name__}, got {precision!r}")

    def _require_float(self, action: str) -> Snapshot[Packing]:
        weights = self._current()
        if self.precision:
            raise ValueError(
                f"{action} is not possible on a layer quantised to {self.precision}: "
                "use the float layer, and quantise the float layer again afterwards"
            )
        return weights

    def _require_trainable(self) -> None:
        if self._untrainable:
            raise ValueError(
                f"forward would not train this layer as its original is trained: {self._untrainable}. "
                f"To train it without that, make mklpack.{type(self).__name__}(**layer.options) "
                "and load this layer's state_dict() into it"
            )

    def _check_backward(self, tape: Any, param_grad: bool, into: Any) -> None:
        """Checks the arguments that every `backward` has."""
        self._require_float("backward")
        if not isinstance(tape, Tape):
            raise TypeError(f"tape must be the one that forward returned, got {type(tape).__name__}")
        if tape._owner is not self._identity:
            raise ValueError("tape must come from this layer's forward, got another layer's")
        if not checks.flag("param_grad", param_grad) and into is not None:
            raise ValueError("accumulate_into needs param_grad=True")
        if into is None:
            return
        if not isinstance(into, Mapping):
            raise TypeError(f"accumulate_into must be an earlier g.params, got {type(into).__name__}")
        shapes = self._trainable()
        if set(into) != set(shapes):
            raise ValueError(f"accumulate_into must have the keys {list(shapes)}, got {list(into)}")
        for name, shape in shapes.items():
            check_out(into[name], shape, self.dtype, f"accumulate_into[{name!r}]")

    def _trainable(self) -> dict[str, tuple[int, ...]]:
        return dict(self._shapes())

    @staticmethod
    def _gradients(dx: Array | None, dstate: Any, params: dict[str, Array] | None, into: Any) -> Gradients:
        """Adds to `into` only now, when nothing can fail any more."""
        if into is not None and params is not None:
            with np.errstate(all="ignore"):
                for name, gradient in params.items():
                    np.add(into[name], gradient, out=into[name])
            params = into
        return Gradients(dx, dstate, params)

    # ---- Options ----

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments as a dict, without `backend` and `rng`.

        `type(layer)(**layer.options)` makes a layer of the same kind and sizes. Each option is also a
        read-only attribute, as are `backend` and `precision`, which is None unless the layer is quantised.
        """
        return dict(self._options.listed())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            raise AttributeError(f"{name} is fixed when a layer is made")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        extra = {name: vars(self)[name] for name in _NOT_OPTIONS if vars(self).get(name)}
        shown = ", ".join(f"{name}={value!r}" for name, value in (self.options | extra).items())
        return f"{type(self).__name__}({shown})"

    # ---- Weights ----

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of the weights.

        Returns
        -------
        dict
            Read-only arrays, with PyTorch's names, shapes and gate order. The layer's class lists them.
        """
        # Copies, because torch.from_numpy writes through a read-only flag.
        arrays = {name: copy_of(array, array.dtype) for name, array in self._arrays().items()}
        for array in arrays.values():
            array.flags.writeable = False
        return arrays

    def load_state_dict(self, arrays: Mapping[str, Any], *, prefix: str = "", strict: bool = True) -> None:
        """Copy new weights in, and pack them. After an error, none has changed.

        Parameters
        ----------
        arrays : mapping
            Arrays or CPU tensors, with the names and shapes of `state_dict()`.
        prefix : str
            Takes only the names that start with this, such as `"encoder.lstm."` from a whole model's dict.
        strict : bool
            If False, missing names keep their values and unknown ones are ignored, as long as one matches.

        Raises
        ------
        ValueError
            If a name or a shape is wrong, or the layer is quantised.
        RuntimeError
            If an `edit()` is open.
        """
        self._require_float("load_state_dict")
        if not isinstance(arrays, Mapping):
            raise TypeError(f"arrays must be a mapping from names to arrays, got {type(arrays).__name__}")
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a string, got {prefix!r}")
        if is_being_edited(self._edits, os.getpid()):
            raise RuntimeError("load_state_dict is not possible while an edit() of this layer is open")
        given = {
            key[len(prefix) :]: arrays[key]
            for key in arrays
            if isinstance(key, str) and key.startswith(prefix)
        }
        kept = {}
        if not checks.flag("strict", strict):
            current = self._arrays()
            kept = {name: array for name, array in current.items() if name not in given}
            if len(kept) == len(current) and (arrays or prefix):
                raise ValueError(
                    f"with prefix {prefix!r}, arrays has none of this layer's names, such as "
                    f"{prefix + next(iter(current))!r}; it has {list(arrays)[:8]}"
                )
            given = {name: given.get(name, array) for name, array in current.items()}
        self._install(self._checked("arrays", given, prefix), kept)

    def edit(self) -> AbstractContextManager[MutableMapping[str, Array]]:
        """Change the weights in a `with` block, as in `with layer.edit() as weights: weights["bias"] += 1`.

        The changes are packed and take effect when the block ends. An exception discards them. Calls that
        are running on other threads finish on the old weights.

        Returns
        -------
        context manager
            It gives a dict like `state_dict()`, whose arrays may be changed in place or replaced.

        Raises
        ------
        ValueError
            If the layer is quantised.
        RuntimeError
            If another `edit()` is open.
        """
        return Edit(self, self._edits)

    def _begin_edit(self) -> tuple[dict[str, Array], dict[str, Array]]:
        self._require_float("edit")
        before = self._arrays()
        return before, {name: copy_of(array, array.dtype) for name, array in before.items()}

    def _finish_edit(self, before: dict[str, Array], draft: dict[str, Array]) -> None:
        self._install(self._checked("edit()", draft), before)

    def _checked(self, argument: str, given: Mapping[str, Any], prefix: str = "") -> dict[str, Array]:
        """The layer's own copies of exactly its arrays. Nothing is allocated until every shape is right."""
        found = {}
        for name, shape in self._shapes():
            if name not in given:
                raise ValueError(f"{argument} lacks {prefix + name!r}, of shape {shape}")
            label = f"{argument}: {prefix + name}"
            found[name] = check_shape(label, as_real(label, given[name]), shape)
        if unknown := [f"{prefix}{name}" for name in given if name not in found]:
            raise ValueError(f"{argument} has names that this layer lacks: {unknown}")
        return {name: self._convert(name, array) for name, array in found.items()}

    # ---- Copies and files ----

    def _export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """JSON values and the arrays themselves, from which `from_arrays` makes an equal layer."""
        rng = self._rng.bit_generator.state if self._rng else None
        config = {"options": self.options, "precision": self.precision, "rng": rng}
        return config | ({"untrainable": self._untrainable} if self._untrainable else {}), self._arrays()

    def _derive(self: Self, config: Mapping[str, Any], arrays: Mapping[str, Any]) -> Self:
        """A layer as from `from_arrays`, with this one's class, backend and user's attributes."""
        layer = from_arrays(type(self), config, arrays, self.backend)
        layer._set_user_attributes(self._user_attributes())
        return layer

    def __getstate__(self) -> dict[str, Any]:
        config, arrays = self._export()
        arrays = {name: copy_of(array, array.dtype) for name, array in arrays.items()}
        attributes = self._user_attributes()
        return {"config": config, "arrays": arrays, "backend": self.backend, "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(state["config"], state["arrays"], backends.surviving(state["backend"]))
        self._set_user_attributes(state["attributes"])


def from_arrays(
    cls: type[Self], config: Mapping[str, Any], arrays: Mapping[str, Any], backend: str | None = None
) -> Self:
    """A layer that holds copies of `arrays`. `config` is as `_export` gives it, and needs only "options"."""
    layer = cls.__new__(cls)
    layer._adopt(config, arrays, backend)
    return layer


def _generator_from(state: Any) -> np.random.Generator:
    bits = np.random.PCG64(0)
    try:
        bits.state = state
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise ValueError(f"rng must be the state of a PCG64 generator: {error!r}") from None
    return np.random.Generator(bits)
