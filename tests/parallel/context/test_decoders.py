"""Models of transformers on real processes, with no plan given."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import parallelize
from backendmap.parallel.context import seq_collectives
from backendmap.parallel.context.attention.masks import LazyMask
from tests.support import models, zoo
from tests.support.oracle import assert_same_gradients
from tests.support.pairs import of_all
from tests.support.ranks import on_ranks
from tests.support.sequences import assert_llama_trains_alike, ids_of, split, splitting


def assert_same_loss(model, plain, **inputs):
    found, expected = (each(**inputs).loss for each in (model, plain))
    assert_close(found, expected)
    for loss in (found, expected):
        loss.backward()
    assert_same_gradients(model, plain, rtol=1e-4, atol=1e-5)


def padded():
    mask = torch.ones_like(ids := ids_of(2))
    mask[0, :5] = mask[1, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@on_ranks("hf", 2, 3)
def test_a_llama_trains_as_in_one_process():
    assert_llama_trains_alike()


@on_ranks("hf", 4)
@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (1, 2), (2, 2), (1, 1)])
def test_the_three_kinds_of_parallelism_compose(tp, dp):
    assert_llama_trains_alike(tp, dp)


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["gpt2", "opt", "gpt_neox", "mistral", "qwen3_moe", "deepseek_v3"])
def test_positions_masks_and_labels_are_right_at_the_edges(name):
    plain = zoo.build((zoo.ZOO | zoo.OTHERS)[name], sliding_window=4 if name == "mistral" else None)
    model, ids = split(plain), ids_of(2)
    assert_close(model(ids).logits, plain(ids).logits)
    assert_same_loss(model, plain, **padded())
    assert_same_loss(model, plain, input_ids=ids, labels=ids, num_items_in_batch=7)


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("attention", ["ring", "ulysses"])
def test_packed_sequences_do_not_see_each_other_and_no_mask_is_materialized(attention):
    plain, ids = models.transformer("llama"), ids_of(2)
    positions = torch.cat([torch.arange(length) for length in (3, 9, 5)])[None].to(bm.device())
    packed = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    model = split(plain, attention=attention)
    with patch.object(LazyMask, "materialize", side_effect=AssertionError):
        assert_same_loss(model, plain, **packed, labels=ids)
        assert_close(model(**packed).logits[:, 3:12], plain(ids[:, 3:12]).logits)
    # With the cache that transformers makes by default, it does not look for packing.
    assert_same_loss(model, plain, input_ids=ids, position_ids=positions, labels=ids)


@on_ranks("hf", 2, 3)
def test_a_rank_whose_tokens_have_no_label_gives_the_same_loss():
    plain, ids = models.transformer("llama"), ids_of(2)
    model = split(plain)
    # Each of these is the one label of one rank.
    for position in (1, 8):
        labels = torch.full_like(ids, -100)
        labels[0, position] = 3
        assert_same_loss(model, plain, input_ids=ids, labels=labels)


@on_ranks("hf", 2)
def test_with_labels_the_logits_stay_sharded_and_refuse_to_pass_for_full():
    plain, ids = models.transformer("llama"), ids_of(2)
    model = split(plain)
    with patch.object(seq_collectives, "gather_sequence", side_effect=AssertionError):
        out = model(ids, labels=ids)
    assert out.logits.shape == (2, 9 - bm.rank(), 53)
    assert out.past_key_values is None
    assert model(ids, labels=ids, return_dict=False)[1].shape == out.logits.shape
    for use in (
        lambda x: x[:, -1],
        lambda x: x[:, 10:],
        torch.mean,
        lambda x: x.argmax(-1).tolist(),
    ):
        with pytest.raises(NotImplementedError, match="only this rank's tokens"):
            use(out.logits)
    assert out.logits.as_subclass(torch.Tensor).sum().isfinite()


@on_ranks("hf", 2)
def test_other_outputs_and_the_inner_model_are_gathered():
    plain = zoo.build(zoo.ZOO["mixtral"], router_aux_loss_coef=0.5)
    model, ids = split(plain), ids_of(2)
    assert_same_loss(model, plain, **padded(), output_router_logits=True)
    for run in (
        lambda each: each(ids, output_hidden_states=True).hidden_states,
        lambda each: each(ids, logits_to_keep=2).logits,
        lambda each: each.model(ids).last_hidden_state,
        lambda each: each(ids[:, :3]).logits,
    ):
        with torch.inference_mode():
            assert_close(run(model), run(plain))


@on_ranks("hf", 2)
def test_a_call_with_a_cache_and_so_generate_run_unsharded():
    plain, ids = models.transformer("llama"), ids_of(2)
    model = split(plain)
    for options in ({}, {"use_cache": False}):
        found = (each.generate(ids, max_new_tokens=3, **options) for each in (model, plain))
        assert torch.equal(*found)
    cache = model(ids[:, :-1], use_cache=True).past_key_values
    assert_close(model(ids[:, -1:], past_key_values=cache).logits, plain(ids).logits[:, -1:])


@on_ranks("hf", 2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_attention_and_the_dropout(reentrant):
    plain = models.transformer("gpt2").train()
    model, repeating = split(plain), split(plain)
    repeating.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, repeating):
        torch.manual_seed(1)
        (loss := each(**padded()).loss).backward()
        assert torch.equal(*of_all(loss))
    assert_same_gradients(repeating, model)


@on_ranks("hf", 2)
def test_eager_attention_is_switched_until_the_model_is_converted_back():
    plain, ids = models.transformer("llama"), ids_of(2)
    plain.set_attn_implementation("eager")
    model = split(plain)
    assert_same_loss(model, plain, input_ids=ids, labels=ids)
    assert_close(copy.deepcopy(model)(ids).logits, plain(ids).logits)
    model = bm.convert(model, to="hf")
    assert model.config._attn_implementation == "eager"
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert_close(model(ids[bm.rank(), None]).logits, plain(ids[bm.rank(), None]).logits)


@on_ranks("hf", 2)
def test_a_model_whose_layers_are_not_known_is_refused_unchanged():
    model = zoo.build(zoo.OTHERS["xlnet"])
    with pytest.raises(ValueError, match="has no cp_plan"):
        parallelize(model, cp=2)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@on_ranks("hf", 2)
def test_a_plan_may_split_the_models_own_inputs_and_a_wrapper_needs_none():
    plain, inputs = zoo.build(zoo.OTHERS["mistral"], sliding_window=12), padded()
    positions = torch.arange(17, device=bm.device())[None]
    for plan in ({}, {"attention_mask": 1}):
        model = split(plain, splitting(input_ids=1, position_ids=1, **plan))
        assert_same_loss(model, plain, **inputs, position_ids=positions)
        assert_same_loss(model, plain, **inputs, position_ids=positions, use_cache=True)
        plain.zero_grad()
    assert_close(model(**inputs).loss, plain(**inputs).loss)

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = plain

        def forward(self, ids):
            # The second length is the local length of the first, and the third call is not sharded.
            runs = (self.inner(x, attention_mask=x > 9).logits for x in (ids, ids[:, :9]))
            made = [logits[:, :-1].sum(1) for logits in runs]
            cache = self.inner(ids, use_cache=True).past_key_values
            return [*made, self.inner(ids[:, :1], past_key_values=cache).logits]

    assert_close(split(Wrapper())(inputs["input_ids"]), Wrapper()(inputs["input_ids"]))


@on_ranks("hf", 2)
def test_ranks_with_different_batches_are_told_so():
    model = split(models.transformer("llama"))
    with pytest.raises(ValueError, match=r'different inputs.*rank\("dp"\)'):
        model(ids_of(2)[:, bm.rank() :])
    assert model(ids_of(2)).logits.shape == (2, 17, 53)


@on_ranks("hf", 2)
def test_the_mask_function_of_transformers_is_its_own_again_after_each_call():
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask, sdpa_mask

    model = split(models.transformer("llama"))
    model(**padded())
    assert ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is sdpa_mask
    assert ALL_MASK_ATTENTION_FUNCTIONS["eager"] is eager_mask
    with pytest.raises(ValueError, match="exactly one of"):
        model(input_ids=None)
    assert ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is sdpa_mask
