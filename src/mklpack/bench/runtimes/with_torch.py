"""PyTorch, eager. Its inputs are tensors already, and packed beforehand where they are packed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from mklpack.bench.cases import LEARNING_RATE, MODELS, Case, Data
from mklpack.bench.entrants import Entrant
from mklpack.bench.runtimes import Call, torch_models

VERSION = str(torch.__version__)
set_threads = torch.set_num_threads

# The functions behind `torch.nn.functional`, where they are public.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in ("relu", "tanh", "sqrt", "abs", "sigmoid")},
    **{name: getattr(functional, name) for name in ("silu", "softplus", "leaky_relu", "elu", "gelu")},
    "hard_sigmoid": functional.hardsigmoid,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "softmax": partial(torch.softmax, dim=-1),
    "log_softmax": partial(torch.log_softmax, dim=-1),
}


def prepare(case: Case, data: Data, entrant: Entrant, threads: int) -> Call:
    if case.layer in MODELS:
        model = torch_models.make_model(case)
        return torch_models.call_model(_quantized(model) if entrant.precision else model, case)
    x, dy = tensor(data.x), tensor(data.dy)
    if case.family == "activation":
        return _activation(case, x, dy)
    if case.family == "matmul":
        weight = tensor(data.weights["weight"]).T.contiguous()
        return Call(partial(torch.mm, x, weight, out=dy), context=torch.inference_mode)
    if case.mode == "streaming":
        return _streaming(case, data)
    module = make_module(case, data)
    if entrant.variant == "prepacked":
        return _prepacked(case, x, [weight.detach() for weight in module.parameters()])
    if (case.family, case.mode) == ("linear", "inference"):
        return Call(partial(functional.linear, x, module.weight, module.bias), context=torch.inference_mode)
    return call_module(module, case, x, dy, entrant.variant)


def tensor(array: Any) -> Tensor:
    """A copy in PyTorch's own, aligned memory."""
    return torch.from_numpy(array).clone()


def make_module(case: Case, data: Data) -> Any:
    if case.family == "recurrent":
        module = getattr(nn, case.layer.upper())(*case.shape[2:])
    elif case.family == "linear":
        module = nn.Linear(case.shape[1], case.shape[2])
    else:
        module = getattr(nn, f"BatchNorm{max(1, len(case.shape) - 2)}d")(case.shape[1])
    module.load_state_dict({name: torch.from_numpy(array) for name, array in data.weights.items()})
    return module.train(case.mode != "inference")


def call_module(module: nn.Module, case: Case, x: Tensor, dy: Tensor, variant: str) -> Call:
    """Inference, the backward pass alone, or a training step."""
    packed = variant == "packed"
    source: Any = x
    if packed:
        lengths = torch.from_numpy(case.lengths())
        source = pack_padded_sequence(x, lengths, enforce_sorted=False)
        x, dy = source.data, pack_padded_sequence(dy, lengths, enforce_sorted=False).data
    names, weights = zip(*module.named_parameters(), strict=True)
    leaves = (x.requires_grad_(case.mode != "inference"), *weights)
    recurrent = case.family == "recurrent"

    @contextmanager
    def context() -> Iterator[None]:
        # oneDNN's LSTM rearranges the weights on every call, so PyTorch's own is faster on some shapes.
        torch.backends.mkldnn.enabled = variant != "no-onednn"  # type: ignore[assignment]
        with torch.inference_mode(case.mode == "inference"):
            yield

    def forward() -> Any:
        y = module(source)[0] if recurrent else module(source)
        return y.data if packed else y

    def unpack(rows: Tensor) -> Tensor:
        rows = rows.detach()
        return pad_packed_sequence(PackedSequence(rows, *source[1:]))[0] if packed else rows

    def named(gradients: tuple[Tensor, ...]) -> dict[str, Tensor]:
        return {"dx": unpack(gradients[0]), **dict(zip(names, gradients[1:], strict=True))}

    def train() -> tuple[Tensor, tuple[Tensor, ...]]:
        y = forward()
        gradients = torch.autograd.grad(y, leaves, dy)
        if case.family != "batchnorm":
            with torch.no_grad():
                for weight, gradient in zip(weights, gradients[1:], strict=True):
                    weight.sub_(gradient, alpha=LEARNING_RATE)
        return y, gradients

    if case.mode == "inference":
        return Call(forward, lambda y: {"y": unpack(y)}, context)
    if case.mode == "backward":
        return Call(partial(torch.autograd.grad, forward(), leaves, dy, retain_graph=True), named, context)
    return Call(train, lambda pair: {"y": unpack(pair[0]), **named(pair[1])}, context)


def _quantized(model: nn.Module) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated
        return torch.ao.quantization.quantize_dynamic(model)  # type: ignore[no-untyped-call]


def _prepacked(case: Case, x: Tensor, weights: list[Tensor]) -> Call:
    """oneDNN on weights rearranged beforehand, through the operators meant for `torch.compile`."""
    onednn = torch.ops.mkldnn
    if case.layer == "linear":
        packed = onednn._reorder_linear_weight(weights[0], len(x))
        linear = partial(onednn._linear_pointwise.default, x, packed, weights[1], "none", [], "")
        return Call(linear, context=torch.inference_mode)
    _, batch, _, hidden = case.shape
    options = {"hidden_size": hidden, "reverse": False, "has_biases": True, "batch_first": False}
    packed = onednn._reorder_mkldnn_rnn_layer_weight(*weights[:2], input_size=x.shape, **options)
    zeros = torch.zeros(batch, hidden)
    lstm = partial(
        torch.ops.aten.mkldnn_rnn_layer.default,
        *(x, *packed, *weights[2:], zeros, zeros),
        **options,
        batch_sizes=[],
        mode=2,  # LSTM
        num_layers=1,
        bidirectional=False,
        train=False,
    )
    return Call(lstm, lambda outputs: {"y": outputs[0]}, torch.inference_mode)


def _streaming(case: Case, data: Data) -> Call:
    cell = getattr(nn, f"{case.layer.upper()}Cell")(*case.shape[2:])
    cell.load_state_dict({name.removesuffix("_l0"): tensor(array) for name, array in data.weights.items()})
    frames = list(tensor(data.x))

    def run() -> Any:
        state = None
        for frame in frames:
            state = cell(frame, state)
        return state

    return Call(run, lambda state: {"y": state[0] if case.layer == "lstm" else state}, torch.inference_mode)


def _activation(case: Case, x: Tensor, dy: Tensor) -> Call:
    function = _ACTIVATIONS[case.layer]
    if case.mode == "inference":
        return Call(partial(function, x), context=torch.inference_mode)
    # The gradient's own node, without the cost of starting autograd's engine, which a real graph pays once.
    node: Any = function(x.requires_grad_()).grad_fn
    return Call(partial(node, dy), lambda dx: {"dx": dx}, torch.no_grad)
