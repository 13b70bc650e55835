"""PEFT's adapters are merged on the way, and the target computes what PEFT's model does."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.integrations.finegrained_fp8 import FP8Linear

import backendmap as bm
from backendmap.integrations.peft.classes import TUNERS
from tests.integrations.test_peft import TUNER_OPTIONS
from tests.support import adapted, handwritten, models
from tests.support.habits import llama
from tests.support.mixtures import mixture
from tests.support.ranks import on_ranks
from tests.support.transfers import laid_out, other

THOROUGH = pytest.mark.thorough
IDS = torch.arange(8).view(2, 4)


def adapt(model, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, copy.deepcopy(config))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += 0.05 * torch.randn(parameter.shape).to(parameter)
    return model.eval()


def assert_merges(plain, config, old, new):
    reference = adapt(copy.deepcopy(plain), config)
    source = laid_out(copy.deepcopy(reference), old, example_inputs={"input_ids": IDS})
    target = laid_out(other(plain), new).eval()
    before, ids = bm.full_state_dict(source), IDS.to(bm.device())
    bm.transfer(source, target, merge_adapters=True)
    with torch.no_grad():
        found, expected = (getattr(out := m(ids), "logits", out) for m in (target, reference))
    assert_close(found, expected)
    assert_close(bm.full_state_dict(source), before, rtol=0, atol=0)


CONFIGS = {
    "copies": {"target_modules": "all-linear", "modules_to_save": ["lm_head"]},
    "dora": {"target_modules": ["q_proj", "o_proj", "embed_tokens"], "use_dora": True},
    "experts": {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    "tokens": {"target_modules": ["v_proj"], "trainable_token_indices": [1, 5]},
}


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("dp2", "tp2"),
        *(pytest.param(x, "plain", marks=THOROUGH) for x in ("tp2", "pp2", "dp2-ep2")),
    ],
)
def test_lora_and_what_comes_with_it(name, old, new):
    config = peft.LoraConfig(r=2, **CONFIGS[name])
    assert_merges(mixture(), config, old, new)


@THOROUGH
@on_ranks("bmt", 3)
@pytest.mark.parametrize("name", ["copies", "dora"])
def test_on_bmtrain(name):
    plain, config = mixture(), peft.LoraConfig(r=2, **CONFIGS[name])
    assert_merges(plain, config, "dp3", "plain")


@THOROUGH
@on_ranks("hf", 2)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_transposed_weight_and_tied_tokens():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], trainable_token_indices=[1, 5])
    assert_merges(models.transformer("gpt2").double(), config, "dp2", "tp2")


@THOROUGH
@on_ranks("hf", 2)
@pytest.mark.parametrize("tuner", sorted(TUNERS - {"mixed"}))
def test_each_known_tuner_is_merged(tuner):
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[tuner.upper()]
    rank = {"r": 2} if "r" in cls.__dataclass_fields__ and tuner != "adalora" else {}
    config = cls(**{"target_modules": ["qkv", "out"], **rank, **TUNER_OPTIONS.get(tuner, {})})
    plain = handwritten.model("grouped")
    reference, target = adapt(copy.deepcopy(plain), config), other(plain)
    source = laid_out(copy.deepcopy(reference), "dp2")
    bm.transfer(source, target, merge_adapters=True)
    assert_close(target.state_dict(), reference.merge_and_unload().state_dict())


def test_the_active_adapters_count_and_a_merged_one_counts_once():
    plain = mixture()
    source = adapt(copy.deepcopy(plain), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    source.add_adapter("b", peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))

    def check():
        bm.transfer(source, target := other(plain), merge_adapters=True)
        assert_close(target(IDS).logits, source(IDS).logits)

    check()
    with source.disable_adapter():
        check()
    source.base_model.set_adapter(["default", "b"])
    check()
    source.merge_adapter()
    check()


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.LoraConfig("CAUSAL_LM", target_modules=["o_proj"], alora_invocation_tokens=[1]),
    ],
)
def test_what_has_no_merged_form_is_refused_before_a_change(config):
    source, target = adapt(mixture(), config), other(mixture())
    with pytest.raises(NotImplementedError, match="cannot be merged"):
        bm.transfer(source, target, merge_adapters=True)
    assert_close(target.state_dict(), other(mixture()).state_dict(), rtol=0, atol=0)


def test_without_a_merge_the_scales_must_agree():
    source, same, scaled = (
        adapt(model, peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj"]))
        for model, alpha in ((mixture(), 4), (other(mixture()), 4), (mixture(), 8))
    )
    with pytest.raises(ValueError, match="same alpha"):
        bm.transfer(source, scaled)
    with pytest.raises(KeyError, match="merge_adapters=True"):
        bm.transfer(source, mixture())
    bm.transfer(source, same)
    assert same(IDS).logits.equal(source(IDS).logits)


def lora(model, **options):
    return adapt(model, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options))


@pytest.mark.parametrize("side", [0, 1])
def test_an_adapter_that_one_model_has_merged_is_refused(side):
    pair = lora(llama()), lora(llama())
    pair[side].merge_adapter()
    with pytest.raises(ValueError, match=r"q_proj\.default has the scale.*\(merged\)"):
        bm.transfer(*pair)


def test_without_strict_an_adapter_is_skipped_but_no_weight_that_it_wraps():
    source, target = lora(llama()), lora(other(llama()))
    source.add_adapter("ref", peft.LoraConfig(target_modules=["q_proj"]))
    bm.transfer(source, target, strict=False)
    assert target(IDS).logits.equal(source(IDS).logits)
    with pytest.raises(KeyError, match="merge_adapters=True"):
        bm.transfer(source.get_base_model(), llama(), strict=False)
    with pytest.raises(KeyError, match="a source with the same ones"):
        bm.transfer(llama(), target.get_base_model(), strict=False)


@pytest.mark.parametrize("use_dora", [False, True])
def test_autocast_does_not_round_a_merge(use_dora):
    source, target = lora(llama().float(), use_dora=use_dora), other(llama().float())
    with torch.autocast("cpu"):
        bm.transfer(source, target, merge_adapters=True)
    assert_close(target.state_dict(), source.merge_and_unload().state_dict())


def test_tied_factors_keep_the_weights_tied():
    source = lora(llama(), target_modules=["embed_tokens"], ensure_weight_tying=True)
    bm.transfer(source, target := other(llama()), merge_adapters=True)
    assert_close(target(IDS).logits, source(IDS).logits)


def test_a_model_that_was_compiled_first_keeps_the_keys_of_its_files():
    found = dict(bm.iter_state_dict(lora(torch.compile(mixture(), backend="eager"))))
    assert "model.layers.1.block_sparse_moe.experts.4.w3.weight" in found


def test_the_adapters_of_both_libraries_are_merged():
    head = adapted.stirred(adapted.add_lora(nn.Linear(2, 3)))
    source = nn.ModuleList([lora(llama()), head])
    bm.transfer(source, target := nn.ModuleList([llama(), nn.Linear(2, 3)]), merge_adapters=True)
    assert_close(target[0](IDS).logits, source[0](IDS).logits)
    assert_close(target[1](torch.ones(2)), head(torch.ones(2)))


def test_float8_codes_are_never_taken_for_values():
    codes = nn.Sequential(FP8Linear(4, 4, block_size=(2, 2)))
    values = nn.Sequential(nn.Linear(4, 4, bias=False))
    for pair in ((codes, values), (values, codes)):
        with pytest.raises(TypeError, match="float8_e4m3fn codes with scales"):
            bm.transfer(*pair, strict=False)
    found = dict(bm.iter_state_dict(codes, dtype=torch.bfloat16))
    assert [each.dtype for each in found.values()] == [torch.float8_e4m3fn, torch.float32]
    with pytest.raises(NotImplementedError, match="no adapter can be merged"):
        bm.iter_state_dict(peft.get_peft_model(codes, peft.LoraConfig(target_modules=["0"])))
