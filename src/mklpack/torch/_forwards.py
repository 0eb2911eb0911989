"""The `forward` that `accelerate` gives to each kind of PyTorch module.

Each tries the engine, and leaves to PyTorch any call that turns out to be unfit for it, a wrong one included.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from .._bindings.torch.door import need_gradient
from . import _autograd, _private, _sequences
from ._call import BATCH_FIRST, CELL, TIME_FIRST, Call, Results, Unfit
from ._design import KINDS, describe, design_from, stack_for
from ._module import NOT_ITS_OWN, Swap

# A compiled graph can only name a module by a number.
_numbers = itertools.count()
_trainables: weakref.WeakValueDictionary[int, _Trainable] = weakref.WeakValueDictionary()

# Read at every call, since a module's attributes may be set at any time.
_structure = operator.itemgetter(
    "mode", "input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size"
)


@functools.lru_cache(maxsize=1024)
def _design(mode: str, inputs: int, hidden: int, layers: int, bias: bool, both: Any, projection: int) -> str:
    kind, _, nonlinearity = mode.lower().partition("_")
    if kind == "rnn" and nonlinearity not in ("tanh", "relu"):  # the engine has others, which PyTorch refuses
        raise Unfit
    own = {"nonlinearity": nonlinearity} if kind == "rnn" else {"proj_size": projection} if projection else {}
    try:
        sizes = {"input_size": inputs, "hidden_size": hidden, "num_layers": layers}
        return describe(KINDS[kind](**sizes, bias=bool(bias), bidirectional=bool(both), **own))
    except (TypeError, ValueError) as error:
        raise Unfit(str(error)) from None


def _refuse_autocast() -> None:
    if torch.is_autocast_enabled("cpu"):
        raise Unfit("it runs under autocast")


def _run_live(design: str, weights: list[Tensor], x: Tensor, h: Any, c: Any, call: Call) -> Results:
    return _autograd.run(stack_for(design, x), weights, x, h, c, call)


class RecurrentSwap(Swap):
    classes = nn.RNN, nn.LSTM, nn.GRU

    def forward(self, input: Any, hx: Any = None) -> Any:
        if not is_dynamo_compiling():
            return self._run(input, hx)
        if _private.compiler_takes_rnns():
            return self.plain(input, hx)
        return _private.uncompiled(self._run, input, hx)

    def _run(self, input: Any, hx: Any) -> Any:
        module = self.module()
        try:
            self.admit(module)
            if isinstance(input, PackedSequence):
                packed, x, call = input, input.data, Call(batch_sizes=input.batch_sizes)
                h, c = self._sorted_state(module, input, hx)
            else:
                packed, x, call = None, input, BATCH_FIRST if module.batch_first else TIME_FIRST
                h, c = _sequences.parts_of(hx, module.mode == "LSTM")
            _refuse_autocast()
            return _sequences.returned(self._compute(module, x, h, c, call), packed)
        except Unfit as unfit:
            reason = str(unfit)
        return self.leave(reason, input, hx)

    @staticmethod
    def _sorted_state(module: Any, packed: PackedSequence, hx: Any) -> tuple[Any, Any]:
        hx = None if hx is None else module.permute_hidden(hx, packed.sorted_indices)
        h, c = _sequences.parts_of(hx, module.mode == "LSTM")
        if c is not None:
            # PyTorch's LSTM does not check the state of a packed batch, and a wrong one can crash it.
            batch = packed.data, packed.batch_sizes
            message = "Expected hidden[%d] size {}, got {}"
            module.check_hidden_size(h, module.get_expected_hidden_size(*batch), message % 0)
            module.check_hidden_size(c, module.get_expected_cell_size(*batch), message % 1)
        return h, c

    def _compute(self, module: Any, x: Tensor, h: Any, c: Any, call: Call) -> Results:
        design = _design(*_structure(module.__dict__))
        weights = _private.recurrent_weights(module)
        dropout = module.dropout if module.training and module.num_layers > 1 else 0.0
        if not 0 <= dropout <= 1:
            raise Unfit
        frozen = self.frozen and self.packed(weights, design, None)
        if not frozen:
            if not dropout:
                return _run_live(design, weights, x, h, c, call)
            stack_for(design, x).check(weights, x, h, c, call)
            return _sequences.with_dropout(
                _run_live, design_from(design).layers, dropout, weights, x, h, c, call
            )
        if dropout:
            call = call._replace(dropout=dropout, seed=int(_sequences.draw_seed()))
        results: Results = frozen.forward(x, h, c, call)
        if need_gradient(weights, x, h, c):
            return _autograd.refuse_backward(results, x, h, c, *weights)
        return results


class _Trainable(Swap):
    """A module that can be trained even when frozen. After a backward pass, it reads live weights."""

    names: tuple[str, ...]  # of its weights

    def __init__(self, module: nn.Module, frozen: bool, precision: str | None) -> None:
        super().__init__(module, frozen, precision)
        self.number = next(_numbers)
        _trainables[self.number] = self

    def _traced(self, input: Any, hx: Any = None) -> Any:
        """Under torch.compile, which fuses a float module well, but must not drop a precision."""
        if not self.frozen or torch.compiler.is_exporting():
            return self.plain(input, hx)
        module = self.module()
        weights = self._weights(module)
        state = [] if hx is None else list(hx) if isinstance(hx, (tuple, list)) else [hx]
        if torch.is_grad_enabled() and any(each.requires_grad for each in (input, *state, *weights)):
            # We shall not hear of the backward pass.
            self.trained = self.trained or any(weight.requires_grad for weight in weights)
        elif (
            self.precision
            and input.is_cpu
            and not torch.is_autocast_enabled("cpu")
            and all(any(weight is own for own in self._own.values()) for weight in weights)
        ):
            parts = 2 if isinstance(module, nn.LSTMCell) else 1
            size = module.out_features if isinstance(module, nn.Linear) else module.hidden_size
            results = _call_frozen(self.number, input, state, weights, parts, size)
            return tuple(results) if parts == 2 else results[0]
        return self.plain(input, hx)

    def answer(self, x: Any, hx: Any, in_graph: bool = False) -> Any:
        """`in_graph` is for a call from a custom operator, which no observer looks into."""
        module, reason = self.module(), None
        try:
            if not in_graph:
                self.admit(module)
                _refuse_autocast()
            result = self._compute(module, x, hx)
        except Unfit as unfit:
            reason = str(unfit)
        if reason is not None:
            result = self.leave(reason, x, hx)
        if self.frozen and not self.trained and torch.is_grad_enabled():
            self._watch(result)
        return result

    def _compute(self, module: Any, x: Any, hx: Any) -> Any:
        raise NotImplementedError

    def _weights(self, module: nn.Module) -> list[Any]:
        return [weight for name in self.names if (weight := getattr(module, name)) is not None]

    def _usable_pack(self, weights: list[Any], design: str | None, x: Any, h: Any, c: Any) -> Any:
        if not self.frozen or self.trained or need_gradient(weights, x, h, c):
            return None
        return self.packed(weights, design, _private.count_edits)

    def _watch(self, result: Any) -> None:
        """Arrange to hear of a backward pass that may reach the weights."""
        if not _private.observer() and any(weight.requires_grad for weight in self._own.values()):
            for part in result if isinstance(result, tuple) else (result,):
                if isinstance(part, Tensor) and part.grad_fn is not None:
                    _private.lasting_node(part).register_prehook(self._note_training)

    def _note_training(self, _: object) -> None:
        for swap in self.with_sharers():
            swap.trained = True
            swap.drop_pack()


class CellSwap(_Trainable):
    classes = nn.RNNCell, nn.LSTMCell, nn.GRUCell
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"

    def forward(self, input: Any, hx: Any = None) -> Any:
        return self._traced(input, hx) if is_dynamo_compiling() else self.answer(input, hx)

    def _compute(self, module: Any, x: Any, hx: Any) -> Any:
        has_c = isinstance(module, nn.LSTMCell)
        h, c = _sequences.parts_of(hx, has_c)
        weights = _private.stored_weights(module, self.names) or self._weights(module)
        mode = "LSTM" if has_c else "GRU" if isinstance(module, nn.GRUCell) else f"RNN_{module.nonlinearity}"
        design = _design(mode, module.input_size, module.hidden_size, 1, len(weights) > 2, False, 0)
        if frozen := self._usable_pack(weights, design, x, h, c):
            _, h, c = frozen.forward(x, h, c, CELL)
        else:
            _, h, c = _run_live(design, weights, x, h, c, CELL)
        return (h, c) if has_c else h


class LinearSwap(_Trainable):
    """Only packed weights beat PyTorch's product, so it makes every other call."""

    classes = (nn.Linear,)
    names = "weight", "bias"

    def forward(self, input: Any) -> Any:
        return self._traced(input) if is_dynamo_compiling() else self.answer(input, None)

    def _compute(self, module: Any, x: Any, hx: None) -> Any:
        weights = _private.stored_weights(module, self.names)
        if weights is None:
            self.warn_of_precision(NOT_ITS_OWN)
        elif frozen := self._usable_pack(weights, None, x, None, None):
            return frozen.forward(x)
        return self.plain(x)


@torch.library.custom_op("mklpack::frozen", mutates_args=(), device_types="cpu")
def _call_frozen(
    number: int, x: Tensor, state: list[Tensor], weights: list[Tensor], parts: int, size: int
) -> list[Tensor]:
    """A module's usual call, from a compiled graph. `weights` only tell the compiler what the call reads."""
    hx = None if not state else tuple(state) if parts == 2 else state[0]
    with torch.no_grad():
        result = _trainables[number].answer(x, hx, in_graph=True)
    return [part.contiguous() for part in (result if parts == 2 else [result])]


@_call_frozen.register_fake
def _frozen_shapes(number: int, x: Tensor, state: Any, weights: Any, parts: int, size: int) -> list[Tensor]:
    return [x.new_empty(*x.shape[:-1], size) for _ in range(parts)]
