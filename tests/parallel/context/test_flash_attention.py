"""A model of transformers keeps its attention's meaning when the implementation is switched."""

from itertools import accumulate
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel.context.attention.masks import LazyMask
from tests.support import models, zoo
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks
from tests.support.sequences import ids_of, split

LENGTHS = [5, 3, 9]


def with_flash(plain, **options):
    """The split model. No flash kernel runs on a CPU, so `plain` keeps its own attention."""
    original, plain.config._attn_implementation = (
        plain.config._attn_implementation,
        "flash_attention_2",
    )
    model = split(plain, **options)
    plain.config._attn_implementation = original
    return model


def positions(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None].to(bm.device())


def bounds(lengths):
    ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=bm.device())
    longest = dict.fromkeys(("max_length_q", "max_length_k"), max(lengths))
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, **longest}


def each_alone(plain, ids, lengths):
    return torch.cat([plain(part).logits for part in ids.view(1, -1).split(lengths, 1)], 1)


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("attention", ["ring", "ulysses"])
@pytest.mark.parametrize("window", [None, 4])
def test_packed_documents_get_their_own_logits_and_gradients(attention, window):
    plain, ids = zoo.build(zoo.OTHERS["mistral"], sliding_window=window), ids_of(1)
    model, packed = with_flash(plain, attention=attention), {"position_ids": positions(LENGTHS)}
    # Rotary positions are relative, so the last has no need to restart them.
    for inputs in (packed, packed | bounds(LENGTHS), bounds(LENGTHS)):
        with patch.object(LazyMask, "materialize", side_effect=AssertionError):
            found, expected = model(ids, **inputs).logits, each_alone(plain, ids, LENGTHS)
        assert_close(found, expected)
        for logits in (found, expected):
            logits.square().mean().backward()
    assert_same_gradients(model, plain, rtol=1e-4, atol=1e-5)


@on_ranks("hf", 2)
def test_documents_are_kept_apart_in_several_rows_and_in_calls_that_are_not_sharded():
    plain = models.transformer("llama")
    model = with_flash(plain)
    for ids, lengths, inputs in (
        (ids_of(2), [*LENGTHS, 10, 7], bounds([*LENGTHS, 10, 7])),
        (ids_of(1), LENGTHS, {"position_ids": positions(LENGTHS), "use_cache": True}),
        (ids_of(1, 3), [1, 2], {"position_ids": positions([1, 2])}),
    ):
        found = model(ids, **inputs).logits.flatten(0, 1)
        assert_close(found, each_alone(plain, ids, lengths)[0])


@on_ranks("hf", 2)
def test_padding_windows_and_generate_mean_what_they_do_under_flash_attention():
    plain, ids = zoo.build(zoo.OTHERS["mistral"], sliding_window=4), ids_of(2)
    model, mask = with_flash(plain), torch.ones_like(ids)
    mask[0, :5] = 0
    found, expected = (each(ids, attention_mask=mask).logits[mask > 0] for each in (model, plain))
    assert_close(found, expected)
    options = {"attention_mask": mask, "max_new_tokens": 3, "pad_token_id": 0}
    assert torch.equal(*(each.generate(ids, **options) for each in (model, plain)))
    assert bm.convert(model, to="hf").config._attn_implementation == "flash_attention_2"


@on_ranks("hf", 2)
def test_documents_that_flash_attention_would_not_keep_apart_are_refused():
    model = with_flash(models.transformer("llama"))
    for ids, inputs, cause in (
        (ids_of(2), {"position_ids": positions(LENGTHS)}, "attend to each other"),
        (ids_of(1), bounds(LENGTHS) | {"max_length_q": None}, "attend to each other"),
        (ids_of(1), bounds([5, 3]), "must rise from 0 to 17"),
    ):
        with pytest.raises(NotImplementedError, match=f"LlamaAttention.*{cause}"):
            model(ids, **inputs)


@on_ranks("hf", 2)
def test_left_padding_under_eager_attention_keeps_its_logits_and_gradients():
    plain, ids = models.transformer("llama"), ids_of(2)
    plain.set_attn_implementation("eager")
    model, mask = split(plain), torch.ones_like(ids)
    mask[0, :5] = 0
    found, expected = (each(ids, attention_mask=mask).logits for each in (model, plain))
    assert_close(found, expected)
    for logits in (found, expected):
        logits.square().mean().backward()
    assert_same_gradients(model, plain, rtol=1e-4, atol=1e-5)


@on_ranks("hf", 2)
def test_an_attention_of_the_users_own_is_not_switched():
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def sharper(module, query, *args, **kwargs):
        return sdpa_attention_forward(module, 30 * query, *args, **kwargs)

    AttentionInterface.register("sharper", sharper)
    plain, ids = models.transformer("llama"), ids_of(2)
    plain.set_attn_implementation("sharper")
    assert_close(split(plain)(ids).logits, plain(ids).logits)
