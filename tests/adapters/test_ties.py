"""Adapters on weights that are tied, also among more than two layers."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from tests.adapters import with_peft
from tests.adapters.with_peft import CASES, LINEARS, TOKENS, assert_same_logits, llama
from tests.support import adapted

LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "BertForMaskedLM": {**LAYERS, "intermediate_size": 9},
    "T5ForConditionalGeneration": {**LAYERS, "d_kv": 4, "d_ff": 9},
    "BartForConditionalGeneration": {**LAYERS, "decoder_layers": 1, "decoder_attention_heads": 2},
}
BERT, T5, BART = CONFIGS


def build(name):
    cls = getattr(transformers, name)
    return with_peft.stirred(cls, cls.config_class(vocab_size=53, hidden_size=8, **CONFIGS[name]))


@torch.no_grad()
def logits(model):
    ids = torch.tensor([TOKENS], device=bm.device())
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **decoder).logits


@pytest.mark.parametrize(
    ("name", "target", "copied"),
    [
        (BERT, "query", "word_embeddings"),
        pytest.param(T5, "q", "shared", marks=pytest.mark.thorough),
        pytest.param(T5, "q", "lm_head", marks=pytest.mark.thorough),
        pytest.param(BART, "q_proj", "lm_head", marks=pytest.mark.thorough),
    ],
)
def test_a_merge_that_ends_one_tie_loses_no_other_tied_tensor(tmp_path, name, target, copied):
    base = build(name)
    plain = with_peft.make(base, tmp_path, target_modules=[target], modules_to_save=[copied])
    adapters.merge(adapters.load(base, tmp_path)).save_pretrained(tmp_path / "merged")
    loaded = type(base).from_pretrained(tmp_path / "merged").to(bm.device())
    assert_close(logits(loaded), logits(plain), rtol=1e-5, atol=1e-5)


def test_peft_reads_the_tokens_of_an_encoder_and_a_decoder(tmp_path):
    options = {"target_modules": ["q"], "trainable_token_indices": {"embed_tokens": TOKENS}}
    plain = with_peft.make(base := build(T5), tmp_path, **options)
    adapters.save(adapters.load(copy.deepcopy(base), tmp_path), tmp_path / "ours")
    assert_close(logits(with_peft.load(base, tmp_path / "ours")), logits(plain))
    both = dict.fromkeys(["embed_tokens", "lm_head"], TOKENS)
    with pytest.warns(UserWarning, match="PEFT will skip the tokens of.*lm_head"):
        adapters.save(adapters.add_lora(base, "q", trainable_token_indices=both), tmp_path)


def assert_train_alike(model, expected):
    ids = torch.tensor([[*TOKENS, 3, model.config.eos_token_id]], device=bm.device())
    found = []
    for each in (model, expected):
        found.append([before := each(input_ids=ids).logits])
        before.square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
        found[-1].append(each(input_ids=ids).logits)
    assert_close(*found)


@pytest.mark.thorough
def test_tokens_beside_a_copy_of_their_tied_weight_leave_that_weight_frozen(tmp_path):
    """PEFT copies BART's unused `shared` in place of the head, and loads that copy untied."""
    options = {"modules_to_save": ["lm_head"], "ensure_weight_tying": True, "bias": "all"}
    options |= {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": TOKENS}}
    with_peft.make(base := build(BART), tmp_path, **options)
    expected = with_peft.load(base, tmp_path)
    assert_train_alike(adapters.load(base, tmp_path), expected)


@pytest.mark.thorough
def test_tokens_of_a_model_whose_ties_peft_overlooks_mean_the_same_to_both(tmp_path):
    base = with_peft.stirred(transformers.BartForSequenceClassification, build(BART).config)
    plain = with_peft.make(
        base, tmp_path, target_modules=["q_proj"], trainable_token_indices=TOKENS
    )
    assert_train_alike(adapters.load(copy.deepcopy(base), tmp_path), plain)

    ours = adapters.add_lora(copy.deepcopy(base), "q_proj", trainable_token_indices=TOKENS)
    ours.model.shared.trainable_tokens_delta.data += torch.arange(8, device=bm.device())
    adapters.save(ours, tmp_path / "ours")
    ids = torch.tensor([[*TOKENS, base.config.eos_token_id]], device=bm.device())
    assert not ours(ids).logits.allclose(base(ids).logits)
    assert_close(with_peft.load(base, tmp_path / "ours")(input_ids=ids).logits, ours(ids).logits)
    assert_train_alike(adapters.load(base, tmp_path / "ours"), ours)


def test_equal_copies_of_a_tied_weight_leave_it_tied_as_in_released_checkpoints(tmp_path):
    with_peft.make(llama(), tmp_path, **CASES["untied"])
    tensors = with_peft.read(tmp_path)
    head, embedding = (f"base_model.model.{n}.weight" for n in ("lm_head", "model.embed_tokens"))
    tensors[head] = tensors[embedding].clone()
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    model = adapters.load(llama(), tmp_path)
    assert_same_logits(model, with_peft.load(llama(), tmp_path))
    released = adapted.add_lora(llama(), LINEARS, also_train="embed_tokens")
    found, expected = (
        {name: p.requires_grad for name, p in each.named_parameters()} for each in (model, released)
    )
    assert found == expected
