"""The rewrite as a whole: plans, its record of each node, and awkward graphs."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx_sessions import floats, operators, options_with, plain
from onnx_texts import agreeing, parsed

from mklpack._base.plans import as_plan
from mklpack._bindings.numpy.engine import PRECISIONS
from mklpack.onnx import accelerate
from mklpack.onnx._rewriting.rewrite import rewrite

K = 130
STORED = {name: floats(K, K, seed=seed, scale=0.1) for seed, name in enumerate(["A", "B", "C"])}
STORED |= {"bias": floats(K), "F": floats(K, 5, 9, scale=0.1), "small": floats(K, 2), "yes": np.array(True)}
STORED |= {"many_taps": floats(K, 5, 21, scale=0.1)}  # a smaller convolution stays in float32
FEED = {"x": floats(2, 5, 12)}

# ONNX Runtime fuses the Conv with its Relu, turns the first MatMul and its Add into a Gemm between two
# Reshapes, and folds the Neg and the If away.
LAYERS = """
    (float[2, 5, 12] x) => (float[] y) {
        ["/front/Tanh"] t = Tanh(x)
        ["/front/Conv"] c = Conv<pads = [6, 6]>(t, many_taps)
        ["/front/Relu"] r = Relu(c)
        rows = Transpose<perm = [0, 2, 1]>(r)
        ["/back/first/MatMul"] p = MatMul(rows, A)
        ["/back/first/Add"] q = Add(p, bias)
        minus = Neg(B)
        s = Sigmoid(q)
        unnamed = MatMul(s, minus)
        u = Tanh(unnamed)
        ["/back/If"] v = If(yes) <
            then_branch = taken () => (float[] w) { ["/back/inner/MatMul"] z = MatMul(u, C)  w = Tanh(z) },
            else_branch = other () => (float[] n) { n = Neg(u) }>
        ["/head/MatMul"] y = MatMul(v, small)
    }"""
PRODUCTS = ["/front/Conv", "/back/first/MatMul", "unnamed", "/back/inner/MatMul"]


@pytest.fixture
def records_for(tmp_path):
    model, extended = parsed(LAYERS, **STORED), onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    path = str(tmp_path / "optimized.onnx")
    options = options_with(optimized_model_filepath=path, graph_optimization_level=extended)
    onnxruntime.InferenceSession(model.SerializeToString(), options)

    def records(precision, **keywords):
        outcome = rewrite(
            ir.load(path), as_plan(precision), original=lambda: ir.from_proto(model), **keywords
        )
        assert not outcome.faults
        return {record.name: record for record in outcome.records}

    return records


def test_each_node_of_the_users_file_has_a_record(records_for):
    records = records_for("int8")
    assert len(records) == 15
    convolution = records["/front/Conv"]
    assert (convolution.kind, convolution.operator, convolution.precision) == ("Conv", "Convolution", "int8")
    assert records["/front/Tanh"].node == records["/front/Relu"].node == convolution.node
    assert records["/back/first/MatMul"].node == records["/back/first/Add"].node
    assert [records[name].operator for name in PRODUCTS[1:]] == ["Dense"] * 3
    assert len({records[name].node for name in PRODUCTS}) == 4
    assert records["/head/MatMul"][3:] == (None, None, "it is too small to gain")
    assert records["rows"][3:] == (None, None, "")
    assert records["minus"].node is None


@pytest.mark.parametrize(
    ("plan", "precisions"),
    [
        *(({name: "int8"}, [name == each and "int8" for each in PRODUCTS]) for name in PRODUCTS),
        ({"/back/If": "int16"}, [None, None, None, "int16"]),
        ({"/back": "int16", "/back/first/": "int8"}, [None, "int8", None, "int16"]),
        ({"": "int8", "/front/Conv": "float32", "/back/first/Add": "int16"}, [None, "int8", "int8", "int8"]),
    ],
    ids=str,
)
def test_a_plan_names_the_nodes_of_the_users_file(records_for, plan, precisions):
    records = records_for(plan)
    assert [records[name].precision or "float32" for name in PRODUCTS] == [p or "float32" for p in precisions]


def test_a_plan_changes_a_sessions_numbers_and_a_wrong_name_is_refused():
    model = parsed(LAYERS, **STORED)
    exact = plain(model).run(None, FEED)[0]
    assert (
        1e-3
        < np.abs(accelerate(model, precision={"/back/first": "int8"}).run(None, FEED)[0] - exact).max()
        < 1
    )
    with pytest.raises(ValueError, match="'/back/fir', which matches no layer"):
        accelerate(model, precision={"/back/fir": "int8"})


def test_a_node_may_be_left_by_name(records_for):
    name = records_for("int8")["unnamed"].node
    records = records_for("int8", leave={name})
    assert [records[each].operator for each in PRODUCTS] == ["Convolution", "Dense", None, "Dense"]


@pytest.mark.parametrize(
    "outside", ["z = Neg(X)", "z = MatMul(X, W)", "W = Neg(y1)  z = Neg(W)"], ids=["none", "weights", "value"]
)
def test_subgraphs_may_give_their_weights_the_same_names(outside):
    loops = "".join(
        f"""h{k}, y{k} = Loop(n, "", h) <body = body (int64 t, bool go, float[?, 8] s)
            => (bool go, float[?, 8] s2, float[?, 8] y) {{
                x = Gather(X, t)  a = MatMul(x, W)  b = MatMul(s, R)  p = Add(a, b)
                s2 = Tanh(p)  y = Identity(s2)
            }}>"""
        for k in (0, 1)
    )
    text = f"(float[?, ?, 5] X, float[?, 8] h) => (float[] y0, float[] y1, float[] z) {{ {loops} {outside} }}"
    model = parsed(text, n=np.int64(3), **({"W": floats(5, 8)} if "MatMul" in outside else {}))
    for seed, loop in enumerate(model.graph.node[:2], 1):
        own = {"W": floats(5, 8, seed=seed), "R": floats(8, 8, seed=seed, scale=0.3)}
        loop.attribute[0].g.initializer.extend(onnx.numpy_helper.from_array(own[name], name) for name in own)
    assert agreeing(model, {"X": floats(3, 2, 5), "h": floats(2, 8)}).count("CellLoop") == 2


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_weights_in_the_constant_nodes_of_a_function(level):
    model = parsed(f"(float[2, {K}] x) => (float[] y) {{ y = local.Layer(x) }}")
    body = parsed("(float[] x) => (float[] y) { p = MatMul(x, A)  y = Tanh(p) }").graph.node
    matrix = onnx.helper.make_node("Constant", [], ["A"], value=onnx.numpy_helper.from_array(STORED["A"]))
    function = onnx.helper.make_function("local", "Layer", ["x"], ["y"], [matrix, *body], model.opset_import)
    model.functions.append(function)
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    options = options_with(graph_optimization_level=getattr(onnxruntime.GraphOptimizationLevel, level))
    assert operators(accelerate(model, options, precision="int16")) == ["Dense"]


def test_no_weight_is_read(tmp_path):
    text = "(float[?, 5, ?] x) => (float[] y) { c = Conv(x, F)  t = Tanh(c)  y = MatMul(t, A) }"
    onnx.save(parsed(text, **STORED), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    rewrite(model := ir.load(tmp_path / "model.onnx"), "int8")
    assert [node.op_type for node in model.graph] == ["Convolution", "Dense"]


H = 64
CELL = """
    px = Gemm({x}, W, b)  ph = Gemm(h, R)  p = Add(px, ph)  i, f, g, o = Split<axis = 1>(p{sizes})
    si = Sigmoid(i)  sf = Sigmoid(f)  so = Sigmoid(o)  tg = Tanh(g)
    kept = Mul(sf, c)  added = Mul(si, tg)  c2 = Add(kept, added)  {between}  tc = Tanh(c2)  h2 = Mul(so, tc)
"""
WEIGHTS = {"W": floats(K, 4 * H, scale=0.1), "R": floats(H, 4 * H, scale=0.1), "b": floats(4 * H)}
STATES = {"h": floats(1, H), "c": floats(1, H, seed=1)}


@pytest.mark.parametrize("one_axis", ["x", "h", "xh", "xhc"])
def test_operands_with_one_axis(one_axis, small_products_are_taken):
    """PyTorch exports `linear(h.squeeze())` as a Gemm, which ONNX Runtime runs on a vector as on one row."""
    cell = CELL.format(x="x", sizes="", between="z = Gemm(x, A, bias)  y = Tanh(z)")
    c = f"float[{H}]" if "c" in one_axis else f"float[?, {H}]"
    model = parsed(
        f"(float[] x, float[] h, {c} c) => (float[] h2, float[] c2, float[] y) {{ {cell} }}",
        **WEIGHTS,
        **STORED,
    )
    feed = {name: row[0] if name in one_axis else row for name, row in (STATES | {"x": floats(1, K)}).items()}
    assert sorted(agreeing(model, feed)) == ["Cell", "Dense"]


@pytest.mark.parametrize(("x", "precision"), [("Tanh(raw)", "int8"), ("Neg(raw)", "int16")])
def test_the_h_that_a_caller_feeds_with_c_is_not_taken_for_raw_features(x, precision):
    cell = CELL.format(x="x", sizes="", between="")
    states = "h = Gather(state, zero)  c = Gather(state, one)"
    text = f"(float[1, {H}] raw, float[2, 1, {H}] state) => (float[] h2) {{ x = {x}  {states} {cell} }}"
    stored = WEIGHTS | {"W": WEIGHTS["W"][:H], "zero": np.int64(0), "one": np.int64(1)}
    rewrite(model := ir.from_proto(parsed(text, **stored)), "int8")
    (node,) = (each for each in model.graph if each.op_type == "Cell")
    assert [value.name for value in node.inputs[:5]] == ["x", "h", "c", "W", "R"]
    codes = [node.attributes[name].value for name in ("input_precision", "precision")]
    assert codes == [PRECISIONS[precision], PRECISIONS["int8"]]


def test_a_cell_in_a_loop_whose_c_is_read_before_its_h_is_made():
    cell = CELL.format(x="x", sizes="", between="masked_c = Mul(c2, keep)")
    state = f"float[1, {H}]"
    text = f"""
        (float[1, {K}] x, {state} h0, {state} c0, {state} keep) => (float[] last_h, float[] last_c) {{
            last_h, last_c = Loop(n, "", h0, c0) <body = body (int64 t, bool go, {state} h, {state} c)
            => (bool go, {state} masked_h, {state} masked_c) {{ {cell}  masked_h = Mul(h2, keep) }}>
        }}"""
    feed = {"x": floats(1, K), "h0": STATES["h"], "c0": STATES["c"], "keep": floats(1, H, seed=2)}
    assert "Cell" in agreeing(parsed(text, n=np.int64(3), **WEIGHTS), feed)


def test_the_sizes_of_a_split_may_be_external_data(tmp_path):
    """ONNX Runtime turns the indexing of each of many steps into one Split, with that many sizes."""
    steps = 200
    text = " ".join(f"x{t} = Gather(X, at{t})" for t in range(steps))
    text += f" x = Sum({', '.join(f'x{t}' for t in range(steps))})" + CELL.format(
        x="x", sizes=", sizes", between=""
    )
    indices = {f"at{t}": np.int64(t) for t in range(steps)} | {"sizes": np.int64([H] * 4)}
    inputs = f"float[{steps}, 1, {K}] X, float[1, {H}] h, float[1, {H}] c"
    model = parsed(f"({inputs}) => (float[] h2) {{ {text} }}", **WEIGHTS, **indices)
    feed = STATES | {"X": floats(steps, 1, K, scale=0.1)}
    assert {"Split", "Cell"} <= set(agreeing(model, feed))

    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert rewrite(ir.load(tmp_path / "model.onnx")).taken == {"unrolled LSTM cell": 1}


def test_a_default_that_a_caller_may_replace_fixes_no_shape():
    text = """
        (float[2, 5, 12] x, int64[3] sizes) => (float[] y) {
            r = Reshape(x, sizes)  c = Conv(r, F)  s = Shape(c)  ones = Expand(unit, s)  y = Max(c, ones)
        }"""
    model = parsed(text, sizes=np.int64([2, 5, 12]), unit=np.float32(1), **STORED)
    assert "Convolution" in agreeing(model, FEED, FEED | {"sizes": np.int64([1, 5, 24])})


def test_sparse_weights():
    model = parsed(
        f"(float[2, {K}] x) => (float[] y) {{ p = MatMul(x, A)  t = Tanh(p)  y = Mul(t, gain) }}", **STORED
    )
    values, places = (
        onnx.numpy_helper.from_array(*each) for each in [(floats(2), "gain"), (np.int64([3, 7]), "at")]
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [K]))
    assert "Dense" in agreeing(model, {"x": floats(2, K)})
