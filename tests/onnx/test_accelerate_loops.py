"""Loops as tf2onnx writes them for Keras's recurrent layers, against ONNX Runtime running their bodies."""

import numpy as np
import pytest
from onnx_sessions import RECENT, assert_same_error, floats, options_with, plain
from onnx_texts import agreeing, outcomes_of_changed_nodes, parsed

from mklpack.onnx import accelerate

T, N, FEATURES, H = 6, 4, 7, 20

LSTM = """
    px = MatMul(x, W)  ph = MatMul(h, R)  p = Add(px, ph)  z = Add(p, B)
    i, f, g, o = Split<axis = 1>(z)
"""
# With recurrent dropout, each gate has its own products.
LSTM_BY_GATE = """
    Wi, Wf, Wg, Wo = Split<axis = 1>(W)  Bi, Bf, Bg, Bo = Split<axis = 0>(B)
""" + "".join(
    f"R{g} = Slice(R, from{k}, from{k + 1}, last)  x{g} = Gemm(x, W{g}, B{g})  h{g} = MatMul(h, R{g})"
    f"  {g} = Add(x{g}, h{g})\n"
    for k, g in enumerate("ifgo")
)
GATES = "si = Sigmoid(i)  sf = Sigmoid(f)  so = Sigmoid(o)\n"
KERAS_3_HARD = "".join(
    f"a{g} = Add({g}, three)  b{g} = Clip(a{g}, nil, six)  s{g} = Mul(b{g}, sixth)\n" for g in "ifo"
)
KERAS_2_HARD = "".join(
    f"a{g} = Mul({g}, sixth)  b{g} = Add(a{g}, half)  s{g} = Clip(b{g}, nil, unit)\n" for g in "ifo"
)
UPDATE = """
    tg = Tanh(g)  added = Mul(si, tg)  kept = Mul(sf, c)  c2 = Add(kept, added)
    tc = Tanh(c2)  h2 = Mul(so, tc)
"""
BLEND = "kept = Mul(z, h)  rest = Sub(unit, z)  renewed = Mul(rest, n)  h2 = Add(kept, renewed)"
OPENINGS = """
    xz, xr, xn = Split<axis = -1>(px)  hz = Slice(ph, from0, from1, last)  hr = Slice(ph, from1, from2, last)
    pz = Add(xz, hz)  z = Sigmoid(pz)  pr = Add(xr, hr)  r = Sigmoid(pr)
"""
# name: the body's equations, and the shape of the bias.
CELLS = {
    "LSTM": (LSTM + GATES + UPDATE, [4 * H]),
    "LSTM by gate": (LSTM_BY_GATE + GATES + UPDATE, [4 * H]),
    "LSTM, Keras 3's hard sigmoid": (LSTM + KERAS_3_HARD + UPDATE.replace("Tanh", "Relu"), [4 * H]),
    "LSTM, Keras 2's hard sigmoid": (LSTM + KERAS_2_HARD + UPDATE, [4 * H]),
    "GRU": (
        "B0, B1 = Split<axis = 0>(B)  bx = Squeeze(B0, first)  bh = Squeeze(B1, first)"
        f"  px = Gemm(x, W, bx)  ph = Gemm(h, R, bh) {OPENINGS}"
        f"  hn = Slice(ph, from2, end, last)  reset = Mul(r, hn)  pn = Add(xn, reset)  n = Tanh(pn)  {BLEND}",
        [2, 3 * H],
    ),
    "GRU, reset first": (
        "Rzr = Slice(R, from0, from2, last)  Rn = Slice(R, from2, end, last)"
        f"  px = Gemm(x, W, B)  ph = MatMul(h, Rzr) {OPENINGS}"
        f"  reset = Mul(r, h)  hn = MatMul(reset, Rn)  pn = Add(xn, hn)  n = Tanh(pn)  {BLEND}",
        [3 * H],
    ),
    "RNN": ("px = Gemm(x, W, B)  ph = MatMul(h, R)  p = Add(px, ph)  h2 = Tanh(p)", [H]),
}
NUMBERS = {"nil": 0, "unit": 1, "three": 3, "six": 6, "sixth": 1 / 6, "half": 0.5}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}
CONSTANTS |= {f"from{k}": np.int64([k * H]) for k in range(5)}
CONSTANTS |= {"end": np.int64([2**31 - 1]), "first": np.int64([0]), "last": np.int64([-1])}
CONSTANTS |= {"zero": np.int32(0), "one": np.int32(1), "two": np.int32(2)}


def loop(cell, masking=None, inputs=FEATURES, edits=()):
    """`masking` says what a masked step gives: the output before it, the filler, or, by Where, the state."""
    equations, bias = CELLS[cell]
    if "c2" not in equations:
        equations += "  c2 = Identity(c)"
    chosen = {
        "next_h": ("h2", "h"),
        "y": ("h2", {"before": "before", "filler": "fill", "state": "h"}.get(masking)),
    }
    chosen["next_c"] = ("c2", "c") if "LSTM" in cell else None
    ending = (
        "m = Gather(mask, t)  off = Not(m)  on1 = Cast<to = 1>(m)  off1 = Cast<to = 1>(off)\n"
        if masking
        else ""
    )
    for name, pair in chosen.items():
        if not pair or not masking:
            ending += f"{name} = Identity({'c2' if name == 'next_c' else 'h2'})\n"
        elif masking == "state":
            ending += f"{name} = Where(m, {pair[0]}, {pair[1]})\n"
        else:
            ending += f"{name}1 = Mul(on1, {pair[0]})  {name}0 = Mul({pair[1]}, off1)"
            ending += f"  {name} = Add({name}1, {name}0)\n"
    states = f"float[?, {H}]"
    text = f"""
        (float[?, ?, {inputs}] X, int32 count, {states} h0, {states} c0, {states} filler, bool[?, ?, 1] mask)
        => (float[] Y, float[] last_h, float[] last_c) {{
            steps = Cast<to = 7>(count)  bound = Cast<to = 1>(count)  any = Less(nil, bound)
            start = And(any, any)
            last_t, last_y, last_h, last_c, o1, o2, o3, o4, o5, Y =
            Loop(steps, start, zero, filler, h0, c0, count, W0, R0, Bias, filler) <body = body (
                int64 index, bool go, int32 t, {states} before, {states} h, {states} c, int32 limit,
                float[?, ?] W, float[?, ?] R, float[] B, {states} fill
            ) => (
                bool more, int32 next_t, {states} y, {states} next_h, {states} next_c, int32 limit,
                float[?, ?] W, float[?, ?] R, float[] B, {states} fill, {states} each
            ) {{
                next_t = Add(t, one)  t1 = Cast<to = 1>(next_t)  limit1 = Cast<to = 1>(limit)
                index1 = Cast<to = 1>(index)  count1 = Cast<to = 1>(count)
                early = Less(t1, limit1)  within = Less(index1, count1)  more = And(within, early)
                x = Gather(X, t)
                {equations}
                {ending} each = Identity(y)
            }}>
        }}"""
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    weights = {"W0": floats(inputs, bias[-1], scale=0.2), "R0": floats(H, bias[-1], seed=1, scale=0.2)}
    return parsed(text, Bias=floats(*bias, scale=0.5), **weights, **CONSTANTS)


def feed(count=T, inputs=FEATURES, **others):
    mask = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 0, 1, 1], [0] * T, [1] * T], bool).T[:, :, None]
    states = {name: floats(N, H, seed=seed) for seed, name in enumerate(["h0", "c0", "filler"])}
    return (
        {"X": floats(T, N, inputs), "count": np.array(count, np.int32), "mask": mask.copy()} | states | others
    )


@pytest.mark.parametrize("cell", CELLS)
def test_a_loop_becomes_one_node(best_engine, cell):
    for inputs, masking in (FEATURES, None), (H, "before"):
        found = agreeing(loop(cell, masking, inputs), feed(T, inputs), feed(2, inputs))
        assert "CellLoop" in found
        assert "Loop" not in found


@pytest.mark.parametrize("masking", ["before", "filler", "state"])
@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_what_a_masked_step_gives(cell, masking):
    shared = {"mask": feed()["mask"][:, 1:2].copy()}, {"X": floats(T, 1, FEATURES)}, {"filler": floats(1, H)}
    assert "CellLoop" in agreeing(loop(cell, masking), feed(), *(feed(**each) for each in shared), threads=2)


def test_a_loop_that_never_runs_keeps_its_states():
    y, h, c = accelerate(loop("LSTM", "before")).run(None, given := feed(0))
    assert y.shape == (0, N, H)
    assert np.array_equal(h, given["h0"])
    assert np.array_equal(c, given["c0"])


def test_a_precision_reaches_the_loop(best_engine):
    model = loop("GRU")
    assert "CellLoop" in agreeing(model, feed(), precision="int8", tol=5e-2)
    narrow, exact = (
        session.run(None, feed())[0] for session in (accelerate(model, precision="int8"), plain(model))
    )
    assert np.abs(narrow - exact).max() > 1e-4


@RECENT
def test_a_wrong_input_raises_their_kind_of_error():
    model = loop("LSTM", "before")
    session, reference = accelerate(model, options_with()), plain(model)
    for wrong in (
        feed(T + 1),
        feed(mask=feed()["mask"][:2]),
        feed(h0=floats(2, H)),
        feed(X=floats(T, 3, FEATURES)),
    ):
        assert_same_error(session, reference, wrong, "must")


@pytest.mark.parametrize(
    "edits",
    [
        [("Loop(steps, start, zero", "Loop(steps, start, one"), ("Add(t, one)", "Add(t, zero)")],
        [("Add(t, one)", "Add(t, two)")],
        [("Less(t1, limit1)", "Less(t1, three)")],
        [("Less(nil, bound)", "Less(three, bound)"), ("Identity(y)", "Neg(y)")],
        [("x = Gather(X, t)", "x0 = Gather(X, t)  x = Neg(x0)")],
        [("x = Gather(X, t)", "x = Gather(X, zero)")],
        [("each = Identity(y)", "each = Identity(next_c)")],
        [("each = Identity(y)", "each = Identity(h2)")],
        [("Mul(c, off1)", "Mul(h, off1)")],
        [("Mul(h, off1)", "Mul(before, off1)")],
        [("off = Not(m)", "off = Identity(m)")],
        [("float[] last_c)", "float[] last_c, int32 last_t)")],
    ],
    ids=lambda edits: edits[0][1],
)
def test_a_loop_that_does_something_else_stays_with_its_cell_swapped(edits):
    found = agreeing(loop("LSTM", "before", edits=edits), feed(), feed(4))
    assert {"Loop", "Cell"} <= set(found)


def test_weights_that_a_loop_changes_are_not_constant():
    edits = [
        ("float[?, ?] R, float[] B, float[?, 20] fill, ", "float[?, ?] R2, float[] B, float[?, 20] fill, ")
    ]
    model = loop("LSTM", edits=[*edits, ("each =", "R2 = Neg(R)  each =")])
    with pytest.warns(UserWarning, match="not constant"):
        session = accelerate(model, options_with())
    np.testing.assert_allclose(session.run(None, feed())[0], plain(model).run(None, feed())[0], atol=1e-6)


def test_weights_handed_through_two_loops_and_out_again():
    text = """
        (float[3, 130] x) => (float[] y, float[] same) {
            y, same = Loop(n, , x, M) <body = outer (int64 i, bool go, float[] a, float[] Ma)
            => (bool go, float[] b, float[] Mb) {
                b, Mb = Loop(n, , a, Ma) <body = inner (int64 j, bool on, float[] c, float[] Mc)
                => (bool on, float[] d, float[] Md) { p = MatMul(c, Mc)  d = Tanh(p)  Md = Identity(Mc) }>
            }>
        }"""
    model = parsed(text.replace("n, ,", 'n, "",'), n=np.int64(2), M=floats(130, 130, scale=0.1))
    assert "Dense" in agreeing(model, {"x": floats(3, 130)})


def test_no_sequences():
    empty = {name: each[:, :0] if each.ndim == 3 else each[:0] for name, each in feed().items() if each.ndim}
    outputs = accelerate(loop("LSTM", "before")).run(None, feed(**empty))
    assert [each.shape for each in outputs] == [(T, 0, H), (0, H), (0, H)]


def test_a_changed_node_never_crashes(tmp_path):
    outcomes = outcomes_of_changed_nodes(loop("LSTM", "before"), feed(), "CellLoop", tmp_path / "a.onnx")
    assert outcomes == {"ran", "refused"}
