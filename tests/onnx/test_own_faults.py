"""A fault of ours, at any step of `accelerate` or `convert`, costs as little as it can and gets a warning."""

import re

import numpy as np
import onnx
import pytest
from onnx_samples import FEEDS, answer, load_converted, product_in_both_branches, tagger
from onnx_sessions import assert_same_outputs, floats, operators, options_with, plain
from onnx_texts import parsed

import mklpack.onnx as mo
from mklpack.onnx._converting import convert
from mklpack.onnx._graphs import dataflow, tensors
from mklpack.onnx._rewriting import packed_inputs, rewrite
from mklpack.onnx._rewriting.changes import Change, without_refused

OURS = {"Recurrent", "Convolution", "Dense"}
OUR_FAULT = "mklpack's own fault, not the model's"


def fail(*arguments, **keywords):
    raise ZeroDivisionError


@pytest.fixture(params=["accelerate", "convert"])
def make(request, tmp_path):
    """Returns a session that agrees with a plain one, and the one warning that making it gave."""

    def make(model, feeds=FEEDS, precision=None, tol=1e-4):
        with pytest.warns(UserWarning, match=OUR_FAULT) as warned:
            if request.param == "accelerate":
                session = mo.accelerate(model, options_with(), precision=precision)
            else:
                mo.convert(model, tmp_path / "fast.onnx", precision=precision)
                session = load_converted(tmp_path / "fast.onnx")
        (warning,) = warned
        assert warning.filename == __file__
        assert "invalid model" not in str(warning.message)
        assert_same_outputs(session, plain(model), feeds, tol)
        return session, str(warning.message)

    return make


def ours_in(session):
    return OURS.intersection(operators(session))


# ---- Steps for the whole model ----


@pytest.mark.parametrize(
    "step",
    [
        "user_nodes.paths_of",
        "user_nodes.trace",
        "user_nodes.UserNodes.records",
        "rewrite.name_nodes_uniquely",
        "rewrite.name_values_uniquely",
        "rules.context.infer_shapes",
        "rules.context.Dataflow",
    ],
)
def test_a_step_that_fails_costs_no_node(make, step, monkeypatch):
    monkeypatch.setattr(f"mklpack.onnx._rewriting.{step}", fail)
    session, warning = make(tagger(), precision="int16", tol=1e-3)
    assert ours_in(session) == OURS
    assert "ZeroDivisionError" in warning


def test_shapes_that_onnx_runtime_refuses_cost_no_node(make, monkeypatch):
    def spoil(model):
        next(node for node in model.graph if node.op_type == "Squeeze").outputs[0].dtype = 7

    monkeypatch.setattr("mklpack.onnx._rewriting.rules.context.infer_shapes", spoil)
    session, warning = make(tagger())
    assert ours_in(session) == OURS
    assert "inferring shapes" in warning


def test_without_names_for_its_values_a_subgraph_is_left(make, monkeypatch):
    monkeypatch.setattr(rewrite, "name_values_uniquely", fail)
    session, _ = make(product_in_both_branches(), FEEDS | {"which": np.array(True)})
    assert not ours_in(session)


@pytest.mark.parametrize("step", ["_rewriting.user_nodes.trace", "_sessions.maker.read_original"])
def test_a_plan_that_cannot_be_traced_holds_for_the_names_that_remain(step, monkeypatch):
    """The others get its widest precision."""
    want = answer(mo.accelerate(tagger(), precision={"": "int16", "lstm": "int8"}))
    monkeypatch.setattr(f"mklpack.onnx.{step}", fail)
    with pytest.warns(UserWarning, match="tracing names"):
        session = mo.accelerate(tagger(), precision={"": "int16", "lstm": "int8"})
    np.testing.assert_array_equal(answer(session), want)


def test_a_fault_in_the_dataflow_widens_only_the_products_that_follow(monkeypatch):
    text = (
        "(float[2, 130] x) => (float[] y) { s = Sigmoid(x)  p = MatMul(s, A)  t = Tanh(p)  y = MatMul(t, A) }"
    )
    model = parsed(text, A=floats(130, 130, scale=0.1))

    def role(flow, node, sound=dataflow.Dataflow._role):
        return fail() if node.op_type == "Sigmoid" else sound(flow, node)

    monkeypatch.setattr(dataflow.Dataflow, "_role", role)
    with pytest.warns(UserWarning, match="the dataflow of Sigmoid node 's'"):
        report = mo.explain(model, {"x": floats(2, 130)}, precision="int8")
    assert {row.name: row.precision for row in report if row.kind == "MatMul"} == {"p": "int16", "y": "int8"}


# ---- Single nodes ----


def test_a_rule_that_fails_costs_only_its_node(make, monkeypatch):
    monkeypatch.setitem(rewrite._PRODUCTS, "Conv", fail)
    session, warning = make(tagger())
    assert ours_in(session) == OURS - {"Convolution"}
    assert "Conv node 'filter': ZeroDivisionError" in warning


@pytest.mark.parametrize("raises", [False, True])
def test_a_simplification_that_spoils_the_graph_costs_no_node(make, monkeypatch, raises):
    def spoil(node):
        node.resize_inputs(1)
        assert not raises

    monkeypatch.setitem(rewrite._SIMPLIFIERS, "Conv", spoil)
    assert ours_in(make(tagger())[0]) == OURS


def test_an_operator_that_is_always_refused_costs_no_other(make, monkeypatch):
    monkeypatch.setitem(packed_inputs.PACKED_INPUTS, "Dense", ())
    assert ours_in(make(tagger())[0]) == OURS - {"Dense"}


@pytest.mark.parametrize(
    ("spoiled", "convolutions", "formulas"),
    [
        ({f"c{k}" for k in (0, 1, 2, 4, 5, 7, 8, 10, 11)} | {"x3", "x4", "x12"}, 3, 9),
        ({f"c{k}" for k in range(10)}, 2, 12),
        ({f"x{k + 1}" for k in range(12)}, 12, 0),
    ],
    ids=["scattered", "ten in a row", "all formulas"],
)
def test_each_of_many_refused_nodes_costs_only_itself(make, monkeypatch, spoiled, convolutions, formulas):
    def apply(model, swaps, sound=rewrite._apply):
        sound(model, swaps)
        for node in model.graph:
            if node.name in spoiled and node.domain == "ai.mklpack":
                node.op_type = "Unheard"

    monkeypatch.setattr(rewrite, "_apply", apply)
    layer = "c{0} = Conv(x{0}, G)  m{0} = Mul(c{0}, c{0})  s{0} = Sin(m{0})  x{1} = Sub(s{0}, c{0}) "
    layers = "".join(layer.format(k, k + 1) for k in range(12))
    model = parsed(f"(float[2, 5, 12] x0) => (float[] x12) {{ {layers} }}", G=floats(5, 5, 1, scale=0.2))
    session, warning = make(model, {"x0": floats(2, 5, 12)})
    assert set(re.findall(r"node '(\w+)'", warning)) == spoiled
    assert [operators(session).count(each) for each in ("Convolution", "Formula")] == [convolutions, formulas]


@pytest.mark.parametrize("bad", [range(1000), range(300), range(20, 990), [*range(30), *range(500, 900)]])
def test_long_runs_of_refusals_are_found_in_few_trials(bad):
    trials = []

    def allowed(changes):
        return {number for number in range(1000) if changes.allow(Change("Dense", str(number)))}

    def trial(changes):
        trials.append(changes)
        assert allowed(changes).isdisjoint(bad)

    assert allowed(without_refused(trial)) == set(range(1000)).difference(bad)
    assert len(trials) < 100


# ---- A fault that no change causes ----


def test_accelerate_gives_a_plain_session(monkeypatch):
    monkeypatch.setattr("mklpack.onnx._sessions.maker.rewrite", fail)
    with pytest.warns(UserWarning, match=f"swapped no node.*{OUR_FAULT}.*ZeroDivisionError"):
        session = mo.accelerate(tagger(), options_with())
    assert_same_outputs(session, plain(tagger()), FEEDS, 0)


@pytest.mark.parametrize("most_bytes", [1000, 2**30], ids=["two files", "one file"])
def test_convert_replaces_no_file_with_one_that_does_not_load(tmp_path, most_bytes, monkeypatch):
    def spoil(model):
        model.graph[0].op_type = "Unheard"

    monkeypatch.setattr(tensors, "MOST_MESSAGE_BYTES", most_bytes)
    onnx.save(tagger(), original := tmp_path / "model.onnx")
    mo.convert(original, tmp_path / "fast.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(convert, "_standardize", spoil)
    for target, precision in (original, None), ("fast.onnx", None), ("fast.onnx", "int8"), ("new.onnx", None):
        with pytest.raises(RuntimeError, match=f"would not load.*{OUR_FAULT}.*Unheard"):
            mo.convert(original, tmp_path / target, precision=precision)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
