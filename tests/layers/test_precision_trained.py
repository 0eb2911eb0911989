"""The manual's bounds on the error of each precision, for trained layers on real input."""

import functools

import accuracy
import pytest
from recordings import need_recordings


@functools.cache
def model(name):
    need_recordings()
    return accuracy.MODELS[name]()


@pytest.mark.parametrize("name", accuracy.MODELS)
def test_the_defaults_are_safe(best_engine, name):
    trained = model(name)
    on_this_backend = type(trained.layer)(**trained.layer.options)
    on_this_backend.load_state_dict(trained.layer.state_dict())
    trained = trained._replace(layer=on_this_backend)
    assert trained.error("int16") <= 7e-4
    assert trained.error("int8") <= 5e-2


@pytest.mark.parametrize("name", ["Speaker encoder", "Power spectra"])
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_raw_spectra_are_a_hard_case(name, precision):
    assert model(name).error(precision, precision) > 3 * model(name).error(precision)
