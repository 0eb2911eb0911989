"""What tests cannot do on some of the versions that `make pythons` runs them on."""

import sys

import pytest

HAS_TRANSFORMERS = sys.version_info >= (3, 11)


def need_transformers():
    if not HAS_TRANSFORMERS:
        pytest.skip("our release of transformers has no build for this Python", allow_module_level=True)
