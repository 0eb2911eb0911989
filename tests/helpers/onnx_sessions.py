"""Runs a model in ONNX Runtime with and without mklpack's operators."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import assert_close

from mklpack.onnx import accelerate
from mklpack.onnx._sessions.maker import SessionMaker

RECENT = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32),
    reason="an older ONNX Runtime is no reference here: it aborts, raises otherwise, or has a faulty RNN",
)


def options_with(threads=1, **settings):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def plain(model, threads=1):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options_with(threads))


def _load_and_remember(maker, source, options, load=SessionMaker._load):
    load(maker, source, options)
    maker._session.loaded_model = source
    maker._session.loads = getattr(maker._session, "loads", 0) + 1


SessionMaker._load = _load_and_remember  # a session itself names the user's model, as a plain one does


def graph_of(session):
    """The model that a session runs, without its large weights."""
    source = vars(session).get("loaded_model") or session._model_bytes or session._model_path
    if isinstance(source, bytes):
        return onnx.load_from_string(source)
    return onnx.load(source, load_external_data=False)


def operators(session):
    return [node.op_type for node in ir.from_proto(graph_of(session)).graph.all_nodes()]


def floats(*shape, seed=0, scale=1.0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(0, scale, shape), np.float32)


def model_of(nodes, stored, feeds, outputs=None, opset=17, ir_version=9):
    """A model that declares no shapes, so that each operator has to check them."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in feeds.items()
    ]
    names = outputs or filter(None, nodes[-1].output)
    results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "graph", inputs, results, tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def assert_same_outputs(session, reference, feeds, tol=1e-4):
    for got, want in zip(session.run(None, feeds), reference.run(None, feeds), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want, tol)


def check(model, feeds, ours, threads=1, precision=None, tol=1e-4):
    """Returns a session that has our operator `ours`, and gives ONNX Runtime's outputs."""
    session = accelerate(model, options_with(threads), precision=precision)
    assert ours in operators(session)
    assert session.loads == 1, "the first try failed"
    assert_same_outputs(session, plain(model), feeds, tol)
    return session


def check_left(model, feeds, why):
    with pytest.warns(UserWarning, match=why) as warned:
        session = accelerate(model, options_with())
    assert len(warned) == 1
    assert warned[0].filename == __file__
    assert_same_outputs(session, plain(model), feeds, 0)


def assert_same_error(session, reference, feeds, named):
    with pytest.raises(Exception, match="ONNXRuntimeError") as theirs:
        reference.run(None, feeds)
    with pytest.raises(theirs.type, match=named):
        session.run(None, feeds)
