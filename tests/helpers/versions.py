"""What the oldest versions that `make pythons` runs the tests on lack."""

import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

HAS_TRANSFORMERS = sys.version_info >= (3, 11)
RECENT_TORCH = Version(version("torch")) >= Version("2.13")
RECENT_ONNX = Version(version("onnx")) >= Version("1.24")
RECENT_REFERENCE = pytest.mark.skipif(
    not RECENT_ONNX, reason="the recurrent operators of an older onnx's evaluator are incomplete"
)


def need_transformers():
    if not HAS_TRANSFORMERS:
        pytest.skip("our release of transformers has no build for this Python", allow_module_level=True)
