"""Compiled consumers keep working: cython_api.txt lists the cimport surface, and may only grow.

Cython compares a function's signature as text when a consumer is imported, and constants are compiled in.
"""

from pathlib import Path

import capi

LINES = (Path(__file__).parent / "cython_api.txt").read_text().splitlines()
RECORDED = {line for line in LINES if not line.startswith("#")}
EXPORTED = {f"{name}: {value}" for name, value in (capi.CONSTANTS | capi.SIGNATURES).items()}


def test_nothing_recorded_has_changed_or_gone():
    assert not RECORDED - EXPORTED, "this breaks compiled consumers: restore these, and add new names instead"


def test_everything_exported_is_recorded():
    assert not EXPORTED - RECORDED, "add these lines to cython_api.txt"


def test_the_pxd_declares_just_what_is_exported():
    assert capi.PARAMETERS.keys() == capi.SIGNATURES.keys()


def test_the_pxd_makes_a_consumer_include_nothing():
    assert not any(word in capi.PXD for word in ("extern", "class", "cimport", "include"))


def test_only_stream_new_and_layer_new_need_the_gil():
    assert capi.PXD.count("noexcept nogil") == len(capi.SIGNATURES) - 2
