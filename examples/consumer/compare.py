"""Decode and train with the compiled modules and with Python loops in float64, and fail if they differ."""

import numpy as np
from decoding import Decoder
from fitting import fit

import mklpack as mp

VOCABULARY, INPUTS, HIDDEN, LAYERS = 12, 16, 32, 2
START, END, LIMIT = 0, 1, 20

rng = np.random.default_rng(0)
embeddings = 4 * rng.standard_normal((VOCABULARY, INPUTS), np.float32)
weight = 4 * rng.standard_normal((VOCABULARY, HIDDEN), np.float32)
bias = rng.standard_normal(VOCABULARY, np.float32)
layer = mp.LSTM(INPUTS, HIDDEN, LAYERS, rng=rng)
exact = mp.LSTM(INPUTS, HIDDEN, LAYERS, dtype=np.float64)
exact.load_state_dict(layer.state_dict())


def decode_in_python(h: np.ndarray, c: np.ndarray) -> tuple[list[int], float]:
    stream = exact.stream(1, (h, c))
    tokens, token, log_probability = [], START, 0.0
    while len(tokens) < LIMIT:
        scores = weight @ stream.step(embeddings[token]) + bias
        token = int(scores.argmax())
        log_probability += scores[token] - np.logaddexp.reduce(scores)
        if token == END:
            break
        tokens.append(token)
    return tokens, log_probability


decoder = Decoder(layer, embeddings, weight, bias)
total = 0
for h, c in rng.standard_normal((50, 2, LAYERS, HIDDEN), np.float32):
    tokens, log_probability = decoder.decode(h, c, start=START, end=END, limit=LIMIT)
    wanted_tokens, wanted_log_probability = decode_in_python(h, c)
    np.testing.assert_array_equal(tokens, wanted_tokens)
    np.testing.assert_allclose(log_probability, wanted_log_probability, atol=1e-4)
    total += len(tokens)

# Each output should be the input of the step before.
STEPS, RATE = 30, 0.01
x = rng.uniform(-0.5, 0.5, (12, 8, INPUTS)).astype(np.float32)
lengths = rng.integers(0, len(x) + 1, 8)
live = (np.arange(len(x))[:, None] < lengths)[..., None]
target = np.concatenate([np.zeros_like(x[:1]), x[:-1]]) * live
start = mp.GRU(INPUTS, INPUTS, LAYERS, rng=rng)
weights, gradients, losses = fit(start, x, lengths, target, steps=STEPS, rate=RATE)

exact = mp.GRU(INPUTS, INPUTS, LAYERS, dtype=np.float64)
exact.load_state_dict(start.state_dict())
for _ in range(STEPS):
    (y, _), tape = exact.forward(x, lengths=lengths)
    wanted_gradients = exact.backward(tape, y - target).params
    with exact.edit() as draft:
        for name, gradient in wanted_gradients.items():
            draft[name] -= RATE * gradient
for name, wanted in exact.state_dict().items():
    np.testing.assert_allclose(gradients[name], wanted_gradients[name], atol=1e-3)
    np.testing.assert_allclose(weights[name], wanted, atol=1e-3)
print(f"{total} tokens agree on {layer.backend}, as does training from {losses[0]:.1f} to {losses[-1]:.1f}")
