"""The functions of `ssm` against float64 loops and finite differences."""

import math
import random

import pytest
import ssm_reference as reference
import torch
from ssm_reference import (
    assert_agree,
    assert_near,
    cast,
    chunk_arguments,
    convolution_arguments,
    is_float,
    linear_arguments,
    results_and_gradients,
    selective_arguments,
)

from mklpack.torch import ssm
from mklpack.torch.ssm._modules import GatedRMSNorm

SELECTIVE = ssm.selective_scan_fn, reference.selective_scan
CHUNKED = ssm.mamba_chunk_scan_combined, reference.chunk_scan
CONVOLUTION = ssm.causal_conv1d_fn, reference.convolution
LINEAR = ssm.linear_scan, reference.linear_scan


def without(arguments, *names):
    return {name: each for name, each in arguments.items() if name not in names}


def packed(*rows):
    """seq_idx, from the lengths of each row's sequences."""
    return torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows]).int()


@pytest.mark.parametrize(
    "sizes", [(2, 19, 37, 5, 1), (1, 1, 1, 1, 1), (1, 150, 33, 16, 1), (2, 18, 64, 17, 3)], ids=str
)
def test_the_selective_scan(engine, sizes):
    assert_agree(*SELECTIVE, selective_arguments(*sizes))


@pytest.mark.parametrize(
    "sizes", [(2, 37, 4, 5, 2, 7), (1, 1, 1, 1, 1, 1), (1, 33, 9, 32, 1, 16), (1, 64, 2, 67, 2, 33)], ids=str
)
def test_the_chunked_scan(engine, sizes):
    assert_agree(*CHUNKED, chunk_arguments(*sizes))


@pytest.mark.parametrize(
    "sizes", [(2, 19, 37, 4), (1, 1, 1, 2), (2, 300, 2, 4), (1, 16, 64, 1), (1, 5, 70, 40)], ids=str
)
def test_the_convolution(engine, sizes):
    assert_agree(*CONVOLUTION, convolution_arguments(*sizes))


@pytest.mark.parametrize("shape", [(2, 37, 19), (3, 65), (1, 1, 1), (2, 32, 3, 100)], ids=str)
def test_the_linear_scan(engine, shape):
    assert_agree(*LINEAR, linear_arguments(*shape))


@pytest.mark.parametrize("norm_before_gate", [False, True])
@pytest.mark.parametrize("group_size", [7, 77])
@pytest.mark.parametrize("gated", [False, True])
def test_the_gated_norm(engine, gated, group_size, norm_before_gate):
    norm = GatedRMSNorm(77, 1e-3, group_size, norm_before_gate)
    z = torch.randn(2, 35, 100)[..., 3:80] if gated else None
    assert_agree(
        lambda x, weight, z: torch.func.functional_call(norm, {"weight": weight}, (x, z)),
        lambda x, weight, z: reference.gated_norm(x, weight, z, group_size, 1e-3, norm_before_gate),
        {"x": torch.randn(2, 35, 77), "weight": torch.randn(77), "z": z},
    )


def test_random_sizes(native):
    draw = random.Random(0).randint
    for _ in range(12):
        batch, length, groups, states = draw(1, 3), draw(2, 70), draw(1, 3), draw(1, 35)
        assert_agree(*SELECTIVE, selective_arguments(batch, groups * draw(2, 40), length, states, groups))
        assert_agree(
            *CHUNKED, chunk_arguments(batch, length, groups * draw(2, 4), draw(1, 35), groups, states)
        )
        assert_agree(*CONVOLUTION, convolution_arguments(batch, draw(1, 70), length, draw(1, 6)))


def test_each_optional_argument_can_be_left_out():
    selective, chunked = selective_arguments(length=5), chunk_arguments(length=5)
    selective["delta"], chunked["dt"] = selective["delta"].abs() + 2, chunked["dt"] + 2
    for pair, arguments, names in [
        (SELECTIVE, selective, ["D", "z", "delta_bias", "delta_softplus", "return_last_state"]),
        (CHUNKED, chunked, ["D", "z", "dt_bias", "dt_softplus", "initial_states", "return_final_states"]),
        (
            CONVOLUTION,
            convolution_arguments(),
            ["bias", "initial_states", "activation", "return_final_states"],
        ),
        (LINEAR, linear_arguments(2, 37, 3), ["initial"]),
    ]:
        for left_out in [*([name] for name in names), names]:
            assert_agree(*pair, without(arguments, *left_out))


@pytest.mark.parametrize("B", [(2, 5, 9), (12, 5), (2, 4, 5, 9)], ids=str)
@pytest.mark.parametrize("C", [(2, 5, 9), (12, 5), (2, 6, 5, 9)], ids=str)
def test_each_form_of_b_and_c(B, C):
    assert_agree(*SELECTIVE, selective_arguments(2, 12, 9, 5) | {"B": torch.randn(B), "C": torch.randn(C)})


def test_limits_on_dt_and_a_skip_weight_for_each_channel(native):
    assert_agree(*CHUNKED, chunk_arguments() | {"dt_limit": (0.05, 0.3), "D": torch.randn(4, 5)})


def test_packed_sequences(native):
    seq_idx = packed([1, 33, 2, 1, 33], [32, 38])
    assert_agree(*CHUNKED, chunk_arguments(length=70) | {"seq_idx": seq_idx})
    seq_idx[0, -3:], seq_idx[1, 50] = -1, 7
    arguments = convolution_arguments(length=70) | {"seq_idx": seq_idx}
    assert_agree(*CONVOLUTION, without(arguments, "return_final_states"))


def test_the_states_of_packed_sequences():
    arguments = without(chunk_arguments(batch=1, length=50), "initial_states")
    options = {"seq_idx": packed([3, 40, 7]), "cu_seqlens": torch.tensor([0, 3, 43, 50])}
    _, last, each = ssm.mamba_chunk_scan_combined(**arguments, **options, return_varlen_states=True)
    assert_near(each[2:], last, 1e-6)
    for state, steps in zip(each, [slice(3), slice(3, 43), slice(43, 50)], strict=True):
        alone = arguments | {name: arguments[name][:, steps] for name in ("x", "z", "dt", "B", "C")}
        assert_near(state, reference.chunk_scan(**cast(alone, torch.float64))[1][0], 1e-5)


@pytest.mark.parametrize("bias", [-18.0, -8.0, 30.0, 1e4], ids="dt near softplus({})".format)
def test_tiny_and_huge_time_steps(native, bias):
    selective, chunked = selective_arguments(1, 9, 40), chunk_arguments(1, 40)
    selective["delta_bias"] += bias
    chunked["dt_bias"] += bias
    # Rates from next to none to huge, so that at each size of step some states remember and some forget.
    selective["A"], chunked["A"] = -torch.logspace(-6, 3, 5).expand(9, 5), -torch.logspace(-6, 3, 4)
    assert_agree(*SELECTIVE, without(selective, "D"))
    assert_agree(*CHUNKED, without(chunked, "D"))


def test_states_that_grow_reach_infinity_and_no_sooner(native):
    arguments = selective_arguments(1, 9, 6) | {"A": torch.rand(9, 5)}
    assert_agree(*SELECTIVE, arguments)
    assert_agree(*CHUNKED, chunk_arguments(1, 6) | {"A": torch.rand(4)})
    assert (
        not ssm.selective_scan_fn(**arguments | {"A": torch.full((9, 5), 1e6)})[0][..., 1:].isfinite().any()
    )


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_value_reaches_only_later_steps_of_its_own_sequence(native, poison):
    seq_idx = packed([20, 17], [37])
    for function, arguments, names, axis in [
        (ssm.selective_scan_fn, selective_arguments(), ["u", "delta", "B", "C", "z"], -1),
        (
            ssm.mamba_chunk_scan_combined,
            chunk_arguments() | {"seq_idx": seq_idx},
            ["x", "dt", "B", "C", "z"],
            1,
        ),
        (ssm.causal_conv1d_fn, convolution_arguments(), ["x"], -1),
    ]:
        clean = function(**arguments)[0].movedim(axis, 1)
        for name in names:
            spoilt = arguments[name].clone()
            spoilt.movedim(axis, 1)[0, 18] = poison
            y = function(**arguments | {name: spoilt})[0].movedim(axis, 1)
            assert torch.equal(y[0, :18], clean[0, :18]) and torch.equal(y[1], clean[1])
            assert poison == math.inf or y[0, 18].isnan().all()
            assert "seq_idx" not in arguments or torch.equal(y[0, 20:], clean[0, 20:])


def test_a_rate_that_is_nan_shows(native):
    arguments = selective_arguments()
    arguments["A"][3, 1] = math.nan
    spoilt = ssm.selective_scan_fn(**arguments)[0].isnan()
    assert spoilt[:, 3].all() and spoilt.sum() == spoilt[:, 3].sum()


def test_a_hundred_thousand_steps():
    """With rates that are the same in a head the two scans are one function, which NumPy computes here."""
    length = 100_000
    x, B, C = torch.randn(1, length, 3, 1), torch.randn(1, length, 1, 2), torch.randn(1, length, 1, 2)
    dt, A = 0.02 * torch.rand(1, length, 3), torch.tensor([-1e-3, -0.1, -10.0])
    decays, inputs = (
        (dt.double() * A).exp()[0, :, :, None].numpy(),
        (dt[..., None].double() * x * B)[0].numpy(),
    )
    for t in range(1, length):
        inputs[t] += decays[t] * inputs[t - 1]
    states = torch.from_numpy(inputs)
    expected = (states * C[0]).sum(2)

    def chunked(x, dt, A, B, C):
        return ssm.mamba_chunk_scan_combined(x, dt, A, B, C, 256)[0, ..., 0]

    def selective(x, dt, A, B, C):
        return ssm.selective_scan_fn(
            x[..., 0].mT, dt.mT, A[:, None].expand(3, 2), B[:, :, 0].mT, C[:, :, 0].mT
        )[0].T

    arguments = {"x": x, "dt": dt, "A": A, "B": B, "C": C}
    exact = results_and_gradients(chunked, arguments, torch.float64)
    assert_near(exact["result 0"], expected, 1e-11)
    assert_near(results_and_gradients(selective, arguments, torch.float64), exact, 1e-10)
    assert_near(results_and_gradients(chunked, arguments), exact, 1e-4)
    assert_near(results_and_gradients(selective, arguments), exact, 1e-4)
    a = torch.from_numpy(decays).expand(-1, -1, 2)[None]
    assert_near(ssm.linear_scan(a, dt[..., None].double() * x * B)[0], states, 1e-11)


def small_calls():
    return [
        (ssm.selective_scan_fn, selective_arguments(1, 3, 34, 2)),
        (ssm.mamba_chunk_scan_combined, chunk_arguments(1, 34, 2, 2, 1, 2)),
        (ssm.causal_conv1d_fn, convolution_arguments(1, 3, 34)),
        (ssm.linear_scan, linear_arguments(1, 34, 2)),
    ]


@pytest.mark.parametrize("which", range(4))
def test_gradients_against_finite_differences(which):
    function, arguments = small_calls()[which]
    leaves = {name: each.double().requires_grad_() for name, each in arguments.items() if is_float(each)}

    def call(*tensors):
        return function(**arguments | dict(zip(leaves, tensors, strict=True)))

    tensors = tuple(leaves.values())
    assert torch.autograd.gradcheck(call, tensors)
    assert torch.autograd.gradcheck(
        call, tensors, fast_mode=True, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(call, tensors, fast_mode=True)


def large_calls():
    return [
        (ssm.selective_scan_fn, selective_arguments(1, 300, 200, 9)),
        (ssm.selective_scan_fn, selective_arguments(3, 40, 300, 16)),
        (ssm.mamba_chunk_scan_combined, chunk_arguments(1, 150, 10, 40, 1, 17)),
        (ssm.causal_conv1d_fn, convolution_arguments(2, 300, 200)),
        (ssm.linear_scan, linear_arguments(1, 500, 300)),
    ]


def test_the_same_bits_on_any_number_of_threads(on_threads):
    for function, arguments in large_calls():
        one, *others = (on_threads(count, results_and_gradients, function, arguments) for count in (1, 2, 3))
        for other in others:
            assert_near(other, one, 0)


def backwards_in_memory(tensor):
    axes = list(range(tensor.dim()))[::-1]
    return tensor.permute(axes).contiguous().permute(axes)


LAYOUTS = {
    "last two axes swapped": lambda tensor: tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor,
    "all axes reversed": backwards_in_memory,
    "every other value": lambda tensor: torch.stack([tensor, tensor * math.nan], -1)[..., 0],
    "negated view": lambda tensor: torch.complex(tensor, -tensor).conj().imag,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_give_the_same_bits(native, layout):
    for function, arguments in [*small_calls(), (ssm.selective_scan_fn, selective_arguments(2, 35, 50, 17))]:
        moved = {name: LAYOUTS[layout](each) if is_float(each) else each for name, each in arguments.items()}
        assert_near(results_and_gradients(function, moved), results_and_gradients(function, arguments), 0)


def test_outputs_are_contiguous_where_inputs_are():
    assert all(
        torch.as_tensor(function(**arguments)[0]).is_contiguous() for function, arguments in small_calls()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_computed_in_float32(dtype):
    for function, arguments in small_calls():
        half = cast(arguments, dtype)
        actual, wide = results_and_gradients(function, half), function(**cast(half, torch.float32))
        assert torch.equal(actual["result 0"], (wide[0] if isinstance(wide, tuple) else wide).to(dtype))
        assert all(each.dtype == dtype for name, each in actual.items() if name.startswith("gradient"))


def test_autocast_changes_nothing():
    for function, arguments in small_calls():
        expected = results_and_gradients(function, arguments)
        with torch.autocast("cpu"):
            assert_near(results_and_gradients(function, arguments), expected, 0)


@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0), (0, 1)])
def test_nothing_to_scan(batch, length):
    for function, arguments in [
        (ssm.selective_scan_fn, selective_arguments(batch, 3, length)),
        (ssm.mamba_chunk_scan_combined, chunk_arguments(batch, length)),
        (ssm.causal_conv1d_fn, convolution_arguments(batch, 3, length)),
        (ssm.linear_scan, linear_arguments(batch, length, 3)),
    ]:
        found = results_and_gradients(function, arguments)
        assert found.pop("result 0").numel() == 0
        if "initial_states" in arguments:
            assert torch.equal(found.pop("result 1"), arguments["initial_states"])
            assert found.pop("gradient of initial_states").all()
        assert not any(each.any() for each in found.values())
