"""PyTorch modules with the options of mklpack's own recurrent layers."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from .._base import backends, checks
from .._base.arrays import as_integers, as_real
from .._base.options import fraction
from .._bindings.torch.door import Unfit, is_usual_call, parts_of
from ..recurrent.sizes import norm_start
from . import _internals
from ._recurrent import autograd, calls, custom_operator, equations
from ._recurrent.calls import BATCH_FIRST, TIME_FIRST, Call, Results
from ._recurrent.design import OPTIONS, describe, design_from, runner_for

# The options that may be set after construction, with their checks.
_SETTABLE = {"batch_first": checks.flag, "dropout": fraction, "recurrent_dropout": fraction}


class Recurrent(nn.Module):
    """What `RNN`, `LSTM` and `GRU` share."""

    _kind: ClassVar[str]

    input_size: int | None
    hidden_size: int
    num_layers: int
    batch_first: bool
    bidirectional: bool
    reverse: bool
    dropout: float
    recurrent_dropout: float

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        *,
        device: Any = None,
        dtype: Any = None,
        backend: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        checked = OPTIONS[self._kind](**sizes, **options)
        if dtype is not None and not isinstance(dtype, torch.dtype):
            dtype = getattr(torch, checks.float_dtype(dtype).name)
        if dtype is not None and not dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating-point type, got {dtype}")
        self.backend = None if backend is None else backends.resolve(backend)
        own = {name: value for name, value in checked.as_dict().items() if name != "dtype"}
        vars(self).update(own)
        # Plain values alone, which torch.compile can read and a pickle can hold.
        design = design_from(describe(checked, self.backend))
        self._design, self._layers, self._names = design.text, design.layers, tuple(design.shapes)
        self._features, self._state_sizes = design.features, design.state_sizes
        self._option_names = (*own, "backend")
        self._warned = False
        for name, shape in design.shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTABLE:
            value = _SETTABLE[name](name, value)
        elif name in vars(self).get("_option_names", ()):
            raise AttributeError(f"{name} cannot change; make another module, and load this one's state dict")
        super().__setattr__(name, value)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that make another module, or an mklpack layer, like this one."""
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        """The sizes, and the options that differ from their defaults, for `print`."""
        usual = {field.name: field.default for field in dataclasses.fields(OPTIONS[self._kind])}
        changed = {name: value for name, value in self.options.items() if value != usual.get(name)}
        sizes = [str(changed.pop(name)) for name in ("input_size", "hidden_size")]
        return ", ".join([*sizes, *(f"{name}={value!r}" for name, value in changed.items())])

    def reset_parameters(self) -> None:
        """Draw the weights as PyTorch does. Layer norm starts with gains of one, and no bias of its own."""
        bound = self.hidden_size**-0.5
        for name, parameter in self.named_parameters():
            if (start := norm_start(name)) is not None:
                nn.init.constant_(parameter, start)
            else:
                nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing, as PyTorch's does on a CPU."""

    def forward(
        self, x: Any, state: Any = None, *, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, Any]:
        """Run the stack over some sequences.

        Parameters
        ----------
        x : Tensor or PackedSequence
            (T, N, I), or (N, T, I) with `batch_first`, or (T, I) for one sequence alone.
        state : Tensor or tuple, optional
            `h`, which is (L·D, N, P); for an LSTM `(h, c)`, where `c` is (L·D, N, H). One sequence alone has
            no N. None is zeros.
        lengths : integers, optional
            (N,): the steps of each sequence of a padded batch. The padding is never read, and is zero in `y`.
        resets : booleans, optional
            Or 0 and 1. They are shaped as `x` without I, and packed as `x` is if it is packed. Where one is
            true, the state is zero before that step. They are not for a reverse or bidirectional module.

        Returns
        -------
        y : Tensor or PackedSequence
            The last layer's output, laid out as `x` with D·P features.
        state : Tensor or tuple
            The state after each sequence's last step, shaped as the one given.
        """
        if is_dynamo_compiling():
            if isinstance(x, PackedSequence):  # its sizes are data
                return _internals.uncompiled(self._forward, x, state, lengths, resets)  # type: ignore[no-any-return]
        elif lengths is resets is None and not (self.training and (self.dropout or self.recurrent_dropout)):
            # The engine's own checks are quicker than those below, which are there for their messages.
            weights = _internals.stored_weights(self, self._names)
            if weights and type(x) is Tensor and is_usual_call(self, [], _internals.PROBES):
                try:
                    h, c = parts_of(state, len(self._state_sizes) == 2)
                    call = BATCH_FIRST if self.batch_first else TIME_FIRST
                    y, h, c = autograd.run(runner_for(self._design, x), weights, x, h, c, call)
                    return y, h if c is None else (h, c)
                except Unfit:
                    pass
        return self._forward(x, state, lengths, resets)

    def _forward(self, x: Any, state: Any, lengths: Any, resets: Any) -> tuple[Any, Any]:
        weights = None if is_dynamo_compiling() else _internals.stored_weights(self, self._names)
        weights = weights or [getattr(self, name) for name in self._names]
        packed = x if isinstance(x, PackedSequence) else None
        x = _checked_tensor("x", x if packed is None else packed.data, weights[0])
        batch = self._batch(x, packed)
        h, c = self._checked_state(state, batch, weights[0])
        if packed is not None:
            h, c = calls.reorder(h, packed.sorted_indices), calls.reorder(c, packed.sorted_indices)
        call = Call(
            batch_first=self.batch_first and packed is None,
            batch_sizes=None if packed is None else packed.batch_sizes,
            lengths=None if lengths is None else self._checked_lengths(lengths, x, batch, packed),
            resets=None if resets is None else self._checked_resets(resets, x, packed),
            recurrent_dropout=self.recurrent_dropout if self.training else 0.0,
        )
        if self.training and self.dropout and self.num_layers > 1:
            runs = [self._run] * self.num_layers
            results = calls.with_dropout(runs, self._layers, self.dropout, weights, x, h, c, call)
        else:
            results = self._run(self._design, weights, x, h, c, call)
        return calls.returned(results, packed)

    def _run(self, design: str, weights: list[Tensor], x: Tensor, h: Any, c: Any, call: Call) -> Results:
        seed = calls.draw_seed() if call.recurrent_dropout else None
        if is_dynamo_compiling():
            if custom_operator.serves(x):
                return custom_operator.run(design, weights, x, h, c, call, seed)
            return _internals.uncompiled(self._loop, "", design, weights, x, h, c, call)  # type: ignore[no-any-return]
        try:
            if reason := _internals.as_at_first(self, _internals.observer(x, h, c, weights)):
                if _internals.takes_operators() and call.batch_sizes is None and custom_operator.serves(x):
                    return custom_operator.run(design, weights, x, h, c, call, seed)
                raise Unfit(reason)
            seeded = call if seed is None else call._replace(seed=int(seed))
            return autograd.run(runner_for(design, x), weights, x, h, c, seeded)
        except Unfit as unfit:
            reason = str(unfit)
        return self._loop(reason, design, weights, x, h, c, call)

    def _loop(
        self, reason: str, text: str, weights: list[Tensor], x: Tensor, h: Any, c: Any, call: Call
    ) -> Results:
        design = design_from(text)
        for (name, shape), weight in zip(design.shapes.items(), weights, strict=True):
            if weight.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(weight.shape)}")
        masks = None
        if call.recurrent_dropout:
            ones = x.new_ones(design.sweeps, calls.count_of(x, call), design.state_sizes[0])
            masks = nn.functional.dropout(ones, call.recurrent_dropout)
        results = equations.compute(design, weights, x, h, c, call, masks)
        if reason and not self._warned:
            self._warned = True
            name = f"{type(self).__name__}({self.extra_repr()})"
            warnings.warn(f"mklpack leaves {name} to PyTorch: {reason}", stacklevel=2)
        return results

    def _batch(self, x: Tensor, packed: PackedSequence | None) -> tuple[int, ...]:
        """Check the shape of x, and return (N,), or () for one sequence alone."""
        if x.dim() not in ((2, 3) if packed is None else (2,)) or x.shape[-1] != self._features:
            axes = "rows" if packed is not None else "N, T" if self.batch_first else "T, N"
            raise ValueError(f"x must have shape ({axes}, {self._features}), got {tuple(x.shape)}")
        if packed is not None:
            return (int(packed.batch_sizes[0]),)
        return () if x.dim() == 2 else (x.shape[0 if self.batch_first else 1],)

    def _checked_state(self, state: Any, batch: tuple[int, ...], weight: Tensor) -> list[Any]:
        parts: list[Any] = [state, None]
        if state is not None and len(self._state_sizes) == 2:
            if not isinstance(state, (tuple, list)) or len(state) != 2:
                raise ValueError(f"state of an LSTM must be a pair (h, c), got {type(state).__name__}")
            parts = list(state)
        for index, size in enumerate(self._state_sizes):
            if parts[index] is not None:
                name = f"state {'hc'[index]}"
                shape = self.num_layers * (1 + self.bidirectional), *batch, size
                parts[index] = _checked_tensor(name, parts[index], weight)
                if parts[index].shape != shape:
                    raise ValueError(f"{name} must have shape {shape}, got {tuple(parts[index].shape)}")
        return parts

    def _checked_lengths(self, lengths: Any, x: Tensor, batch: tuple[int, ...], packed: Any) -> Tensor:
        if packed is not None or not batch:
            raise ValueError("lengths is for a padded batch, not for a PackedSequence or one sequence alone")
        if is_dynamo_compiling() or _internals.observer():  # the engine checks the values
            checked = _as_tensor("lengths", lengths).cpu()
            if checked.is_floating_point() or checked.dtype == torch.bool:
                raise TypeError(f"lengths must be integers, got {checked.dtype}")
        else:
            numbers = lengths.tolist() if isinstance(lengths, Tensor) else lengths
            checked = torch.from_numpy(as_integers("lengths", numbers, 0, x.shape[int(self.batch_first)]))
        if checked.shape != batch:
            raise ValueError(f"lengths must have shape {batch}, got {tuple(checked.shape)}")
        return checked.long()

    def _checked_resets(self, resets: Any, x: Tensor, packed: PackedSequence | None) -> Tensor:
        if self.bidirectional or self.reverse:
            raise ValueError("resets are not for a reverse or bidirectional layer")
        if isinstance(resets, PackedSequence):
            if packed is None or _packing(resets) != _packing(packed):
                raise ValueError("resets that are a PackedSequence must be packed as x is")
            resets = resets.data
        checked = _as_tensor("resets", resets).to(x.device)
        if checked.is_complex():
            raise TypeError(f"resets must hold booleans, got dtype {checked.dtype}")
        if checked.dtype != torch.bool and not (is_dynamo_compiling() or _internals.observer(checked)):
            others = checked[(checked != 0) & (checked != 1)]
            if len(others):
                raise ValueError(f"resets must hold booleans, or only 0 and 1, got {others[0].item()}")
        if checked.shape != x.shape[:-1]:
            raise ValueError(f"resets must have shape {tuple(x.shape[:-1])}, got {tuple(checked.shape)}")
        return checked.to(torch.bool, copy=True)  # the caller may fill it anew before the backward pass


def _packing(packed: PackedSequence) -> list[Any]:
    return [None if each is None else each.tolist() for each in (packed.batch_sizes, packed.sorted_indices)]


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    # PyTorch takes no negative strides, warns of a read-only array, and reads what a mask hides.
    if not is_dynamo_compiling() and (isinstance(value, np.ndarray) or not _internals.observer()):
        value = as_real(name, value).copy()
    return torch.as_tensor(value, device="cpu")


def _checked_tensor(name: str, value: Any, weight: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype == weight.dtype:
        return value
    if value.is_floating_point() and torch.is_autocast_enabled(value.device.type):
        return value.to(weight.dtype)
    raise ValueError(f"{name} must be {weight.dtype}, as the weights are, got {value.dtype}")


class RNN(Recurrent):
    """A stack of plain recurrent layers, as `nn.RNN` with layer norm, recurrent dropout, lengths and resets.

    Its shapes and notes are those of `LSTM`, with P equal to H and a state of `h` alone.

    Parameters
    ----------
    input_size, hidden_size, num_layers, device, dtype, backend
        As for `LSTM`.
    **options
        `bias`, `batch_first`, `dropout`, `bidirectional`, `layer_norm`, `recurrent_dropout`, `reverse`,
        `clip` and `nonlinearity`, as for `mklpack.RNN`.
    """

    _kind = "rnn"


class LSTM(Recurrent):
    """A stack of LSTM layers, as `nn.LSTM` with layer norm, recurrent dropout, lengths and resets.

    In shapes, T counts steps, N sequences, I inputs, H hidden units, L layers and D directions. P is
    `proj_size`, or H without one.

    Parameters
    ----------
    input_size : int or None
        I. None means that `x` is already multiplied by the input's weights, and has 4·H features.
    hidden_size : int
        H.
    num_layers : int
        L.
    device, dtype : optional
        Those of the parameters, as in PyTorch.
    backend : str, optional
        `"native"` or `"mkl"`. None follows `mklpack.get_backend()`.
    **options
        `bias`, `batch_first`, `dropout`, `bidirectional`, `proj_size`, `layer_norm`, `recurrent_dropout`,
        `reverse`, `clip`, `peepholes` and `activations`, as for `mklpack.LSTM`. Only `batch_first`,
        `dropout` and `recurrent_dropout` can be set later.

    Notes
    -----
    Parameters have PyTorch's names, shapes and initial values, so without layer norm and peepholes a state
    dict passes either way. Both kinds of dropout follow `train`, `eval` and `torch.manual_seed`.

    `torch.compile` and `torch.export` keep a call as one operator, `mklpack::recurrent`, for any length and
    batch size; a `PackedSequence` breaks the graph. Under autocast the module computes in its weights' dtype.
    Second derivatives run as a Python loop over PyTorch's operators. So, with one warning, do other devices,
    dtypes other than float32 and float64, `torch.func` and tracing.
    """

    _kind = "lstm"


class GRU(Recurrent):
    """A stack of GRU layers, as `nn.GRU` with layer norm, recurrent dropout, lengths and resets.

    Its shapes and notes are those of `LSTM`, with P equal to H and a state of `h` alone.

    Parameters
    ----------
    input_size, hidden_size, num_layers, device, dtype, backend
        As for `LSTM`.
    **options
        `bias`, `batch_first`, `dropout`, `bidirectional`, `layer_norm`, `recurrent_dropout`, `reverse`,
        `clip`, `reset_after` and `activations`, as for `mklpack.GRU`.
    """

    _kind = "gru"
