"""mklpack, through its public interface."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import mklpack as mp
from mklpack.bench.cases import DECAY, LEARNING_RATE, Array, Arrays, Case, Data
from mklpack.bench.entrants import ALL_INT8, PRECISIONS, Entrant
from mklpack.bench.runtimes import Call

VERSION = mp.__version__
set_threads = mp.set_num_threads


def prepare(case: Case, data: Data, entrant: Entrant, threads: int) -> Call:
    mp.set_backend(entrant.runtime)
    if case.family == "activation":
        return _activation(case, data, from_output=entrant.variant == "from-output")
    if case.family == "matmul":
        weight = mp.PackedWeight(data.weights["weight"], transpose=True)
        return Call(partial(weight.matmul, data.x, out=np.empty_like(data.dy)))
    if case.mode == "decay":
        return _decay(case, start=1e-30 if entrant.variant == "tiny" else 1.0)

    layer = _layer(case, data)
    if entrant.variant in PRECISIONS:
        layer = layer.quantize(entrant.variant)
    elif entrant.variant == ALL_INT8:
        layer = layer.quantize("int8", input_precision="int8")
    lengths = {"lengths": case.lengths()} if case.spread else {}
    keywords: dict[str, Any] = lengths | case.resets()
    if case.option == "recurrent_dropout":
        keywords["rng"] = np.random.default_rng(0)
    if case.mode == "streaming":
        return _streaming(layer, data)
    if case.mode == "backward":
        return Call(partial(layer.backward, layer.forward(data.x)[1], data.dy), _gradients)

    def output(result: Any) -> Arrays:
        return {"y": result[0] if case.family == "recurrent" else result}

    def train() -> tuple[Any, Any]:
        result, tape = layer.forward(data.x, **keywords)
        gradients = layer.backward(tape, data.dy)
        if case.family != "batchnorm":
            with layer.edit() as weights:
                for name, gradient in gradients.params.items():
                    weights[name] -= LEARNING_RATE * gradient
        return result, gradients

    if case.mode == "training":
        return Call(train, lambda pair: output(pair[0]) | _gradients(pair[1]))
    return Call(partial(layer, data.x, **lengths), output)


def _layer(case: Case, data: Data) -> Any:
    layer: Any
    if case.family == "recurrent":
        layer = getattr(mp, case.layer.upper())(*case.shape[2:], case.depth, **case.keywords())
    elif case.family == "linear":
        layer = mp.Linear(case.shape[1], case.shape[2])
    else:
        layer = mp.BatchNorm(case.shape[1])
    layer.load_state_dict(data.weights, strict=False)  # batch norm keeps its count of batches
    return layer


def _gradients(gradients: Any) -> Arrays:
    return {"dx": gradients.input, **gradients.params}


def _streaming(layer: Any, data: Data) -> Call:
    frames, stream = list(data.x), layer.stream(batch=data.x.shape[1])

    def run() -> Array:
        for frame in frames:
            y: Array = stream.step(frame)
        return y

    return Call(run)


def _activation(case: Case, data: Data, from_output: bool) -> Call:
    name, options = ("gelu", {"approximate": "tanh"}) if case.layer == "gelu_tanh" else (case.layer, {})
    forward = partial(getattr(mp, name), data.x, **options)
    if case.mode != "backward":
        return Call(forward)
    backward = partial(
        getattr(mp, f"{name}_backward"), forward() if from_output else data.x, data.dy, **options
    )
    return Call(partial(backward, from_output=True) if from_output else backward, lambda dx: {"dx": dx})


def _decay(case: Case, start: float) -> Call:
    """From 1e-30 the state would pass through the subnormal numbers, which are slow unless flushed."""
    steps, batch, inputs, hidden = case.shape
    layer = mp.RNN(inputs, hidden, nonlinearity="relu", bias=False)
    with layer.edit() as weights:
        weights["weight_hh_l0"] = DECAY * np.eye(hidden)
    x, state = np.zeros((steps, batch, inputs), np.float32), np.full((1, batch, hidden), start, np.float32)
    return Call(partial(layer, x, state), lambda result: {"y": result[0] / start})
