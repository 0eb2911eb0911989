"""What a recurrent layer should compute: a float64 loop over one sequence at a time.

A `Problem` is a layer's options with random weights and data. It gives the reference's answer and
mklpack's in the same form, a dict of arrays, so that a test is one comparison.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from support import assert_close

import mklpack as mp

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}

# One entry for each distinct path through a time step.
CELLS = {
    "rnn": ("RNN", {}),
    "lstm": ("LSTM", {}),
    "lstm-peepholes": ("LSTM", {"peepholes": True}),
    "lstm-projection": ("LSTM", {"proj_size": 3}),
    "gru": ("GRU", {}),
    "gru-reset-first": ("GRU", {"reset_after": False}),
}

OUTPUT_TOLERANCE = {"float32": 1e-5, "float64": 1e-10}
GRADIENT_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}

# A central difference errs by about STEP**2 from truncation and 1e-16 / STEP from rounding.
STEP = 1e-6
DIFFERENCE_TOLERANCE = 1e-7


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * np.array([math.erfc(-v / math.sqrt(2)) for v in x])


ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(0, x),
    "leaky_relu": lambda x, alpha=0.01: np.where(x > 0, x, alpha * x),
    "elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    "hard_sigmoid": lambda x, alpha=1 / 6, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "gelu": gelu,
}


def activation(spec, clip=None):
    name, parameters = (spec, {}) if isinstance(spec, str) else spec
    function = functools.partial(ACTIVATIONS[name], **parameters)
    return function if clip is None else lambda x: function(np.clip(x, -clip, clip))


def normalised(w, name, x):
    """Layer norm over the last axis, if the layer has that gain."""
    if f"gain_{name}" not in w:
        return x
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * w[f"gain_{name}"]


def from_state(w, h):
    return normalised(w, "hh", w["weight_hh"] @ h) + w["bias_hh"]


# Each cell takes the projected input and the state of one sequence, and returns the next (h, c).


def rnn_cell(options, w, projected, h, c):
    act = activation(options.get("nonlinearity", "tanh"), options.get("clip"))
    return act(projected + from_state(w, h)), c


def lstm_cell(options, w, projected, h, c):
    specs = options.get("activations", ("sigmoid", "tanh", "tanh"))
    gate, candidate = (activation(spec, options.get("clip")) for spec in specs[:2])
    peep_i, peep_f, peep_o = w.get("weight_peephole", (0, 0, 0))
    i, f, g, o = (projected + from_state(w, h)).reshape(4, -1)
    c = gate(f + peep_f * c) * c + gate(i + peep_i * c) * candidate(g)
    h = gate(o + peep_o * c) * activation(specs[2])(normalised(w, "cell", c) + w.get("bias_cell", 0))
    return w["weight_hr"] @ h if "weight_hr" in w else h, c


def gru_cell(options, w, projected, h, c):
    specs = options.get("activations", ("sigmoid", "tanh"))
    gate, candidate = (activation(spec, options.get("clip")) for spec in specs)
    x_r, x_z, x_n = projected.reshape(3, -1)
    h_r, h_z, h_n = from_state(w, h).reshape(3, -1)
    r, z = gate(x_r + h_r), gate(x_z + h_z)
    if options.get("reset_after", True):
        n = candidate(x_n + r * h_n)
    else:
        n = candidate(x_n + from_state(w, r * h).reshape(3, -1)[2])
    return (1 - z) * n + z * h, c


def suffixes(options):
    return ["", "_reverse"] if options.get("bidirectional") else [""]


def run_direction(kind, options, w, x, h, c, backwards):
    """One sequence (T, I) through one direction of one layer: every h, every c, last h, last c."""
    cell = {"RNN": rnn_cell, "LSTM": lstm_cell, "GRU": gru_cell}[kind]
    zeros = np.zeros(len(w["weight_hh"]))
    w = {"bias_ih": zeros, "bias_hh": zeros, **w}
    projected = (normalised(w, "ih", x @ w["weight_ih"].T) if "weight_ih" in w else x) + w["bias_ih"]
    hs, cs = np.zeros((len(x), len(h))), np.zeros((len(x), len(c)))
    for t in reversed(range(len(x))) if backwards else range(len(x)):
        h, c = cell(options, w, projected[t], h, c)
        hs[t], cs[t] = h, c
    return hs, cs, h, c


def run(kind, options, arrays, lengths, mask=None):
    """Outputs "y", "h" and an LSTM's "c" and "cells", from the weights, "x" (T, N, I), "h" and "c".

    `mask` (T, N, features) multiplies what each layer hands to the next, as dropout does.
    """
    x, h = arrays["x"], arrays["h"].copy()
    c = arrays.get("c", h).copy()
    directions = len(suffixes(options))
    y, cells = (np.zeros((*x.shape[:2], directions * part.shape[2])) for part in (h, c))
    for n, length in enumerate(lengths):
        below = x[:length, n]
        for layer in range(options.get("num_layers", 1)):
            if layer and mask is not None:
                below = below * mask[:length, n]
            halves = []
            for d, suffix in enumerate(suffixes(options)):
                tail, k = f"_l{layer}{suffix}", layer * directions + d
                w = {name.removesuffix(tail): a for name, a in arrays.items() if name.endswith(tail)}
                backwards = d == 1 or options.get("reverse", False)
                hs, cs, h[k, n], c[k, n] = run_direction(kind, options, w, below, h[k, n], c[k, n], backwards)
                halves.append((hs, cs))
            below, cells[:length, n] = (np.hstack(parts) for parts in zip(*halves, strict=True))
        y[:length, n] = below
    return {"y": y, "h": h, "c": c, "cells": cells} if kind == "LSTM" else {"y": y, "h": h}


def weight_shapes(kind, options):
    hidden = options["hidden_size"]
    rows, width = GATES[kind] * hidden, options.get("proj_size") or hidden
    norm, shapes = options.get("layer_norm"), {}
    for layer in range(options.get("num_layers", 1)):
        inputs = width * len(suffixes(options)) if layer else options["input_size"]
        wanted = {
            "weight_ih": inputs and (rows, inputs),
            "weight_hh": (rows, width),
            "bias_ih": options.get("bias", True) and (rows,),
            "bias_hh": options.get("bias", True) and (rows,),
            "weight_hr": options.get("proj_size") and (width, hidden),
            "weight_peephole": options.get("peepholes") and (3, hidden),
            "gain_ih": norm and inputs and (rows,),
            "gain_hh": norm and (rows,),
            "gain_cell": norm and kind == "LSTM" and (hidden,),
            "bias_cell": norm and kind == "LSTM" and (hidden,),
        }
        for suffix in suffixes(options):
            shapes |= {f"{name}_l{layer}{suffix}": shape for name, shape in wanted.items() if shape}
    return shapes


def state_of(arrays):
    """The "h" and "c" of a dict, in the form that a layer takes."""
    return (arrays["h"], arrays["c"]) if "c" in arrays else arrays["h"]


def named(state):
    """The inverse of `state_of`."""
    return dict(zip("hc", state, strict=True)) if isinstance(state, tuple) else {"h": state}


def outputs_of(result):
    return {"y": result[0], **named(result[1])}


def gradients_of(g):
    return {"x": g.input, **named(g.state), **g.params}


def rows_of(state, rows):
    """Some of the sequences of a state."""
    return state_of({name: part[:, rows] for name, part in named(state).items()})


def assert_all_close(got, want, tolerance):
    assert got.keys() == want.keys()
    for name in want:
        try:
            assert_close(got[name], want[name], tolerance)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from error


def assert_all_equal(got, want):
    """The same bits: unlike `==`, this tells -0 from 0."""
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], err_msg=name, strict=True)
        assert got[name].tobytes() == want[name].tobytes(), name


def central_difference(function, arrays, cotangents, name, direction):
    """The slope of sum(cotangents * function(arrays)) as arrays[name] moves along `direction`."""
    above, below = (function({**arrays, name: arrays[name] + step * direction}) for step in (STEP, -STEP))
    return sum(np.vdot(above[key] - below[key], d) for key, d in cotangents.items()) / (2 * STEP)


def random_slopes(function, arrays, cotangents):
    """name -> (a random unit direction, the slope along it). Any wrong element of a gradient changes it."""
    rng = np.random.default_rng(0)
    slopes = {}
    for name, array in arrays.items():
        direction = rng.standard_normal(array.shape)
        direction /= np.linalg.norm(direction)
        slopes[name] = direction, central_difference(function, arrays, cotangents, name, direction)
    return slopes


def assert_slopes(gradients, slopes):
    got = {name: np.array([np.vdot(g, slopes[name][0])]) for name, g in gradients.items()}
    want = {name: np.array([slope]) for name, (_, slope) in slopes.items()}
    assert_all_close(got, want, DIFFERENCE_TOLERANCE)


@dataclass(eq=False)
class Problem:
    """A layer and a padded batch. Values are float64 that float32 holds exactly, so both dtypes share them.

    Arrays are drawn and answers computed on first use, then kept for the other backends.
    """

    kind: str
    options: dict
    lengths: list
    positive: bool = False  # small positive values only, which keep sqrt real

    @classmethod
    def of(cls, cell, inputs=5, hidden=7, lengths=(4, 1, 0, 5, 4), *, positive=False, **options):
        kind, variant = CELLS[cell]
        options = {"input_size": inputs, "hidden_size": hidden, **variant, **options}
        return cls(kind, options, list(lengths), positive)

    def _draw(self, seed, shapes, scale=lambda shape: 1.0):
        rng = np.random.default_rng(seed)
        low, high = (0.05, 0.3) if self.positive else (-1, 1)
        drawn = {name: rng.uniform(low, high, shape) * scale(shape) for name, shape in shapes.items()}
        return {name: a.astype(np.float32).astype(np.float64) for name, a in drawn.items()}

    def _state_shapes(self):
        hidden = self.options["hidden_size"]
        leading = self.options.get("num_layers", 1) * len(suffixes(self.options)), len(self.lengths)
        h = {"h": (*leading, self.options.get("proj_size") or hidden)}
        return {**h, "c": (*leading, hidden)} if self.kind == "LSTM" else h

    @functools.cached_property
    def weights(self):
        shapes = weight_shapes(self.kind, self.options)
        return self._draw(1, shapes, lambda shape: shape[1] ** -0.5 if len(shape) == 2 else 0.5)

    @functools.cached_property
    def data(self):
        """The input "x" and the initial state."""
        inputs = self.options["input_size"] or GATES[self.kind] * self.options["hidden_size"]
        return self._draw(2, {"x": (max(self.lengths), len(self.lengths), inputs), **self._state_shapes()})

    @functools.cached_property
    def cotangents(self):
        """The gradients of "y" and of the final state."""
        width = self.data["h"].shape[2] * len(suffixes(self.options))
        return self._draw(3, {"y": (*self.x.shape[:2], width), **self._state_shapes()})

    x = property(lambda self: self.data["x"])
    state = property(lambda self: state_of(self.data))
    dy = property(lambda self: self.cotangents["y"])
    dstate = property(lambda self: state_of(self.cotangents))
    arrays = property(lambda self: self.weights | self.data)

    @property
    def live(self):
        """(T, N): False at padding."""
        return np.arange(len(self.x))[:, None] < np.array(self.lengths)

    def reference(self, arrays=None, mask=None):
        return run(self.kind, self.options, self.arrays | (arrays or {}), self.lengths, mask)

    @functools.cached_property
    def expected(self):
        return {name: a for name, a in self.reference().items() if name != "cells"}

    @functools.cached_property
    def slopes(self):
        return random_slopes(self.reference, self.arrays, self.cotangents)

    def layer(self, dtype="float32", **options):
        layer = getattr(mp, self.kind)(**self.options | options, dtype=dtype)
        layer.load_state_dict(self.weights)
        return layer

    def infer(self, layer):
        return outputs_of(layer(self.x, self.state, lengths=self.lengths))

    def train(self, layer, **forward_options):
        """The outputs of `forward`, and the gradients under the names of `arrays`."""
        result, tape = layer.forward(self.x, self.state, lengths=self.lengths, **forward_options)
        return outputs_of(result), gradients_of(layer.backward(tape, self.dy, self.dstate))

    def check(self):
        """Outputs against the reference, float64 gradients against its differences, float32 against those."""
        gradients = {}
        for dtype, tolerance in OUTPUT_TOLERANCE.items():
            layer = self.layer(dtype)
            outputs, gradients[dtype] = self.train(layer)
            assert_all_close(outputs, self.expected, tolerance)
            assert_all_close(self.infer(layer), self.expected, tolerance)
            assert {a.dtype.name for a in (*outputs.values(), *gradients[dtype].values())} == {dtype}
        assert_slopes(gradients["float64"], self.slopes)
        assert_all_close(gradients["float32"], gradients["float64"], GRADIENT_TOLERANCE["float32"])
