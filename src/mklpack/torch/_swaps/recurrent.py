"""The swaps of nn.RNN, nn.LSTM and nn.GRU, and of their cells."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from ..._bindings.torch.door import Derived, Unfit, are_parameters, dtype_of, need_gradient, parts_of, rows_of
from .. import _internals
from .._dataflow.compiled_graph import between_graphs
from .._gradients import differentiable
from .._recurrent import autograd, calls
from .._recurrent.calls import BATCH_FIRST, CELL, TIME_FIRST, Call, Results
from .._recurrent.design import OPTIONS, describe, design_from, runner_for
from . import compiled
from .base import Pack, Swap

# Read at every call, since a module's attributes may be set at any time.
_STRUCTURE = "mode", "input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size"


@functools.lru_cache(maxsize=1024)
def _design(mode: str, inputs: int, hidden: int, layers: int, bias: bool, both: Any, projection: int) -> str:
    kind, _, nonlinearity = mode.lower().partition("_")
    if kind == "rnn" and nonlinearity not in ("tanh", "relu"):  # the engine has others, which PyTorch refuses
        raise Unfit
    own = {"nonlinearity": nonlinearity} if kind == "rnn" else {"proj_size": projection} if projection else {}
    try:
        sizes = {"input_size": inputs, "hidden_size": hidden, "num_layers": layers}
        return describe(OPTIONS[kind](**sizes, bias=bool(bias), bidirectional=bool(both), **own))
    except (TypeError, ValueError) as error:
        raise Unfit(str(error)) from None


def _cell_designs(kind: str, inputs: int, hidden: int, nonlinearity: str = "") -> list[str]:
    """Without biases, and with."""
    return [_design(f"{kind}_{nonlinearity}", inputs, hidden, 1, bias, False, 0) for bias in (False, True)]


def _run_live(design: str, weights: list[Tensor], x: Tensor, h: Any, c: Any, call: Call) -> Results:
    return autograd.run(runner_for(design, x), weights, x, h, c, call)


def _repeat(design: str, call: Call, x: Tensor, h: Any, c: Any, *weights: Tensor) -> Results:
    return _run_live(design, list(weights), x, h, c, call)


class _StackSwap(Swap):
    """A cell is a stack of one layer, called for one step."""

    has_products = True
    warns = True

    def run(self, design: str, weights: list[Tensor], x: Tensor, h: Any, c: Any, call: Call) -> Results:
        # Weights that are computed for each call are quicker read than compared, but for a precision.
        if not (self.frozen and (self.precision or are_parameters(weights))):
            return autograd.run(runner_for(design, x), weights, x, h, c, call)
        (packed,) = self.packed(weights, rows_of(x), (design,))
        if is_grad_enabled():
            return self.run_packed(packed, design, weights, x, h, c, call)
        return packed.forward(x, h, c, call)  # type: ignore[no-any-return]

    def run_with_dropout(
        self, share: float, design: str, weights: list[Tensor], x: Tensor, h: Any, c: Any, call: Call
    ) -> Results:
        runner_for(design, x).check(weights, x, h, c, call)
        layers = design_from(design).layers
        runs: list[Any] = [_run_live] * len(layers)
        if self.frozen and (self.precision or are_parameters(weights)):
            packs = self.packed(weights, rows_of(x), tuple(text for text, _ in layers))
            runs = [functools.partial(self.run_packed, packed) for packed in packs]
        return calls.with_dropout(runs, layers, share, weights, x, h, c, call)

    def run_packed(
        self, packed: Any, design: str, weights: list[Tensor], x: Tensor, h: Any, c: Any, call: Call
    ) -> Results:
        results: Results = packed.forward(x, h, c, call)
        if need_gradient(weights, x, h, c):
            repeat = functools.partial(_repeat, design, call)
            results = differentiable(
                results, repeat, self.packs, *autograd.to_keep(weights, x, h, c, call), *weights
            )
        return results

    def pack(self, sources: list[Tensor], designs: tuple[str, ...]) -> Pack:
        """A pack for each of some stacks that run in turn: the whole module, or each of its layers."""
        dtype, sizes = dtype_of(sources[0]), design_from(designs[0])
        width, raw = sizes.state_sizes[-1], self.raw_input is not False
        precision, reason = self.choose_precision("recurrent", dtype, sizes.directions * width, width, False)
        first, why_wider = self.choose_precision("recurrent", dtype, sizes.features, width, raw)
        if first != precision:
            reason = f"its first input product is in {first}, as {why_wider}"
        packs = []
        for design in designs:
            count = len(design_from(design).shapes) if len(designs) > 1 else len(sources)
            packs.append(runner_for(design, sources[0], precision, first).pack(sources[:count]))
            sources, first = sources[count:], precision
        return Pack(packs, precision, reason)


class RecurrentSwap(_StackSwap):
    classes = nn.RNN, nn.LSTM, nn.GRU
    relies_on = ("permute_hidden",)

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._design = Derived(_design, _STRUCTURE)

    def forward(self, input: Any, hx: Any = None) -> Any:
        if not is_dynamo_compiling():
            return self.call(input, hx)
        if _internals.compiler_takes_rnns():
            return self.plain(input, hx)
        return _internals.uncompiled(between_graphs, self.call, input, hx)

    def compute(self, module: Any, input: Any, hx: Any) -> Any:
        if isinstance(input, PackedSequence):
            packed, x, call = input, input.data, Call(batch_sizes=input.batch_sizes)
            h, c = self._sorted_state(module, input, hx)
        else:
            packed, x, call = None, input, BATCH_FIRST if module.batch_first else TIME_FIRST
            h, c = parts_of(hx, module.mode == "LSTM")
        design = self._design.of(module)
        weights = _internals.recurrent_weights(module)
        dropout = module.dropout if module.training and module.num_layers > 1 else 0.0
        if not dropout:
            y, h, c = self.run(design, weights, x, h, c, call)
        elif 0 < dropout <= 1:
            y, h, c = self.run_with_dropout(dropout, design, weights, x, h, c, call)
        else:
            raise Unfit
        return (y, h if c is None else (h, c)) if packed is None else calls.returned((y, h, c), packed)

    @staticmethod
    def _sorted_state(module: Any, packed: PackedSequence, hx: Any) -> tuple[Any, Any]:
        hx = None if hx is None else module.permute_hidden(hx, packed.sorted_indices)
        h, c = parts_of(hx, module.mode == "LSTM")
        if c is not None:
            # PyTorch's LSTM does not check the state of a packed batch, and a wrong one can crash it.
            batch = packed.data, packed.batch_sizes
            message = "Expected hidden[%d] size {}, got {}"
            module.check_hidden_size(h, module.get_expected_hidden_size(*batch), message % 0)
            module.check_hidden_size(c, module.get_expected_cell_size(*batch), message % 1)
        return h, c


class CellSwap(_StackSwap):
    classes = nn.RNNCell, nn.LSTMCell, nn.GRUCell
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._has_c = isinstance(module, nn.LSTMCell)
        own = ("nonlinearity",) if isinstance(module, nn.RNNCell) else ()
        self._kind = kind = "RNN" if own else "LSTM" if self._has_c else "GRU"
        self._designs = Derived(functools.partial(_cell_designs, kind), ("input_size", "hidden_size", *own))

    def forward(self, input: Any, hx: Any = None) -> Any:
        return self.traced(input, hx) if is_dynamo_compiling() else self.call(input, hx)

    def compute(self, module: Any, x: Any, hx: Any) -> Any:
        h, c = parts_of(hx, self._has_c)
        weights = _internals.weights(module, self.names)
        _, h, c = self.run(self._designs.of(module)[len(weights) > 2], weights, x, h, c, CELL)
        return h if c is None else (h, c)

    def in_graph(self, x: Any, h: Any, c: Any, *weights: Tensor) -> Any:
        _, h, c = self.run(self._designs.of(self.module())[len(weights) > 2], list(weights), x, h, c, CELL)
        return h if c is None else (h, c)

    def traced(self, x: Any, hx: Any) -> Any:
        if not compiled.keeps_precision(self, x):
            return self.plain(x, hx)
        module = self.module()
        mode = f"RNN_{module.nonlinearity}" if self._kind == "RNN" else self._kind
        h, c = hx if self._has_c and hx is not None else (hx, None)
        weights = [weight for name in self.names if (weight := getattr(module, name)) is not None]
        state = compiled.call(self, "cell", [x, h, c, *weights], f'"{mode}"')
        return tuple(state) if self._has_c else state[0]


def _pytorchs_cell(mode: str, x: Tensor, h: Any, c: Any, *weights: Tensor) -> Any:
    rows = x.reshape(-1, x.shape[-1])
    zeros = rows.new_zeros(rows.shape[0], weights[1].shape[1])
    h, c = (zeros if part is None else part.reshape(zeros.shape) for part in (h, c))
    shape = *x.shape[:-1], zeros.shape[1]
    if mode == "LSTM":
        return tuple(part.view(shape) for part in torch.lstm_cell(rows, (h, c), *weights))
    return getattr(torch, f"{mode.lower()}_cell")(rows, h, *weights).view(shape)


compiled.REFERENCES["cell"] = _pytorchs_cell
