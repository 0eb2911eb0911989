"""The engine's two rules, as every door asks them."""

import pytest

from mklpack._bindings.numpy.engine import PRECISIONS, choose_precision, reason_to_leave

KINDS = ["recurrent", "dense", "convolution"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("asked", PRECISIONS)
def test_an_ordinary_product_has_the_precision_asked_for(kind, asked):
    assert choose_precision(kind, asked, 256, 256) == (asked, None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("asked", "granted"),
    [("float32", "float32"), ("bfloat16", "bfloat16"), ("int16", "float32"), ("int8", "int16")],
)
def test_raw_features_are_not_rounded_to_one_scale(kind, asked, granted):
    precision, reason = choose_precision(kind, asked, 256, 256, raw=True)
    assert precision == granted
    assert reason is None if granted == asked else "raw" in reason


@pytest.mark.parametrize("kind", KINDS)
def test_no_int8_sum_can_overflow(kind):
    assert choose_precision(kind, "int8", 2**17, 16) == ("int8", None)
    precision, reason = choose_precision(kind, "int8", 2**17 + 1, 16)
    assert precision == "int16"
    assert "overflow" in reason


@pytest.mark.parametrize("kind", ["dense", "convolution"])
@pytest.mark.parametrize("shape", [(128, 2), (4096, 1), (8, 32)])
def test_a_small_product_is_narrowed_only_for_a_user_who_names_it(kind, shape):
    precision, reason = choose_precision(kind, "int16", *shape)
    assert precision == "float32"
    assert "too small" in reason
    assert choose_precision(kind, "int16", *shape, even_if_slower=True) == ("int16", None)


@pytest.mark.parametrize("host", ["pytorch", "onnxruntime"])
def test_recurrent_layers_and_large_narrow_products_are_taken(host):
    assert reason_to_leave(host, "recurrent", inputs=1, outputs=1) is None
    assert reason_to_leave(host, "dense", precision="int8", inputs=1024, outputs=1024) is None
