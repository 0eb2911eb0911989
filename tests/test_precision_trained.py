"""The manual's bounds on the error of each precision, for trained layers on real input."""

import accuracy
import pytest
from recordings import need_recordings


@pytest.fixture(scope="module", params=accuracy.MODELS)
def name(request):
    need_recordings()
    return request.param


@pytest.fixture(scope="module")
def trained(name):
    return accuracy.MODELS[name]()


def test_the_defaults_are_safe(best_engine, trained):
    on_this_backend = type(trained.layer)(**trained.layer.options)
    on_this_backend.load_state_dict(trained.layer.state_dict())
    trained = trained._replace(layer=on_this_backend)
    assert trained.error("int16") <= 7e-4
    assert trained.error("int8") <= 5e-2


@pytest.mark.parametrize("name", ["Speaker encoder", "Power spectra"], indirect=True)
def test_raw_spectra_are_a_hard_case(trained):
    for precision in ("int16", "int8"):
        assert trained.error(precision, precision) > 3 * trained.error(precision)
