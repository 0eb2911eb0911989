"""NumPy: as a peer in float32, and as the reference in float64."""

from __future__ import annotations

from functools import partial

import numpy as np
from threadpoolctl import ThreadpoolController

from mklpack.bench import equations
from mklpack.bench.cases import DECAY, LEARNING_RATE, Array, Arrays, Case, Data, make_data
from mklpack.bench.entrants import Entrant
from mklpack.bench.runtimes import Call

_blas = ThreadpoolController().select(user_api="blas")
VERSION = ", ".join(
    [
        np.__version__,
        *(f"{lib['internal_api']} {lib.get('architecture', '')}".strip() for lib in _blas.info()),
    ]
)


def set_threads(count: int) -> None:
    _blas.limit(limits=count)


def reference(case: Case) -> Arrays:
    if case.mode == "decay":
        steps, batch, _, hidden = case.shape
        return {"y": np.ones((batch, hidden)) * DECAY ** np.arange(1, steps + 1)[:, None, None]}
    with _blas.limit(limits=1):  # so that no thread is left spinning
        data = make_data(case).astype(np.float64)
        if case.depth > 1:
            y = data.x
            for layer in range(case.depth):
                y = equations.Recurrent(case.layer, data.weights, layer).forward(y)
            return {"y": y[-1] if case.mode == "streaming" else y}
        call = prepare(case, data, Entrant("numpy"), 1)
        return call.answer(call.run())


def prepare(case: Case, data: Data, entrant: Entrant, threads: int) -> Call:
    x, dy, weights = data.x, data.dy, data.weights
    if case.family == "recurrent":
        return _recurrent(case, data)
    if case.family == "linear":
        return _linear(case, data)
    if case.family == "matmul":
        return Call(partial(np.matmul, x, np.ascontiguousarray(weights["weight"].T), out=np.empty_like(dy)))
    if case.family == "batchnorm":
        if case.mode == "training":
            return Call(partial(equations.batchnorm_training, x, weights, dy), dict)
        return Call(partial(equations.batchnorm, x, weights))
    if case.mode == "backward":
        return Call(partial(equations.activation_backward, case.layer, x, dy), lambda dx: {"dx": dx})
    return Call(partial(equations.ACTIVATIONS[case.layer], x))


def _recurrent(case: Case, data: Data) -> Call:
    layer = equations.Recurrent(case.layer, data.weights)
    if case.mode == "inference":
        return Call(partial(layer.forward, data.x))
    if case.mode == "training":
        return Call(partial(layer.train, data.x, data.dy, LEARNING_RATE), dict)
    frames, zeros = list(data.x), layer.zeros(case.shape[1])

    def stream() -> Array:
        h = c = zeros
        for frame in frames:
            h, c, _ = layer.step(frame, h, c)
        return h

    return Call(stream)


def _linear(case: Case, data: Data) -> Call:
    x, weight, bias = data.x, data.weights["weight"], data.weights["bias"]
    backward = partial(equations.linear_backward, x, weight, data.dy)
    if case.mode == "backward":
        return Call(backward, dict)
    transposed = np.ascontiguousarray(weight.T) if case.mode == "inference" else weight.T

    def forward() -> Array:
        y: Array = x @ transposed
        y += bias
        return y

    def train() -> Arrays:
        answer = {"y": forward(), **backward()}
        for name, array in data.weights.items():
            array -= LEARNING_RATE * answer[name]
        return answer

    return Call(train, dict) if case.mode == "training" else Call(forward)
