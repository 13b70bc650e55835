"""Attention that is not torch's own: hand-written, or with a soft cap, sinks or ALiBi."""

import warnings
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap._compat import versions
from backendmap.parallel import verify
from backendmap.parallel.context.attention.masks import LazyMask
from backendmap.parallel.context.attention.scores import LazyScores
from tests.parallel.context import test_flash_attention as flash
from tests.parallel.context.test_attention import QKV, check, mask_of, qkv
from tests.parallel.context.test_decoders import assert_same_loss, padded
from tests.support import zoo
from tests.support.oracle import assert_descends_alike, assert_same_gradients, replica_share
from tests.support.ranks import on_ranks
from tests.support.sequences import Call, ids_of, long_loss, split, values

thorough = partial(pytest.param, marks=pytest.mark.thorough)
OPTIONS = {
    # transformers 5.16 would choose sdpa, which leaves the cap out.
    "gemma2": {"attn_logit_softcapping": 0.05, "sliding_window": 4, "attn_implementation": "eager"},
    "gpt_oss": {"sliding_window": 4, "router_aux_loss_coef": 0.5},
    "deepseek_v32": {"index_topk": 5},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def build(name, **options):
    return zoo.build((zoo.ZOO | zoo.OTHERS)[name], **OPTIONS.get(name, {}) | options)


@contextmanager
def without_pairs():
    """Fail if a mask is made for all tokens, or scores for this rank's."""
    with (
        patch.object(LazyMask, "materialize", side_effect=AssertionError),
        patch.object(LazyMask, "read_rows", side_effect=AssertionError),
        patch.object(LazyScores, "materialize", side_effect=AssertionError),
    ):
        yield


def by_hand(q, k, v, mask, p=0.0):
    scores = q @ k.mT / 2
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return F.dropout(scores.softmax(-1), p) @ v


@on_ranks("hf", 2, 3)
def test_hand_written_attention_keeps_no_scores():
    with without_pairs():
        for kind in ("window", "additive", "very negative"):
            check(*qkv(6, 6), function=by_hand, mask=mask_of(kind))


def changed_through_a_view(q, k, v, mask):
    scores = q @ k.mT
    earlier = scores.softmax(-1)
    scores.view(12, 19, 19)[..., 0] *= 3
    return (earlier + scores.softmax(-1)) @ v


def with_a_hook(q, k, v, mask):
    weights = (q @ k.mT).softmax(-1)
    if weights.requires_grad:
        weights.register_hook(lambda gradient: 3 * gradient)
    return weights @ v


@on_ranks("hf", 2)
def test_any_other_use_of_the_scores_is_exact_too():
    for function in (
        changed_through_a_view,
        with_a_hook,
        lambda q, k, v, mask: ((q @ k.mT).masked_fill(~mask, -1e9).softmax(-1) * 2) @ v,
        lambda q, k, v, mask: (
            (w := by_hand(q, k, v, mask.double())) * (q @ k.mT).amax(-1, True) + w
        ),
        lambda q, k, v, mask: (2 * (q @ k.mT + mask.double())).softmax(-1),
    ):
        check(*qkv(6, 6), function=function, mask=mask_of("left padding"))


@on_ranks("hf", 2)
def test_scores_that_would_lose_their_gradient_or_their_dropout_raise():
    def twice(q, k, v):
        weights = F.dropout((q @ k.mT).softmax(-1))
        return weights @ v + weights @ k

    def in_a_function(q, k, v):
        return checkpoint(torch.matmul, (q @ k.mT).softmax(-1), v, use_reentrant=True)

    for function, cause in ((twice, "twice after dropout"), (in_a_function, "custom Function")):
        with pytest.raises(NotImplementedError, match=cause):
            split(Call(function, 4), QKV)(*qkv(6, 6))


@on_ranks("hf", 2)
def test_hand_written_dropout_drops_its_fraction():
    eye = torch.eye(40, dtype=torch.float64, device=bm.device()).repeat(1, 2, 1, 1)
    weights = split(Call(partial(by_hand, p=0.25)), QKV)(0 * eye, 0 * eye, eye, 0 * values(40))
    assert_close(weights, (weights > 0).double() / 40 / 0.75)
    assert 0.7 < (weights > 0).double().mean() < 0.8


@on_ranks("hf", 2)
@pytest.mark.parametrize("attention", ["ring", thorough("ulysses")])
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "bloom"])
def test_a_soft_cap_sinks_and_alibi_need_no_matrix_of_pairs(name, attention):
    plain, ids, inputs = build(name), ids_of(2), padded()
    model = split(plain, attention=attention)
    with without_pairs():
        assert_close(model(ids).logits, plain(ids).logits)
        # With the labels of the padding too, whose rows see no key.
        assert_same_loss(model, plain, **inputs | {"labels": ids})
        assert_same_loss(model, plain, input_ids=ids, labels=ids)
    if name == "gemma2":
        uncapped = build(name, attn_logit_softcapping=None)
        assert not torch.allclose(uncapped(ids).logits, plain(ids).logits, atol=0.01)


@on_ranks("hf", 2)
@pytest.mark.thorough
def test_a_mask_that_fills_the_scores_needs_no_matrix_of_pairs():
    plain, inputs = build("mpt"), padded()
    model, inputs["attention_mask"][0] = split(plain), 1
    with without_pairs():
        assert_same_loss(model, plain, **inputs)


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["gpt_oss", thorough("mixtral")])
def test_the_routers_balancing_loss_has_its_value_and_gradients(name):
    plain = build(name)
    model = split(plain)
    for inputs in ({"input_ids": ids_of(2)}, padded()):
        losses = [each(**inputs, output_router_logits=True).aux_loss for each in (model, plain)]
        assert_close(*losses)
        for loss in losses:
            loss.backward()
        assert_same_gradients(model, plain, rtol=1e-4, atol=1e-6)


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["gemma2", thorough("gpt_oss")])
def test_packed_documents_generate_and_flash_attention_keep_the_cap_and_the_sinks(name):
    plain, ids = build(name), ids_of(1)
    packed = {"position_ids": flash.positions(flash.LENGTHS), "use_cache": False}
    alone = flash.each_alone(plain, ids, flash.LENGTHS)
    # In an older transformers, gpt-oss itself parts documents only under flash attention.
    is_unparted = name == "gpt_oss" and versions.release(version("transformers")) < (5, 27)
    eager = plain(ids, **packed).logits if is_unparted else alone
    for model, expected in ((split(plain), eager), (flash.with_flash(plain), alone)):
        with without_pairs():
            assert_close(model(ids, **packed).logits, expected)
        caches = [each(ids[:, :-1], use_cache=True).past_key_values for each in (model, plain)]
        pairs = zip((model, plain), caches, strict=True)
        assert_close(*(each(ids[:, -1:], past_key_values=cache).logits for each, cache in pairs))


@on_ranks("hf", 2)
def test_an_eager_function_that_means_something_else_is_run_as_it_is():
    from transformers.models.gemma2 import modeling_gemma2

    from backendmap.integrations.transformers import eager_attention

    original, plain, ids = modeling_gemma2.eager_attention_forward, build("gemma2"), ids_of(2)

    def doubled(*args, softcap, **kwargs):
        return original(*args, softcap=2 * softcap, **kwargs)

    with patch.object(modeling_gemma2, "eager_attention_forward", doubled):
        assert eager_attention.find_eager_function(modeling_gemma2.Gemma2Attention) is doubled
        assert_same_loss(split(plain), plain, input_ids=ids, labels=ids)


@on_ranks("hf", 2)
@pytest.mark.thorough
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "bloom"])
def test_activation_checkpointing_repeats_the_dropout(name, reentrant):
    plain = build(name, attention_dropout=0.3).train()
    model, repeating = split(plain), split(plain)
    repeating.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, repeating):
        torch.manual_seed(1)
        with without_pairs():
            (loss := each(**padded()).loss).backward()
    assert_same_gradients(repeating, model)
    assert loss != plain.eval()(**padded()).loss


def assert_trains(name, tp=1, dp=1, **options):
    plain = build(name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = split(plain, tp=tp, dp=dp, **options)
    share = replica_share(bm.world_size() // dp)
    assert_descends_alike(model, plain, partial(long_loss, padded=True), share=share)
    for each in (model, plain):
        each.train().gradient_checkpointing_enable()
    assert_descends_alike(model, plain, partial(long_loss, padded=False), share=share)


@on_ranks("hf", 4)
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt_oss", {"tp": 2}),
        ("gpt_oss", {"dp": 2}),
        ("gpt_oss", {"attention": "hybrid"}),
        ("gemma2", {"tp": 2, "sequence_parallel": True}),
        ("bloom", {"tp": 2}),
        ("bloom", {"dp": 2}),
        ("minimax", {"dp": 2}),
    ],
    ids=str,
)
def test_they_train_beside_other_parallelism(name, layout):
    assert_trains(name, **layout)


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["lfm2", thorough("deepseek_v32")])
def test_convolutions_and_chosen_keys_train(name):
    assert_trains(name)


@on_ranks("hf", 2)
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "bloom", "mpt", "lfm2"])
def test_under_autocast_they_are_as_close_to_the_truth_as_one_process(name):
    plain, inputs = build(name), padded() | {"labels": None}
    model, truth = split(plain), plain(**inputs).logits
    with torch.autocast(bm.device().type, torch.bfloat16):
        found, expected = (each(**inputs).logits for each in (model, plain))
    assert found.dtype == expected.dtype
    assert (found - truth).norm() < 2 * (expected - truth).norm()
    found.float().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gemma2", "bloom"])
def test_verify_accepts_them(name):
    assert verify(build(name), {"input_ids": ids_of(2)}, cp=2).ok


@on_ranks("hf", 2)
def test_a_recurrent_module_runs_on_all_tokens_with_a_warning():
    plain = build("minimax")
    with pytest.warns(UserWarning, match="MiniMaxLightningAttention.*all tokens"):
        model = split(plain)
    assert_same_loss(model, plain, **padded())
