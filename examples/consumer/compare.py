"""Decode with the compiled Decoder and with a Python loop in float64, and fail if they differ."""

import numpy as np
from decoding import Decoder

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
print(f"{total} tokens agree on {layer.backend}")
