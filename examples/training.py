"""What a training loop needs beside the layers: batches, a loss and an optimiser."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

import mklpack as mp

Floats = NDArray[np.float32]
Integers = NDArray[np.intp]


def batches(count: int, size: int, epochs: int, rng: np.random.Generator) -> Iterator[Integers]:
    """The indices of `count` samples, about `size` at a time, in a new order each epoch."""
    for _ in range(epochs):
        yield from np.array_split(rng.permutation(count), count // size)


def cross_entropy(logits: Floats, labels: Integers) -> tuple[float, Floats]:
    """The mean loss of (N, classes) logits against N labels, and its gradient by the logits."""
    correct = (np.arange(len(labels)), labels)
    loss = -mp.log_softmax(logits)[correct].mean()
    gradient = mp.softmax(logits)
    gradient[correct] -= 1
    return float(loss), gradient / len(labels)


class SGD:
    """Gradient descent with momentum on one layer, by the rule of `torch.optim.SGD`."""

    def __init__(self, layer: mp.LSTM | mp.Linear | mp.BatchNorm, rate: float, momentum: float) -> None:
        self.layer = layer
        self.rate = rate
        self.momentum = momentum
        self.velocity: dict[str, Floats] = {}

    def step(self, gradients: Mapping[str, Floats]) -> None:
        with self.layer.edit() as weights:
            for name, gradient in gradients.items():
                self.velocity[name] = self.momentum * self.velocity.get(name, 0.0) + gradient
                weights[name] -= self.rate * self.velocity[name]
