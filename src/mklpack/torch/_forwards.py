"""The `forward` that `accelerate` gives to each kind of PyTorch module.

Each tries the engine, and leaves to PyTorch any call that turns out to be unfit for it, a wrong one included.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from . import _autograd, _private, _sequences
from ._call import Call, Results, Unfit
from ._design import KINDS, describe, design_from, stack_for
from ._door import need_gradient
from ._module import NOT_ITS_OWN, Swap

_CELL, _TIME_FIRST, _BATCH_FIRST = Call(cell=True), Call(), Call(batch_first=True)
_CELL_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_LINEAR_WEIGHTS = "weight", "bias"

# Read at every call, since a module's attributes may be set at any time.
_structure = operator.itemgetter(
    "mode", "input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size"
)


@functools.lru_cache(maxsize=1024)
def _design(mode: str, inputs: int, hidden: int, layers: int, bias: bool, both: Any, projection: int) -> str:
    kind, _, nonlinearity = mode.lower().partition("_")
    own = {"nonlinearity": nonlinearity} if kind == "rnn" else {"proj_size": projection} if projection else {}
    try:
        sizes = {"input_size": inputs, "hidden_size": hidden, "num_layers": layers}
        return describe(KINDS[kind](**sizes, bias=bool(bias), bidirectional=bool(both), **own))
    except (TypeError, ValueError) as error:
        raise Unfit(str(error)) from None


def _parts(state: Any, has_c: bool) -> tuple[Any, Any]:
    if state is None or not has_c:
        return state, None
    if (
        not isinstance(state, (tuple, list, Tensor))
        or len(state) != 2
        or state[0] is None
        or state[1] is None
    ):
        raise Unfit
    return state[0], state[1]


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
            h, c = _parts(hx, module.mode == "LSTM")
            if isinstance(input, PackedSequence):
                packed, x, call = input, input.data, Call(batch_sizes=input.batch_sizes)
                h, c = self._sorted_state(module, input, h, c)
            else:
                packed, x, call = None, input, _BATCH_FIRST if module.batch_first else _TIME_FIRST
            _refuse_autocast()
            return _sequences.returned(self._compute(module, x, h, c, call), packed)
        except Unfit as unfit:
            reason = str(unfit)
        return self.leave(reason, input, hx)

    @staticmethod
    def _sorted_state(module: Any, packed: PackedSequence, h: Any, c: Any) -> tuple[Any, Any]:
        h, c = (_sequences.reorder(part, packed.sorted_indices) for part in (h, c))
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

    _trained = False

    def refresh(self) -> None:
        super().refresh()
        self._trained = False

    def _traced(self, *arguments: Any) -> Any:
        """Under torch.compile, which will train the weights without a word to us if it can."""
        if self.frozen and torch.is_grad_enabled() and not torch.compiler.is_exporting():
            self._trained |= any(weight.requires_grad for weight in self.module().parameters())
        return self.plain(*arguments)

    def _watched(self, result: Any) -> Any:
        """The result of a call that was not made from the pack."""
        if self.frozen and not self._trained and torch.is_grad_enabled() and not _private.observer():
            learns = any(weight.requires_grad for weight in self._own.values())
            for part in result if isinstance(result, tuple) else (result,):
                if learns and isinstance(part, Tensor) and part.grad_fn is not None:
                    part.grad_fn.register_prehook(self._note_training)
        return result

    def _note_training(self, _: object) -> None:
        self._trained, self._packed = True, (None, None)


class CellSwap(_Trainable):
    classes = nn.RNNCell, nn.LSTMCell, nn.GRUCell

    def forward(self, input: Any, hx: Any = None) -> Any:
        if is_dynamo_compiling():
            return self._traced(input, hx)
        module = self.module()
        try:
            self.admit(module)
            _refuse_autocast()
            has_c = isinstance(module, nn.LSTMCell)
            h, c = _parts(hx, has_c)
            weights = _private.stored_weights(module, _CELL_WEIGHTS) or [
                weight for name in _CELL_WEIGHTS if (weight := getattr(module, name)) is not None
            ]
            mode = (
                "LSTM" if has_c else "GRU" if isinstance(module, nn.GRUCell) else f"RNN_{module.nonlinearity}"
            )
            design = _design(mode, module.input_size, module.hidden_size, 1, len(weights) > 2, False, 0)
            if self.frozen and not self._trained and not need_gradient(weights, input, h, c):
                frozen = self.packed(weights, design, _private.edits(weights))
                if frozen:
                    _, h, c = frozen.forward(input, h, c, _CELL)
                    return (h, c) if has_c else h
            _, h, c = _run_live(design, weights, input, h, c, _CELL)
            return self._watched((h, c) if has_c else h)
        except Unfit as unfit:
            reason = str(unfit)
        return self._watched(self.leave(reason, input, hx))


class LinearSwap(_Trainable):
    """Only packed weights beat PyTorch's product, so it makes every other call."""

    classes = (nn.Linear,)

    def forward(self, input: Any) -> Any:
        if is_dynamo_compiling():
            return self._traced(input)
        module, reason = self.module(), ""
        try:
            if self.frozen and not self._trained:
                self.admit(module)
                _refuse_autocast()
                weights = _private.stored_weights(module, _LINEAR_WEIGHTS)
                if weights is None:
                    self.warn_of_precision(NOT_ITS_OWN)
                elif not need_gradient(weights, input, None, None) and (
                    frozen := self.packed(weights, None, _private.edits(weights))
                ):
                    return frozen.forward(input)
        except Unfit as unfit:
            reason = str(unfit)
        return self._watched(self.leave(reason, input))
