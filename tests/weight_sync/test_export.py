"""`iter_state_dict` gives what transformers writes for the plain model."""

import copy
import tempfile

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import backendmap as bm
from tests.support import adapted, models
from tests.support.habits import llama
from tests.support.mixtures import mixture
from tests.support.ranks import on_ranks
from tests.support.transfers import laid_out


def saved(plain, **options):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        # transformers writes only on rank 0.
        patch.setattr(torch.distributed, "is_initialized", lambda: False)
        plain.save_pretrained(folder, **options)
        return {k: v.clone() for k, v in load_file(f"{folder}/model.safetensors").items()}


def assert_streams(model, expected, **options):
    found = list(bm.iter_state_dict(model, **options))
    assert sorted(name for name, _ in found) == sorted(expected)
    assert all(tensor.is_contiguous() and tensor.device == bm.device() for _, tensor in found)
    assert_close(dict(found), expected, check_device=False, rtol=0, atol=0)


@on_ranks("hf", 4)
@pytest.mark.parametrize(
    "layout", ["dp2-tp2-ep2", pytest.param("pp2-dp2", marks=pytest.mark.thorough)]
)
def test_experts_come_apart_under_the_keys_of_the_files(layout):
    plain = mixture(tie_word_embeddings=True)
    model = laid_out(copy.deepcopy(plain), layout)
    assert "model.layers.1.block_sparse_moe.experts.4.w3.weight" in saved(plain)
    assert_streams(model, saved(plain), bucket_size=5000)
    expected = saved(plain.bfloat16(), save_original_format=False)
    assert_streams(model, expected, dtype=torch.bfloat16, original_format=False)


@on_ranks("bmt", 3)
def test_another_model_gives_its_state_dict_and_copies():
    model = bm.convert(models.net(), to="bmt")
    for _, tensor in bm.iter_state_dict(model):
        tensor.zero_()
    assert_streams(model, dict(models.net().state_dict()))


@on_ranks("hf", 3)
def test_a_rank_that_leaves_early_ends_in_an_error_on_all():
    model = laid_out(models.net(), "dp3")
    tensors = bm.iter_state_dict(model, bucket_size=1)
    next(tensors)
    with pytest.raises(ValueError, match="while rank"):
        bm.full_state_dict(model) if bm.rank() == 1 else next(tensors)


@on_ranks("hf", 3)
def test_a_lora_is_merged():
    plain = llama()
    model = adapted.stirred(adapted.add_lora(laid_out(copy.deepcopy(plain), "dp3"), "all-linear"))
    engine = llama()
    engine.load_state_dict(dict(bm.iter_state_dict(model)), strict=False)
    adapted.follow(model, plain)
    assert_close(engine(models.batch(0)).logits, plain(models.batch(0)).logits)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_merge_that_unties_the_head_gives_both_and_warns():
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), config)
    with pytest.warns(UserWarning, match="tie_word_embeddings=False"):
        found = dict(bm.iter_state_dict(model))
    assert found.keys() == llama().state_dict().keys()
    assert found["model.embed_tokens.weight"].equal(llama().lm_head.weight)
    assert_close(found["lm_head.weight"], model.merge_and_unload().lm_head.weight)


def test_bad_arguments_raise_at_the_call():
    with pytest.raises(TypeError, match=r"such as torch\.bfloat16"):
        bm.iter_state_dict(models.net(), dtype="bf16")
    with pytest.raises(ValueError, match="meta device"):
        bm.iter_state_dict(models.net().to("meta"))
