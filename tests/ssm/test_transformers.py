"""`accelerate` on the state-space models of transformers, against the same models unaccelerated."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from ssm_reference import assert_near
from versions import need_transformers

from mklpack.torch import accelerate, restore
from mklpack.torch._swaps.base import installed_swap
from mklpack.torch._transformers.swaps import MixerSwap

need_transformers()

import transformers  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402

COMMON = {"hidden_size": 24, "num_hidden_layers": 2, "vocab_size": 50, "initializer_range": 0.2}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 20}
ALTERNATING = {"attn_layer_period": 2, "attn_layer_offset": 1}
HEADS = {
    "mamba_n_heads": 4,
    "mamba_d_head": 12,
    "mamba_n_groups": 2,
    "mamba_d_state": 5,
    "mamba_chunk_size": 8,
}
FALCON_H1 = (
    ATTENTION
    | HEADS
    | {"mamba_d_ssm": 48, "ssm_in_multiplier": 0.7, "ssm_multipliers": [0.5, 1.1, 2.0, 1.5, 0.8]}
)
FAMILIES = {
    "mamba": {"state_size": 5, "use_bias": True},
    "mamba with gelu": {"state_size": 5, "hidden_act": "gelu", "use_conv_bias": False, "conv_kernel": 3},
    "falcon_mamba": {"state_size": 5},
    "jamba": ATTENTION | ALTERNATING | {"num_experts": 1, "num_experts_per_tok": 1},
    "zamba": ATTENTION | ALTERNATING | {"num_hidden_layers": 5},
    "mamba2": {
        "num_heads": 4, "head_dim": 12, "n_groups": 2, "state_size": 5, "chunk_size": 8,
        "time_step_limit": (0.01, 0.2),
    },
    "bamba": ATTENTION | HEADS | {"attn_layer_indices": [1]},
    "granitemoehybrid": ATTENTION | HEADS | {
        "layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 20
    },
    "nemotron_h": ATTENTION | {
        "layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 12,
        "n_groups": 2, "ssm_state_size": 5, "chunk_size": 8, "head_dim": 12,
    },
    "zamba2": ATTENTION | {
        "layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4, "mamba_d_state": 5, "chunk_size": 8
    },
    "falcon_h1": FALCON_H1,
    "falcon_h1 with a norm": FALCON_H1 | {"mamba_rms_norm": True},
}  # fmt: skip
BOTH = ["mamba", "mamba2"]

IDS = torch.randint(2, 50, (2, 35), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(35) >= torch.tensor([[0], [6]])).long()


def twins(family, options=None, **settings):
    """A model, and an accelerated copy."""
    config = AutoConfig.for_model(family.split()[0], **COMMON | FAMILIES[family] | (options or {}))
    plain = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in plain.parameters():  # so that none is all ones or zeros
            parameter.add_(0.1 * torch.randn_like(parameter))
    return plain, accelerate(copy.deepcopy(plain), **settings)


def mixers_of(model):
    swaps = [swap for module in model.modules() if isinstance(swap := installed_swap(module), MixerSwap)]
    assert swaps
    return swaps


def assert_engine_ran(model):
    assert [(swap.ran_in, swap.reason) for swap in mixers_of(model)] == [("float32", None)] * len(
        mixers_of(model)
    )


def gradients(model, **inputs):
    model.train()
    model(IDS, labels=IDS, use_cache=False, **inputs).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def generated(model, ids=IDS, **options):
    settings = {
        "max_new_tokens": 5,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    output = model.generate(ids, **settings | options)
    return {"tokens": output.sequences, "logits": torch.stack(output.logits)}


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_padding_generation_and_training(family):
    plain, fast = twins(family)
    with torch.no_grad():
        assert_near(fast(IDS).logits, plain(IDS).logits, 2e-5)
    assert_engine_ran(fast)
    for ids, mask in [(IDS, MASK), (IDS[:1, :1], None), (IDS[:1, :2], None)]:
        assert_near(
            generated(fast, ids, attention_mask=mask), generated(plain, ids, attention_mask=mask), 2e-5
        )
    assert_engine_ran(fast)
    assert_near(gradients(fast, attention_mask=MASK), gradients(plain, attention_mask=MASK), 1e-4)
    assert_engine_ran(fast)
    norms = [each for each in fast.modules() if "RMSNorm" in type(each).__name__ and list(each.parameters())]
    assert all(installed_swap(norm) is not None for norm in norms)


@pytest.mark.parametrize("family", [*BOTH, "zamba"])
@torch.no_grad()
def test_a_prompt_in_pieces_gives_what_it_does_whole(family):
    plain, fast = twins(family)
    cache = transformers.DynamicCache(config=plain.config)
    pieces = [fast(piece, cache=cache, use_cache=True).logits for piece in IDS.split([2, 20, 3, 10], 1)]
    assert_near(torch.cat(pieces, 1), plain(IDS).logits, 2e-5)


@pytest.mark.parametrize("family", BOTH)
@torch.no_grad()
def test_a_cache_passes_between_accelerated_and_plain_models(family):
    plain, fast = twins(family)
    expected = plain(IDS[:, 20:21], cache=plain(IDS[:, :20], use_cache=True).cache).logits
    for first, second in [(plain, fast), (fast, plain)]:
        assert_near(
            second(IDS[:, 20:21], cache=first(IDS[:, :20], use_cache=True).cache).logits, expected, 2e-5
        )


@pytest.mark.parametrize("family", ["jamba", "bamba"])
def test_beam_search_and_a_cache_that_is_rolled_back(family):
    plain, fast = twins(family)
    assert_near(generated(fast, num_beams=2), generated(plain, num_beams=2), 2e-5)
    repeating = IDS[:1, :6].repeat(1, 3)
    drafted = generated(fast, repeating, prompt_lookup_num_tokens=3, max_new_tokens=12)
    assert_near(drafted, generated(plain, repeating, max_new_tokens=12), 2e-5)
    assert_engine_ran(fast)


@pytest.mark.parametrize("family", BOTH)
def test_gradients_through_a_cache_and_through_checkpoints(family):
    plain, fast = twins(family, {"time_step_limit": (0.0, 1e9)} if family == "mamba2" else None)
    expected = gradients(plain)
    cache = transformers.DynamicCache(config=plain.config)
    logits = torch.cat(
        [fast(piece, cache=cache, use_cache=True).logits for piece in IDS.split([30, 1, 4], 1)], 1
    )
    torch.nn.functional.cross_entropy(logits[:, :-1].mT, IDS[:, 1:]).backward()
    assert_near({name: each.grad for name, each in fast.named_parameters()}, expected, 1e-4)
    fast.zero_grad()
    fast.activation_checkpointing_enable()
    assert_near(gradients(fast), expected, 1e-4)


@torch.no_grad()
def test_packed_sequences_stay_apart():
    plain, fast = twins("mamba2")
    seq_idx = (torch.arange(35) >= 9).int()[None]
    apart = torch.cat([plain(IDS[:1, :9]).logits, plain(IDS[:1, 9:]).logits], 1)
    assert_near(fast(IDS[:1], seq_idx=seq_idx, use_cache=False).logits, apart, 2e-5)


@pytest.mark.parametrize("family", BOTH)
@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 3e-3), ("bfloat16", 5e-2), ("int8", 0.15)])
@torch.no_grad()
def test_each_precision_reaches_every_projection(best_engine, family, precision, tolerance):
    sizes = {"hidden_size": 128, "initializer_range": 0.05, "time_step_rank": 64, "head_dim": 64}
    plain, fast = twins(family, sizes, precision=precision)
    assert_near(fast(IDS).logits, plain(IDS).logits, tolerance)
    for mixer in mixers_of(fast):
        projections = [each for each in mixer.module().children() if isinstance(each, torch.nn.Linear)]
        assert {installed_swap(each).ran_in for each in projections} == {precision}


@pytest.mark.parametrize("family", BOTH)
def test_other_dtypes_and_autocast(family):
    plain, fast = twins(family)
    expected = generated(plain, max_new_tokens=1)["logits"]
    for dtype, tolerance in [(torch.float64, 2e-5), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)]:
        converted = accelerate(copy.deepcopy(plain).to(dtype))
        assert_near(generated(converted)["logits"][:1], expected, tolerance)
        assert_engine_ran(converted)
    with torch.autocast("cpu"):
        assert_near(generated(fast)["logits"][:1], expected, 6e-2)
    assert_engine_ran(fast)


@pytest.mark.parametrize("family", BOTH)
def test_a_compiled_model_keeps_the_scan_whole(family):
    plain, fast = twins(family, {"num_hidden_layers": 1})
    graphs = []
    compiled = torch.compile(
        fast.backbone, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert_near(compiled(IDS, use_cache=False)[0], plain.backbone(IDS, use_cache=False)[0], 2e-5)
    assert "mklpack.scan" in graphs[0].code


@torch.no_grad()
def test_other_models_copies_and_restored_ones():
    plain, _ = twins("mamba")
    before = plain(IDS).logits
    fast = accelerate(copy.deepcopy(plain))
    result = fast(IDS).logits
    assert torch.equal(plain(IDS).logits, before)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(twin(IDS).logits, result)
        assert_engine_ran(twin)
    assert torch.equal(restore(fast)(IDS).logits, before)


@torch.no_grad()
def test_an_unknown_version_is_left_alone(monkeypatch):
    plain, _ = twins("mamba")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    with pytest.warns(UserWarning, match=r"MambaMixer\) to PyTorch: its code in transformers 6.0.0 is not"):
        left = accelerate(copy.deepcopy(plain), linear=False)
    assert torch.equal(left(IDS).logits, plain(IDS).logits)


@pytest.mark.parametrize("name", ["mamba_scan_forward", "mamba_selective_scan", "causal_conv1d_fn"])
@torch.no_grad()
def test_code_that_is_patched_before_or_after_is_left_alone(monkeypatch, name):
    plain, fast = twins("mamba", {"num_hidden_layers": 1})
    file = sys.modules[type(plain).__module__]
    original = getattr(file, name)

    def doubled(*args, **kwargs):
        return 2 * original(*args, **kwargs)

    monkeypatch.setattr(file, name, doubled)
    expected = plain(IDS, use_cache=False).logits
    with pytest.warns(UserWarning, match="not a version that mklpack knows"):
        assert_near(fast(IDS, use_cache=False).logits, expected, 2e-5)
    with pytest.warns(UserWarning, match="not a version that mklpack knows"):
        assert_near(accelerate(plain)(IDS, use_cache=False).logits, expected, 2e-5)


def test_transformers_is_never_imported():
    program = (
        "import sys, torch, mklpack.torch as mt;"
        "mt.accelerate(mt.Mamba(8))(torch.ones(1, 2, 8)).sum().backward();"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_hooks_on_a_layer_that_transformers_never_calls_stay_idle():
    plain, fast = twins("mamba")
    for model in (plain, fast):
        model.backbone.layers[0].mixer.dt_proj.register_forward_hook(lambda module, given, result: 2 * result)
    assert_near(fast(IDS).logits, plain(IDS).logits, 2e-5)
    assert_engine_ran(fast)
