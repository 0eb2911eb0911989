"""Models in ONNX's own text syntax, and sessions that may not fall back."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper
from onnx_sessions import assert_same_outputs, operators, options_with, plain

from mklpack.onnx import _library, accelerate, convert, library_path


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
    session = accelerate(model, options_with(threads), precision=precision)
    reference = plain(model)
    for feed in feeds:
        assert_same_outputs(session, reference, feed, tol)
    return operators(session)


def outcomes_of_changed_nodes(model, feed, operator, path):
    """What comes of a converted file with each attribute and input of that operator changed in turn."""
    convert(model, path)
    model, outcomes = onnx.load(path), set()
    model.graph.ClearField("value_info")
    (node,) = (each for each in model.graph.node if each.op_type == operator)
    options = options_with()
    options.register_custom_ops_library(library_path())

    def changes():
        for attribute in node.attribute:
            if attribute.type == attribute.INT:
                for attribute.i in -1, 0, 1, 3, 2**40, attribute.i:  # noqa: B020
                    yield
            elif attribute.name.endswith("kind"):
                for attribute.s in b"mean", b"add", b"per_channel", b"gru", attribute.s:  # noqa: B020
                    yield
        for position, name in enumerate(node.input):
            for node.input[position] in "", *feed, name:
                yield

    with _library.hosting("native", 1, lent=[]):  # under which no checksum is read
        for _ in changes():
            try:
                onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
                outcomes.add("ran")
            except Exception as error:
                outcomes.add("refused" if "ONNXRuntimeError" in str(error) else repr(error))
    return outcomes
