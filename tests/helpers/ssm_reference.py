"""State-space layers as plain float64 loops, and tools to compare with them."""

import math

import torch
from torch.nn import functional as F


def recurrence(x, dt, A, B, C, initial=None, seq_idx=None):
    """x, dt: (N, T, D). A: (D, S). B, C: (N, T, D, S). Returns y and the last state."""
    h = x.new_zeros(len(x), *A.shape) if initial is None else initial
    ys = []
    for t, (x_t, dt_t, B_t, C_t) in enumerate(zip(*(each.unbind(1) for each in (x, dt, B, C)), strict=True)):
        if seq_idx is not None and t:
            h = h * (seq_idx[:, t] == seq_idx[:, t - 1]).view(-1, 1, 1)
        h = torch.exp(dt_t[..., None] * A) * h + (dt_t * x_t)[..., None] * B_t
        ys.append((h * C_t).sum(-1))
    return torch.stack(ys, 1), h


def softplus(x):
    return torch.logaddexp(x, torch.zeros_like(x))


def selective_scan(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False
):
    batch, dim, length = u.shape

    def spread(side):
        if side.dim() == 2:
            return side.expand(batch, length, *side.shape)
        side = side[:, None] if side.dim() == 3 else side
        return side.repeat_interleave(dim // side.shape[1], 1).permute(0, 3, 1, 2)

    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = softplus(delta) if delta_softplus else delta
    y, h = recurrence(u.mT, delta.mT, A, spread(B), spread(C))
    y = y.mT if D is None else y.mT + D[:, None] * u
    y = y if z is None else y * F.silu(z)
    return (y, h) if return_last_state else y


def chunk_scan(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None,
    dt_softplus=False, dt_limit=(0.0, math.inf), return_final_states=False,
):  # fmt: skip
    heads, size = x.shape[2:]
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit).repeat_interleave(size, 2)
    rates = A.repeat_interleave(size)[:, None].expand(-1, B.shape[3])
    B, C = (side.repeat_interleave(heads * size // side.shape[2], 2) for side in (B, C))
    initial = None if initial_states is None else initial_states.flatten(1, 2)
    y, h = recurrence(x.flatten(2), dt, rates, B, C, initial, seq_idx)
    y = y.view(x.shape) if D is None else y.view(x.shape) + D.view(heads, -1) * x
    y = y if z is None else y * F.silu(z)
    return (y, h.unflatten(1, (heads, size))) if return_final_states else y


def convolution(
    x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, activation=None
):
    dim, width = weight.shape
    padded = F.pad(x, (width - 1, 0)) if initial_states is None else torch.cat([initial_states, x], 2)
    if seq_idx is None:
        y = F.conv1d(padded, weight[:, None], bias, groups=dim)
    else:
        numbers = torch.cat([seq_idx[:, :1].expand(-1, width - 1), seq_idx], 1).unfold(1, width, 1)
        y = (padded.unfold(2, width, 1) * (numbers == seq_idx[..., None])[:, None] * weight[:, None]).sum(3)
        y = (y if bias is None else y + bias[:, None]) * (seq_idx >= 0)[:, None]
    y = F.silu(y) if activation else y
    return (y, padded[..., x.shape[2] :]) if return_final_states else y


def linear_scan(a, b, initial=None):
    states = [torch.zeros_like(b[:, 0]) if initial is None else initial]
    for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=True):
        states.append(a_t * states[-1] + b_t)
    return torch.stack(states[1:], 1)


def gated_norm(x, weight, z, group_size, eps, norm_before_gate):
    gate = 1 if z is None else F.silu(z)
    groups = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size))
    y = F.rms_norm(groups, (group_size,), eps=eps).flatten(-2) * weight
    return y * gate if norm_before_gate else y


def selective_arguments(batch=2, dim=19, length=37, states=5, groups=1):
    sides = {name: torch.randn(batch, groups, states, length) for name in "BC"}
    signals = {name: torch.randn(batch, dim, length) for name in ("u", "delta", "z")}
    parameters = {
        "A": -3 * torch.rand(dim, states),
        "D": torch.randn(dim),
        "delta_bias": torch.randn(dim) - 2,
    }
    return {**signals, **sides, **parameters, "delta_softplus": True, "return_last_state": True}


def chunk_arguments(batch=2, length=37, heads=4, size=5, groups=2, states=7):
    sides = {name: torch.randn(batch, length, groups, states) for name in "BC"}
    signals = {name: torch.randn(batch, length, heads, size) for name in "xz"}
    signals |= {
        "dt": torch.randn(batch, length, heads),
        "initial_states": torch.randn(batch, heads, size, states),
    }
    parameters = {"A": -3 * torch.rand(heads), "D": torch.randn(heads), "dt_bias": torch.randn(heads) - 2}
    return {
        **signals,
        **sides,
        **parameters,
        "chunk_size": 64,
        "dt_softplus": True,
        "return_final_states": True,
    }


def convolution_arguments(batch=2, dim=19, length=37, width=4):
    tensors = {"x": torch.randn(batch, dim, length), "initial_states": torch.randn(batch, dim, width - 1)}
    tensors |= {"weight": torch.randn(dim, width), "bias": torch.randn(dim)}
    return {**tensors, "activation": "silu", "return_final_states": True}


def linear_arguments(*shape):
    return {"a": torch.rand(shape), "b": torch.randn(shape), "initial": torch.randn(shape[0], *shape[2:])}


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def cast(arguments, dtype):
    return {name: each.to(dtype) if is_float(each) else each for name, each in arguments.items()}


def results_and_gradients(function, arguments, dtype=None):
    """By name: the results, and the gradient of each float argument under a fixed loss."""
    arguments = cast(arguments, dtype) if dtype else arguments
    leaves = {name: each.detach().requires_grad_() for name, each in arguments.items() if is_float(each)}
    results = function(**{**arguments, **leaves})
    results = [results] if isinstance(results, torch.Tensor) else results
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(each.shape, generator=generator).to(each.dtype) for each in results]
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream, materialize_grads=True)
    named = {f"result {place}": each.detach() for place, each in enumerate(results)}
    return named | {f"gradient of {name}": each for name, each in zip(leaves, gradients, strict=True)}


TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12}
# Ways to make a state that cannot change in place, by a word of the error.
UNWRITABLE = {
    "expanded": lambda state: state[:1].expand_as(state),
    "leaf": lambda state: state.clone().requires_grad_(),
    "inference": torch.inference_mode()(torch.clone),
}


def assert_near(actual, expected, tolerance, name=""):
    """No error is more than `tolerance` times the largest expected value. Dicts are compared name by name."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_near(actual[key], expected[key], tolerance, key)
        return
    assert actual.shape == expected.shape, name
    if expected.numel():
        error, size = (actual.double() - expected).abs().max().item(), expected.abs().max().item()
        assert error <= tolerance * size, f"{name} is off by {error:.3g} in {size:.3g}"


def assert_agree(function, reference, arguments):
    """In both dtypes, forward and backward."""
    expected = results_and_gradients(reference, arguments, torch.float64)
    for dtype, tolerance in TOLERANCES.items():
        actual = results_and_gradients(function, arguments, dtype)
        assert {each.dtype for each in actual.values()} == {dtype}
        assert_near(actual, expected, tolerance)
