"""`Mamba` and `Mamba2`, against transformers' mixers, which load the same checkpoints, and against loops."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import ssm_reference as reference
import torch
from ssm_reference import UNWRITABLE, assert_near
from torch.nn import functional as F
from versions import need_transformers

from mklpack.torch import Mamba, Mamba2, accelerate

SMALL = {"d_state": 5, "headdim": 4}
OPTIONS = [
    {},
    {"ngroups": 2, "norm_before_gate": True, "D_has_hdim": True, "bias": True, "dt_limit": (0.02, 0.05)},
    {"rmsnorm": False, "d_ssm": 8, "conv_bias": False, "d_conv": 2},
]


def modules():
    return [Mamba(12, 5, layer_idx=0), *(Mamba2(12, **SMALL, **options, layer_idx=0) for options in OPTIONS)]


def inference_params():
    return SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})


def result_and_gradients(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    y.square().sum().backward()
    return {"y": y, "dx": x.grad} | {name: each.grad for name, each in module.named_parameters()}


def test_they_load_checkpoints_and_agree_with_transformers():
    need_transformers()
    from transformers import Mamba2Config, MambaConfig
    from transformers.models.mamba.modeling_mamba import MambaMixer
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

    first = MambaMixer(MambaConfig(hidden_size=12, state_size=5, use_bias=True), 0)
    config = Mamba2Config(hidden_size=12, state_size=5, num_heads=6, head_dim=4, n_groups=2, chunk_size=8)
    x = torch.randn(2, 35, 12)
    for theirs, ours in [
        (first, Mamba(12, 5, bias=True)),
        (Mamba2Mixer(config, 0), Mamba2(12, **SMALL, ngroups=2)),
    ]:
        ours.load_state_dict(theirs.state_dict())
        assert_near(result_and_gradients(ours, x), result_and_gradients(theirs, x), 5e-5)


@pytest.mark.parametrize("options", OPTIONS)
@torch.no_grad()
def test_the_options_of_mamba2(options):
    m = Mamba2(12, **SMALL, **options, dtype=torch.float64)
    for parameter in m.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    u, side, rest = torch.randn(2, 9, 12).double(), m.ngroups * 5, 24 - m.d_ssm
    mlp_gate, mlp_input, z, signal, dt = m.in_proj(u).split(
        [rest, rest, m.d_ssm, m.d_ssm + 2 * side, m.nheads], 2
    )
    x, B, C = F.silu(m.conv1d(signal.mT)[..., :9]).mT.split([m.d_ssm, side, side], 2)
    B, C = B.unflatten(2, (-1, 5)), C.unflatten(2, (-1, 5))
    settings = {"D": m.D, "dt_bias": m.dt_bias, "dt_softplus": True, "dt_limit": m.dt_limit}
    y = reference.chunk_scan(x.unflatten(2, (-1, 4)), dt, -m.A_log.exp(), B, C, 1, **settings).flatten(2)
    if m.rmsnorm:
        y = reference.gated_norm(y, m.norm.weight, z, m.d_ssm // m.ngroups, 1e-5, m.norm_before_gate)
    else:
        y = y * F.silu(z)
    expected = m.out_proj(torch.cat([F.silu(mlp_gate) * mlp_input, y], 2))
    assert_near(m(u), expected, 1e-12)
    assert_near(m(u.flatten(0, 1), seqlen=9), expected.flatten(0, 1), 1e-12)


@pytest.mark.parametrize("which", range(4))
@torch.no_grad()
def test_a_prompt_and_then_steps_give_what_one_call_does(which):
    module, x, params = modules()[which], torch.randn(2, 40, 12), inference_params()
    for lengths in ([35, 1, 1, 3], [1, 1, 38]):  # the second time, the states that are there must not count
        params.seqlen_offset, pieces = 0, []
        for piece in x.split(lengths, 1):
            pieces.append(module(piece, inference_params=params))
            params.seqlen_offset += piece.shape[1]
        assert_near(torch.cat(pieces, 1), module(x), 1e-5)
    states = module.allocate_inference_cache(2, 40)
    steps = [module.step(step, *states) for step in x.split(1, 1)]
    assert steps[-1][1] is states[0] and steps[-1][2] is states[1]
    assert_near(torch.cat([y for y, _, _ in steps], 1), module(x), 1e-5)
    assert_near(dict(enumerate(states)), dict(enumerate(params.key_value_memory_dict[0])), 1e-5)


@torch.no_grad()
def test_a_prompt_of_packed_sequences_leaves_each_its_states():
    module, x, params = modules()[2], torch.randn(1, 12, 12), inference_params()
    packing = {"seq_idx": (torch.arange(12) >= 2).int()[None], "cu_seqlens": torch.tensor([0, 2, 12])}
    y, after = module(x, **packing, inference_params=params), torch.randn(2, 1, 12)
    params.seqlen_offset = 12
    steps = module(after, inference_params=params)
    for row, own in enumerate([slice(2), slice(2, 12)]):
        alone = module(torch.cat([x[:, own], after[row, None]], 1))
        assert_near(torch.cat([y[:, own], steps[row, None]], 1), alone, 1e-5)


def test_the_first_weights():
    first, second = Mamba(64, dt_min=0.01, dt_max=0.02), Mamba2(64, headdim=2, dt_min=0.01, dt_max=0.02)
    for dt in (F.softplus(first.dt_proj.bias), F.softplus(second.dt_bias)):
        assert 0.00999 < dt.min() < 0.011 and 0.019 < dt.max() < 0.02001
    assert_near(first.A_log.exp(), torch.arange(1.0, 17).expand(128, 16), 1e-6)
    assert 1 <= second.A_log.exp().min() < second.A_log.exp().max() <= 16
    assert (Mamba(64, dt_init="constant", dt_scale=3).dt_proj.weight == 1.5).all()
    assert all(
        each._no_weight_decay for each in (first.A_log, first.D, second.A_log, second.D, second.dt_bias)
    )
    assert (
        Mamba2(64, device="meta").A_log.is_meta
        and Mamba(64, dtype=torch.bfloat16).A_log.dtype == torch.float32
    )


@pytest.mark.parametrize("which", range(2))
def test_half_precision_autocast_and_accelerate(which):
    module, x = modules()[which], torch.randn(2, 9, 12)
    expected = result_and_gradients(copy.deepcopy(module), x)
    assert_near(result_and_gradients(accelerate(copy.deepcopy(module)), x), expected, 1e-5)
    with torch.autocast("cpu"):
        assert_near(module(x), expected["y"], 5e-2)
    half = module.half()
    assert_near(half(x.half()), expected["y"], 1e-2)
    assert_near(
        half.step(x[:, :1].half(), *half.allocate_inference_cache(2, 1))[0], expected["y"][:, :1], 1e-2
    )


@pytest.mark.parametrize(
    ("make", "options", "name"),
    [
        (Mamba, {"d_state": 0}, "d_state"),
        (Mamba, {"dt_rank": "big"}, "dt_rank"),
        (Mamba, {"dt_init": "zeros"}, "dt_init"),
        (Mamba, {"dt_min": 0}, "dt_min"),
        (Mamba2, {"headdim": 5}, "headdim"),
        (Mamba2, {"ngroups": 3}, "ngroups"),
        (Mamba2, {"d_ssm": 256}, "d_ssm"),
        (Mamba2, {"dt_limit": (1, 0)}, "dt_limit"),
        (Mamba2, {"A_init_range": (0, 1)}, "A_init_range"),
        (Mamba2, {"process_group": object()}, "process_group"),
    ],
)
def test_a_bad_option_is_named(make, options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        make(64, **options)


@pytest.mark.parametrize("which", range(2))
def test_a_bad_step_changes_no_state(which):
    module = modules()[which]
    x, (conv_state, ssm_state) = torch.randn(2, 1, 12), module.allocate_inference_cache(2, 1)
    for name, arguments in [
        ("hidden_states", (x[..., :5], conv_state, ssm_state)),
        ("hidden_states", (x.double(), conv_state, ssm_state)),
        ("conv_state", (x, conv_state[:1], ssm_state)),
        ("ssm_state", (x, conv_state, ssm_state[..., :2])),
        ("ssm_state", (x, conv_state, ssm_state.long())),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            module.step(*arguments)
    assert not conv_state.any() and not ssm_state.any()
    with pytest.raises(ValueError, match="layer_idx"):
        Mamba(12)(x, inference_params())


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("name", ["conv_state", "ssm_state"])
@pytest.mark.parametrize("kind", UNWRITABLE)
def test_a_state_that_cannot_change_is_named_before_the_other_does(which, name, kind):
    module = modules()[which]
    states = dict(zip(["conv_state", "ssm_state"], module.allocate_inference_cache(2, 1), strict=True))
    states[name] = UNWRITABLE[kind](states[name])
    with pytest.raises(ValueError, match=f"^{name} .*{kind}"):
        module.step(torch.randn(2, 1, 12), **states)
    assert not any(state.any() for state in states.values())


@pytest.mark.parametrize("which", [0, 1])
def test_a_new_sequence_drops_the_graph_of_the_last(which):
    module, params, x = modules()[which], inference_params(), torch.randn(2, 5, 12)
    (expected,) = torch.autograd.grad(module(x).sum(), module.A_log)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(module(x, inference_params=params).sum(), module.A_log)
        assert_near(gradient, expected, 1e-5)


def test_sizes_may_be_numpys_integers():
    module = Mamba2(*np.array([12, 5, 4]), headdim=np.int32(4), ngroups=np.int64(2), d_ssm=np.int64(16))
    x = torch.randn(2, 5, 12)
    assert torch.equal(module(x.flatten(0, 1), seqlen=np.int64(5)), module(x).flatten(0, 1))
    assert Mamba(np.int64(12), dt_rank=np.int64(3))(x).shape == x.shape
