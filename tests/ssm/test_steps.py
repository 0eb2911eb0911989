"""The functions that take one step on a state, in place."""

import contextlib

import pytest
import ssm_reference as reference
import torch
from ssm_reference import (
    TOLERANCES,
    UNWRITABLE,
    assert_near,
    cast,
    chunk_arguments,
    convolution_arguments,
    selective_arguments,
)

from mklpack.torch import ssm


def selective_step(state, given, t, **options):
    u, delta, B, C, z = (given[name][..., t] for name in ("u", "delta", "B", "C", "z"))
    A, D, bias = given["A"], given["D"], given["delta_bias"]
    return ssm.selective_state_update(state, u, delta, A, B[:, 0], C[:, 0], D, z, bias, True, **options)


def chunk_step(state, given, t, tied=True):
    size, states = state.shape[2:]
    x, dt, B, C, z = (given[name][:, t] for name in ("x", "dt", "B", "C", "z"))
    dt, D, bias = (each[..., None].expand(*each.shape, size) for each in (dt, given["D"], given["dt_bias"]))
    A = given["A"][:, None, None].expand(-1, size, states)
    return ssm.selective_state_update(state, x, dt, A if tied else A.clone(), B, C, D, z, bias, True)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("dim", "states"), [(1, 1), (70, 16), (9, 300)])
def test_steps_of_the_selective_scan(engine, dtype, dim, states):
    arguments = selective_arguments(2, dim, 4, states)
    y, last = reference.selective_scan(**cast(arguments, torch.float64))
    state = torch.zeros(2, dim, states, dtype=dtype)
    steps = [selective_step(state, cast(arguments, dtype), t) for t in range(4)]
    assert_near({"y": torch.stack(steps, 2), "state": state}, {"y": y, "state": last}, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("sizes", [(6, 23, 2, 19), (1, 130, 1, 8), (70, 1, 1, 3)], ids=str)
def test_steps_of_the_chunked_scan(engine, dtype, tied, sizes):
    arguments = chunk_arguments(2, 4, *sizes)
    y, last = reference.chunk_scan(**cast(arguments, torch.float64))
    state = arguments["initial_states"].to(dtype, copy=True)
    steps = [chunk_step(state, cast(arguments, dtype), t, tied) for t in range(4)]
    assert_near({"y": torch.stack(steps, 1), "state": state}, {"y": y, "state": last}, TOLERANCES[dtype])


def test_a_step_gives_the_same_bits_on_any_number_of_threads(on_threads):
    arguments = chunk_arguments(3, 1, 10, 50, 2, 300)
    states = [arguments["initial_states"].clone() for _ in range(3)]
    one, *others = (
        on_threads(count, chunk_step, state, arguments, 0) for count, state in enumerate(states, 1)
    )
    assert all(torch.equal(one, y) for y in others) and all(torch.equal(states[0], each) for each in states)


@pytest.mark.parametrize("kind", ["transposed", "a slice", "bfloat16", "inference"])
def test_any_kind_of_state_is_updated(kind):
    arguments = chunk_arguments(length=1)
    first = arguments["initial_states"].bfloat16().float()
    expected = first.clone()
    y = chunk_step(expected, arguments, 0)
    with torch.inference_mode() if kind == "inference" else contextlib.nullcontext():
        others = {"transposed": first.mT.contiguous().mT, "a slice": first.repeat(1, 2, 1, 1)[:, :4]}
        state = (others | {"bfloat16": first.bfloat16(), "inference": first.clone()})[kind]
        assert torch.equal(chunk_step(state, arguments, 0), y)
    assert torch.equal(state, expected.to(state.dtype))


@pytest.mark.parametrize("layout", ["contiguous", "turned", "spaced", "expanded"])
def test_a_step_is_the_same_whatever_the_strides_of_any_one_argument(layout):
    shapes = {"A": (4, 3, 5), "B": (2, 2, 5), "C": (2, 2, 5), "D": (4, 3), "dt_bias": (4, 3)}
    shapes |= dict.fromkeys(["x", "dt", "z"], (2, 4, 3))
    move = {
        "contiguous": torch.Tensor.contiguous,
        "turned": lambda each: each.mT.contiguous().mT,
        "spaced": lambda each: torch.cat([each, each], -1)[..., : each.shape[-1]],
        "expanded": lambda each: each[:1].expand(each.shape),
    }[layout]
    free, first = {name: torch.rand(shape) for name, shape in shapes.items()}, torch.randn(2, 4, 3, 5)
    tied = {
        name: free[name][..., 0].clone()[..., None].expand(shapes[name]) for name in ("dt", "D", "dt_bias")
    }
    tied["A"] = torch.rand(4, 1, 1).expand(4, 3, 5)
    for arguments in (free, free | tied):
        for name in shapes:
            given, state = arguments | {name: move(arguments[name])}, first.clone()
            y = ssm.selective_state_update(state, **given)
            A, B, C, D, bias, x, dt, z = (given[name].double() for name in shapes)
            size, B, C = (
                (dt + bias)[..., None],
                *(each.repeat_interleave(2, 1)[:, :, None] for each in (B, C)),
            )
            h = (size * A).exp() * first + size * x[..., None] * B
            expected = ((h * C).sum(3) + D * x) * torch.nn.functional.silu(z)
            assert_near({"y": y, "state": state}, {"y": expected, "state": h}, 1e-5)


def test_gradients_pass_through_steps():
    def stepped(**given):
        state = given["initial_states"].clone()
        return torch.stack([chunk_step(state, given, t) for t in range(3)], 1), state

    reference.assert_agree(stepped, reference.chunk_scan, chunk_arguments(length=3))

    def convolved(x, initial_states, weight, bias, **_):
        state = initial_states.clone()
        steps = [ssm.causal_conv1d_update(each, state, weight, bias, "silu") for each in x.unbind(2)]
        return torch.stack(steps, 2), state

    reference.assert_agree(convolved, reference.convolution, convolution_arguments(length=5))


def test_autograd_hears_of_a_change_in_place():
    state, weight = torch.ones(2, 19, 5), torch.ones(1, requires_grad=True)
    loss = (state * weight).sum()
    selective_step(state, selective_arguments(), 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("indices", [[4, 0, 2], [-1, 0, -1], [3, -1, 1], [-1, -1, -1]], ids=str)
def test_rows_of_a_pool_of_states(indices):
    scan, weight = selective_arguments(batch=3), torch.randn(19, 4)
    rows = torch.tensor(indices, dtype=torch.int32)
    for name, update in [
        ("state_batch_indices", lambda state, **rows: selective_step(state, scan, 0, **rows)),
        (
            "conv_state_indices",
            lambda state, **rows: ssm.causal_conv1d_update(scan["u"], state, weight, **rows),
        ),
    ]:
        pool = torch.randn(5, 19, 5)
        expected, own = pool.clone(), pool[rows]
        y = update(own)
        y[rows < 0], expected[rows[rows >= 0]] = 0, own[rows >= 0]
        assert torch.equal(update(pool, **{name: rows}), y) and torch.equal(pool, expected)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("width", "kept"), [(4, 4), (4, 3), (2, 6), (1, 0)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_steps_of_the_convolution(engine, dtype, width, kept, channels_last):
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in [(2, 70, 14), (70, width), (70,)])
    state = x.new_zeros(2, kept, 70).mT if channels_last else x.new_zeros(2, 70, kept)
    pieces = [
        ssm.causal_conv1d_update(piece, state, weight, bias, "swish")
        for piece in x.split([1, 2, 1, 8, 1, 1], 2)
    ]
    state_before_last = x[..., 13 - kept : 13].clone()
    assert torch.equal(
        ssm.causal_conv1d_update(x[..., 13], state_before_last, weight, bias, "silu"), pieces[-1][..., 0]
    )
    expected = reference.convolution(x.double(), weight.double(), bias.double(), activation="silu")
    assert_near(torch.cat(pieces, 2), expected, TOLERANCES[dtype])
    assert torch.equal(state, x[..., 14 - kept :])


def test_a_state_that_is_a_ring():
    x, weight, ring = torch.randn(2, 3, 12), torch.randn(3, 4), torch.zeros(2, 3, 5)
    starts, pieces = torch.tensor([0, 13], dtype=torch.int32), []
    for piece in x.split([1, 3, 1, 6, 1], 2):
        pieces.append(ssm.causal_conv1d_update(piece, ring, weight, cache_seqlens=starts))
        starts = starts + piece.shape[2]
    assert_near(torch.cat(pieces, 2), reference.convolution(x, weight), 1e-6)
    for row, end in enumerate(starts.tolist()):
        assert torch.equal(ring[row].roll(-end, 1), x[row, :, -5:])


def test_final_states_can_be_written_over_the_initial_ones():
    arguments = convolution_arguments(length=2)
    y, final = reference.convolution(**arguments)
    state = arguments["initial_states"]
    actual, returned = ssm.causal_conv1d_fn(**arguments, final_states_out=state)
    assert returned is state and torch.equal(state, final)
    assert_near(actual, y, 1e-6)


@pytest.mark.parametrize("kind", UNWRITABLE)
def test_a_state_that_cannot_change_is_named_and_does_not(kind):
    state, x, weight = UNWRITABLE[kind](torch.zeros(2, 6, 3)), torch.ones(2, 6), torch.ones(6, 3)
    with pytest.raises(ValueError, match=f"^state .*{kind}"):
        ssm.selective_state_update(state, x, x, weight, weight[:2], weight[:2])
    with pytest.raises(ValueError, match=f"^conv_state .*{kind}"):
        ssm.causal_conv1d_update(x, state, weight)
    with pytest.raises(ValueError, match=f"^final_states_out .*{kind}"):
        ssm.causal_conv1d_fn(x[..., None], torch.ones(6, 4), return_final_states=True, final_states_out=state)
    assert not state.any()


@pytest.mark.parametrize(("heads", "size"), [(7, 50), (2, 300)])
def test_heads_that_straddle_the_runs_of_a_step(engine, heads, size):
    state, x, (B, C) = torch.randn(1, heads, size, 3), torch.randn(1, heads, size), torch.randn(2, 1, 3)
    dt, A, D = torch.rand(3, heads, 1)
    expected = state * (dt * A).exp()[..., None] + (dt * x)[..., None] * B
    tied = dt.expand_as(x), A[..., None].expand(heads, size, 3)
    y = ssm.selective_state_update(state, x, *tied, B, C, D.expand(heads, size))
    assert_near(state, expected, 1e-5)
    assert_near(y, (expected * C).sum(3) + D * x, 1e-5)
