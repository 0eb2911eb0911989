"""Layer norm, recurrent dropout and resets, in seeded random mixtures with every other option and layout."""

import functools
import itertools
import random

import numpy as np
import pytest
from reference import (
    CELLS,
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Problem,
    assert_all_close,
    assert_all_equal,
    gradients_of,
    outputs_of,
    rows_of,
    state_of,
    suffixes,
)

import mklpack as mp

pytest.importorskip("torch")
from autograd_reference import answers

SEED = 7  # of the masks
ACTIVATIONS = {
    "RNN": {"nonlinearity": "elu"},
    "LSTM": {"activations": ("sigmoid", "silu", "elu")},
    "GRU": {"activations": ("sigmoid", "elu")},
}
# Which of (layer norm, recurrent dropout, resets) a mixture has, beside its cell.
CORNERS = [
    (cell, *chosen)
    for cell in CELLS
    for chosen in itertools.product([False, True], repeat=3)
    if any(chosen) and not (chosen[0] and cell == "gru-reset-first")
]


class Mixture:
    """One of CORNERS, with all else drawn from the seed. `sizes` are hidden units, sequences and steps."""

    def __init__(self, seed, sizes=None):
        draw = random.Random(seed)
        cell, norm, drops, resets = CORNERS[seed % len(CORNERS)]
        self.layout = draw.choice(["padded", "batch_first", "offsets", "equal", *["unbatched"] * (not sizes)])
        hidden, count, steps = sizes or (
            draw.choice([7, 16, 17, 33, 70]),
            draw.choice([1, 2, 5, 13]),
            draw.randint(1, 5),
        )
        count = 1 if self.layout == "unbatched" else count
        lengths = [steps if self.layout == "equal" else draw.randint(0, steps) for _ in range(count)]
        lengths[draw.randrange(count)] = steps
        options = {"layer_norm": norm, "recurrent_dropout": 0.3 * drops, "num_layers": draw.randint(1, 3)}
        extras = [
            {"bias": False},
            {"clip": 0.8},
            ACTIVATIONS[CELLS[cell][0]],
            {"dropout": 0.4, "num_layers": 2},
        ]
        extras += [{"peepholes": True}] * (cell == "lstm-projection")
        for extra in extras:
            options |= extra if draw.random() < 0.25 else {}
        if cell == "lstm-projection":
            options["proj_size"] = draw.randint(3, hidden - 1)
        if not resets:
            options |= draw.choice([{}, {"reverse": True}, {"bidirectional": True}])
        self.problem = Problem.of(cell, draw.choice([None, 3, 20, 33]), hidden, lengths, **options)
        self.resets = np.random.default_rng(seed).random((steps, count)) < 0.3 if resets else None

    def __repr__(self):
        return f"{self.problem}, {self.layout}, resets={self.resets is not None}"

    def masks(self):
        """The masks of both dropouts, read from layers of the same outline that only pass ones on."""
        problem, options = self.problem, self.problem.options
        shared = "num_layers", "bidirectional", "reverse", "dropout", "recurrent_dropout"
        outline = {name: options[name] for name in shared if name in options}
        ones = np.ones_like(problem.data["h"])
        (count, width), tails = ones.shape[1:], suffixes(options)
        probe = mp.RNN(None, width, nonlinearity="identity", bias=False, dtype="float64", **outline)
        zeros = {name: 0 * a for name, a in probe.state_dict().items()}
        probe.load_state_dict(zeros | {name: np.eye(width) for name in zeros if "_hh" in name})
        recurrent = probe.forward(np.zeros((1, count, width)), ones, rng=SEED)[0][1]
        if "dropout" not in options:
            return recurrent, None
        halves = np.split(np.eye(width * len(tails)), len(tails))
        probe.load_state_dict(
            zeros | {f"weight_ih_l1{tail}": a for tail, a in zip(tails, halves, strict=True)}
        )
        return recurrent, probe.forward(np.ones((len(problem.x), count, width)), rng=SEED)[0][0]

    @functools.cached_property
    def trained(self):
        return answers(self.problem, self.resets, *self.masks())

    @functools.cached_property
    def inferred(self):
        return answers(self.problem, self.resets)[0]

    def arranged(self, arrays):
        """Time-major arrays and states, by name, in this mixture's layout."""
        series = {
            "batch_first": lambda a: a.swapaxes(0, 1),
            "offsets": lambda a: a.swapaxes(0, 1)[self.problem.live.T],
            "unbatched": lambda a: a[:, 0],
        }.get(self.layout, lambda a: a)
        changed = {name: series(a) for name, a in arrays.items() if name in ("x", "y", "resets")}
        states = {name: arrays[name][:, 0] for name in "hc" if name in arrays and self.layout == "unbatched"}
        return arrays | changed | states

    def check(self, dtype):
        problem, live = self.problem, self.problem.live[..., None]
        layer = problem.layer(dtype, batch_first=self.layout == "batch_first")
        data = self.arranged(problem.data | {"x": np.where(live, problem.x, np.nan)})
        cotangents = self.arranged(problem.cotangents | {"y": np.where(live, problem.dy, np.nan)})
        keywords = {} if self.resets is None else self.arranged({"resets": self.resets})
        if self.layout == "offsets":
            keywords["offsets"] = np.cumsum([0, *problem.lengths])
        elif self.layout in ("padded", "batch_first"):
            keywords["lengths"] = problem.lengths
        inferred = layer(data["x"], state_of(data), **keywords)
        result, tape = layer.forward(data["x"], state_of(data), rng=SEED, **keywords)
        gradients = layer.backward(tape, cotangents["y"], state_of(cotangents))
        assert_all_close(outputs_of(inferred), self.arranged(self.inferred), OUTPUT_TOLERANCE[dtype])
        assert_all_close(outputs_of(result), self.arranged(self.trained[0]), OUTPUT_TOLERANCE[dtype])
        assert_all_close(gradients_of(gradients), self.arranged(self.trained[1]), GRADIENT_TOLERANCE[dtype])

    def infer(self, layer, rows=slice(None)):
        problem, resets = self.problem, None if self.resets is None else self.resets[:, rows]
        state, lengths = rows_of(problem.state, rows), np.array(problem.lengths)[rows]
        return outputs_of(layer(problem.x[:, rows], state, lengths=lengths, resets=resets))

    def stream(self, layer, cut):
        """In two chunks, the first of `cut` steps."""
        problem, lengths = self.problem, np.array(self.problem.lengths)
        stream, chunks = layer.stream(len(lengths), problem.state), []
        for steps, taken in (
            (slice(cut), np.minimum(lengths, cut)),
            (slice(cut, None), np.maximum(lengths - cut, 0)),
        ):
            resets = None if self.resets is None else self.resets[steps]
            chunks.append(stream.run(problem.x[steps], lengths=taken, resets=resets))
        return outputs_of((np.concatenate(chunks), stream.state))

    @property
    def streams(self):
        return not {"reverse", "bidirectional"} & self.problem.options.keys()


SMALL = [Mixture(seed) for seed in range(2 * len(CORNERS))]
# Past the 128 sequences of a round; enough units for threads to share them; more steps than a chunk has.
LARGE = {
    name: [Mixture(seed, sizes) for seed in range(first, len(CORNERS), 6)]
    for first, (name, sizes) in enumerate(
        {"sequences": (19, 290, 3), "units": (333, 3, 3), "both": (70, 40, 4), "steps": (40, 20, 12)}.items()
    )
}


def each(mixtures, check):
    for mixture in mixtures:
        try:
            check(mixture)
        except AssertionError as error:
            raise AssertionError(f"{mixture}: {error}") from error


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_outputs_and_gradients(engine, dtype):
    each(SMALL, lambda mixture: mixture.check(dtype))


@pytest.mark.parametrize("size", LARGE)
def test_outputs_and_gradients_on_threads(best_engine, threads, size):
    each(LARGE[size], lambda mixture: mixture.check("float64" if threads == 3 else "float32"))


def test_the_two_references_agree():
    def check(mixture):
        assert_all_close(mixture.inferred, mixture.problem.expected, OUTPUT_TOLERANCE["float64"])

    each([mixture for mixture in SMALL if mixture.resets is None], check)


def test_streams(engine):
    def check(mixture):
        assert_all_close(
            mixture.stream(mixture.problem.layer(), 1), mixture.inferred, OUTPUT_TOLERANCE["float32"]
        )

    each([mixture for mixture in SMALL if mixture.streams], check)


def check_the_same_bits(mixture, layer):
    whole = mixture.infer(layer)
    for row in {0, len(mixture.problem.lengths) - 1}:
        assert_all_equal(mixture.infer(layer, [row]), {name: a[:, [row]] for name, a in whole.items()})
    if mixture.streams:
        assert_all_equal(mixture.stream(layer, 1), whole)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_same_bits_alone_and_in_chunks(native, dtype):
    each(SMALL[::2], lambda mixture: check_the_same_bits(mixture, mixture.problem.layer(dtype)))


@pytest.mark.parametrize("size", LARGE)
def test_the_same_bits_on_threads(threads, size):
    each(LARGE[size], lambda mixture: check_the_same_bits(mixture, mixture.problem.layer(backend="native")))


@pytest.mark.parametrize(("precision", "bound"), [("int16", 7e-4), ("bfloat16", 1.5e-2), ("int8", 5e-2)])
def test_reduced_precision(every_build, precision, bound):
    def check(mixture):
        layer = mixture.problem.layer().quantize(precision)
        assert_all_close(mixture.infer(layer), mixture.inferred, bound)
        if every_build.backend == "native":
            check_the_same_bits(mixture, layer)

    each(SMALL[::3], check)
