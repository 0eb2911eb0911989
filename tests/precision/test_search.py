"""The search itself, on a model that is only a table of errors and times."""

import math

import numpy as np
import pytest

from mklpack._base import tuning
from mklpack._base.outputs import difference, outputs_in

ERRORS = {"float32": 0, "int16": 1e-5, "bfloat16": 3e-4, "int8": 1e-3}
TIMES = {"float32": 1, "int16": 0.6, "bfloat16": 1.1, "int8": 0.3}


class Table:
    """Its layers' errors are independent, and `touchy` multiplies those of some."""

    count = 2

    def __init__(self, layers, touchy, noise=0.0, seed=0):
        self.names, self.touchy = [f"layer{index}" for index in range(layers)], touchy
        self.noise, self.rng, self.trials = noise, np.random.default_rng(seed), 0

    def error(self, plan):
        return math.hypot(*(ERRORS[each] * self.touchy.get(name, 1) for name, each in plan.items()))

    def seconds(self, plan):
        return sum(TIMES[plan.get(name, "float32")] for name in self.names)

    def jitter(self):
        return 1 + self.rng.exponential(self.noise)

    def plain(self):
        return self.accelerated({})

    def accelerated(self, plan):
        self.trials += 1
        return lambda _: tuning.Run(outputs_in(1 + self.error(plan)), self.seconds(plan) * self.jitter())

    def layers(self):
        return [(name,) for name in self.names]

    def decisive(self):
        return ()

    def profile(self, plan):
        return {name: min(TIMES[plan[name]] * self.jitter() for _ in range(3)) for name in self.names}


def test_only_the_touchy_layers_stay_wide():
    table = Table(16, {"layer3": 100, "layer11": 1e4})
    plan = tuning.tune(table, 1e-2)
    assert plan == dict.fromkeys(table.names, "int8") | {"layer3": "int16", "layer11": "float32"}


@pytest.mark.parametrize("layers", [1, 4, 32, 256])
def test_the_trials_grow_no_faster_than_the_layers(layers):
    table = Table(layers, {f"layer{index}": 1e4 for index in range(0, layers, 2)})
    assert table.error(tuning.tune(table, 1e-2)) <= 1e-2
    assert table.trials <= 10 + 4 * layers


@pytest.mark.parametrize("seed", range(20))
def test_noisy_times_cost_no_accuracy_and_little_speed(seed):
    table = Table(24, {"layer5": 100}, noise=0.5, seed=seed)
    plan = tuning.tune(table, 1e-2)
    assert table.error(plan) <= 1e-2
    assert table.seconds(plan) < 0.75 * table.seconds(dict.fromkeys(table.names, "int16"))


def test_a_single_precision_may_use_the_whole_tolerance():
    assert set(tuning.tune(Table(4, {}), 2.1e-3).values()) == {"int8"}


@pytest.mark.parametrize(
    ("got", "right", "error"),
    [
        ([np.ones(4) * 1.5, np.ones(4) * 1000], [np.ones(4), np.ones(4) * 1000], 0.5),
        (np.array([-np.inf, 2]), np.array([-np.inf, 1]), 1),
        (np.zeros(3), np.zeros(3), 0),
        (np.array([2j]), np.array([1j]), 1),
        (np.array([np.nan, 1]), np.array([1.0, 1]), math.inf),
        (np.ones(3), np.zeros(3), math.inf),
        (np.ones(3), np.ones(4), math.inf),
        ({"label": np.array([1000])}, {"label": np.array([1001])}, math.inf),
        (["a"], ["b"], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_each_output_counts_by_itself(got, right, error):
    found = difference(outputs_in(got), outputs_in(right))
    assert found.error == error
    assert bool(found.change) == (error == math.inf)
