"""Cells that an exporter has spelled out, against ONNX Runtime running their nodes."""

import itertools

import numpy as np
import pytest
import torch
from onnx.helper import make_node, make_tensor_value_info
from onnx_sessions import (
    RECENT,
    assert_same_error,
    assert_same_outputs,
    check,
    floats,
    model_of,
    operators,
    options_with,
    plain,
)

from mklpack.onnx import accelerate

FEATURES, H, N = 7, 20, 3

# Each line is: outputs = operator inputs. PyTorch's order of gates would be i f g o, and r z n.
LSTM = """
    px = Gemm x W bx; ph = Gemm h R bh; p = Add px ph; g o i f = Split p
    si = Sigmoid i; sf = Sigmoid f; so = Sigmoid o; tg = Tanh g
    kept = Mul sf c; added = Mul si tg; c2 = Add kept added; tc = Tanh c2; h2 = Mul so tc
"""
GRU = """
    px = Gemm x W bx; ph = Gemm h R bh; zx rx nx = Split px; zh rh nh = Split ph
    pr = Add rx rh; r = Sigmoid pr; pz = Add zx zh; z = Sigmoid pz
    reset = Mul nh r; pn = Add nx reset; n = Tanh pn; gap = Sub h n; moved = Mul gap z; h2 = Add moved n
"""


def cell(text, flipped=(), outputs=(), inputs=FEATURES):
    nodes = []
    for index, line in enumerate(text.strip().replace("\n", ";").split(";")):
        results, (operator, *operands) = (part.split() for part in line.split("="))
        order = -1 if index in flipped and operator in ("Add", "Mul") else 1
        nodes.append(
            make_node(operator, operands[::order], results, **{"axis": 1} if operator == "Split" else {})
        )
    states = "hc" if "c2" in text else "h"
    rows = (2 + len(states)) * H
    stored = {"W": floats(inputs, rows, seed=2, scale=0.3), "R": floats(H, rows, scale=0.3)}
    stored |= {"bx": floats(rows), "bh": floats(1, rows)}
    feeds = {"x": floats(N, inputs)} | {name: floats(N, H, seed=ord(name)) for name in states}
    model = model_of(nodes, stored, {}, [*(f"{name}2" for name in states), *outputs])
    model.graph.input.extend(
        make_tensor_value_info(name, 1, [None, H if name == "c" else None]) for name in feeds
    )
    return model, feeds


@pytest.mark.parametrize("text", [LSTM, GRU], ids=["LSTM", "GRU"])
def test_operands_may_come_in_any_order(engine, text):
    for flipped, inputs in [
        ((), FEATURES),
        (range(20), H),
        (range(0, 20, 2), H),
        (range(0, 20, 3), FEATURES),
    ]:
        assert operators(check(*cell(text, flipped, inputs=inputs), "Cell")) == ["Cell"]


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (LSTM, " bx; ph = Gemm h R bh", "; ph = MatMul h R"),
        (LSTM, "px = Gemm x W bx; ph = Gemm h R bh; p = Add px ph", "px = Gemm x W bx; p = Gemm h R px"),
        (GRU, " bh;", ";"),
    ],
)
def test_other_ways_to_write_the_sums(text, old, new):
    assert operators(check(*cell(text.replace(old, new)), "Cell")) == ["Cell"]


@pytest.mark.filterwarnings("ignore:accelerate swapped no node")
@pytest.mark.parametrize("text", [LSTM, GRU], ids=["LSTM", "GRU"])
def test_what_is_nearly_a_cell_keeps_its_meaning(text):
    """One operator or operand is changed at a time, or a gate becomes an output."""
    words = text.replace(";", " ;").replace("\n", " ; ").strip(" ;").split()
    others = {"Sigmoid": ["Tanh"], "Tanh": ["Sigmoid"], "Add": ["Sub"], "Mul": ["Add"], "Sub": ["Add"]}
    gates = ["i", "f", "g", "o"] if text is LSTM else ["zx", "rx", "nx", "zh", "rh", "nh"]
    others |= {name: [gates[i - 1], gates[i - 3]] for i, name in enumerate(gates)}
    others |= {"h": ["c" if text is LSTM else "rh"], "n": ["h"], "c": ["tg"], "c2": ["kept"]}
    models = [cell(text, outputs=[name]) for name in (gates[0], "px")]
    for index, word in enumerate(words):
        is_operand = next((w for w in reversed(words[:index]) if w in "=;"), ";") == "="
        for other in others.get(word, ()) if is_operand and words[index - 1] != "Gemm" else ():
            models.append(cell(" ".join([*words[:index], other, *words[index + 1 :]])))
    assert len(models) > 20
    for model, feeds in models:
        assert_same_outputs(accelerate(model, options_with()), plain(model), feeds)


@pytest.mark.parametrize("text", [LSTM, GRU], ids=["LSTM", "GRU"])
@RECENT
def test_rows_broadcast_and_wrong_ones_raise(text):
    model, feeds = cell(text)
    session, reference = check(model, feeds, "Cell"), plain(model)
    for counts in [*itertools.product([1, N], repeat=len(feeds)), [0] * len(feeds), [0, 1, 1]]:
        fewer = {name: array[:count] for (name, array), count in zip(feeds.items(), counts, strict=False)}
        assert_same_outputs(session, reference, fewer)
    for name, array in [
        ("x", floats(N, 2)),
        ("h", floats(N, H + 1)),
        *((k, v[:2]) for k, v in feeds.items()),
    ]:
        assert_same_error(session, reference, feeds | {name: array}, "must have shape")


class Unrolled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.LSTMCell(FEATURES, H), torch.nn.GRUCell(H, H, bias=False)

    def forward(self, x, h, c):
        top = h
        for step in x.unbind(0):
            h, c = self.first(step, (h, c))
            top = self.second(h, top)
        return top, c


@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorchs_cells(dynamo, tmp_path):
    path, feeds = (
        tmp_path / "cells.onnx",
        {"x": floats(3, N, FEATURES), "h": floats(N, H), "c": floats(N, H, seed=1)},
    )
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(Unrolled().eval(), inputs, path, input_names=list(feeds), dynamo=dynamo, verbose=False)
    assert operators(check(path, feeds, "Cell")).count("Cell") == 6
    narrow = check(path, feeds, "Cell", precision="int8", tol=3e-2)
    assert np.abs(narrow.run(None, feeds)[0] - plain(path).run(None, feeds)[0]).max() > 1e-5
