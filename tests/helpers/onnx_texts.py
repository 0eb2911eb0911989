"""Models in ONNX's own text syntax, and sessions that may not fall back."""

import warnings

import numpy as np
import onnx.parser
from onnx import numpy_helper
from onnx_sessions import assert_same_outputs, operators, options_with, plain

from mklpack.onnx import accelerate


def parsed(text, opset=17, **stored):
    """`text` is a graph from its inputs on. Those of `stored` that it names become initializers."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    words = set("".join(c if c.isalnum() or c == "_" else " " for c in text).split())
    tensors = [numpy_helper.from_array(np.asarray(stored[name]), name) for name in stored if name in words]
    model.graph.initializer.extend(tensors)
    return model


def agreeing(model, *feeds, threads=1, precision=None, tol=1e-4):
    """The operators of a session that was made with no warning, and gives ONNX Runtime's outputs."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        session = accelerate(model, options_with(threads), precision=precision)
    reference = plain(model)
    for feed in feeds:
        assert_same_outputs(session, reference, feed, tol)
    return operators(session)
