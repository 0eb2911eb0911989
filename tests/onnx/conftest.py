"""What the tests of the ONNX door share."""

import pytest

from mklpack._bindings.numpy import engine


@pytest.fixture
def small_products_are_taken(monkeypatch):
    """As if each saved another node."""
    rule = engine.reason_to_leave
    monkeypatch.setattr(
        engine, "reason_to_leave", lambda *kind, **sizes: rule(*kind, **sizes | {"saves_more": True})
    )
