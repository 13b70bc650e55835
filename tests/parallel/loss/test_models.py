"""The losses that transformers' models compute themselves, under `loss_parallel`."""

import copy

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from tests.support import models, zoo
from tests.support.habits import assert_steps_alike, on_layouts, sharded
from tests.support.logits import never_gathered
from tests.support.oracle import assert_same_gradients, assert_same_state
from tests.support.ranks import on_cpu_ranks


def labelled_loss(model, ids, _):
    labels = ids.masked_fill(ids < 3, -100)
    labels[0] = -100
    return model(input_ids=ids, labels=labels).loss


def shifted_sum(model, ids, _):
    shifted = {"shift_labels": ids.roll(-2, 1), "num_items_in_batch": torch.tensor(77)}
    return model(input_ids=ids, labels=ids, **shifted).loss


@on_layouts("tp", {"tp": 2, "cp": 2}, {"tp": 2, "dp": 2})
def test_a_decoder_trains_and_generates_as_in_one_process(layout):
    plain, ids = models.transformer("llama"), models.batch(0)
    model = sharded(plain, loss_parallel=True, **layout)
    with never_gathered():
        assert_steps_alike(model, plain, labelled_loss, steps=1)
        assert_steps_alike(model, plain, shifted_sum, steps=1)
        with torch.no_grad():
            assert_close(labelled_loss(model, ids, 0), labelled_loss(plain, ids, 0))
    assert_close(*(each(input_ids=ids, labels=ids).logits for each in (model, plain)))
    # With the logits of the whole prompt, those of the first step are lazy.
    for options in ({}, {"num_beams": 2, "logits_to_keep": 0}):
        assert_close(*(each.generate(ids, max_new_tokens=2, **options) for each in (model, plain)))
    restored = bm.convert(copy.deepcopy(model), to="hf")
    assert type(restored(ids).logits) is torch.Tensor
    assert_same_state(restored, plain)


OVERRIDES = {
    "gemma2": {"final_logit_softcapping": 0.3},
    "cohere": {"logit_scale": 0.4},
    "granite": {"logits_scaling": 3.0},
    "bart": {},
    "t5": {"decoder_start_token_id": 0},
    "bert": {},
}


@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.thorough] * (n != "gemma2")) for n in OVERRIDES]
)
def test_caps_scales_and_biases_after_the_head_need_no_full_logits(name):
    entry = (zoo.ZOO | zoo.OTHERS)[name]
    plain, ids = zoo.build(entry, **OVERRIDES[name]), zoo.inputs_for(entry)["input_ids"]
    if name == "bart":
        plain.final_logits_bias.normal_()
    model = sharded(plain, tp=2, loss_parallel=True)
    with never_gathered():
        losses = [each(input_ids=ids, labels=ids).loss for each in (model, plain)]
        assert_close(*losses)
        torch.autograd.backward(losses)
    assert_same_gradients(model, plain, rtol=1e-3, atol=1e-5)


@pytest.mark.thorough
@on_layouts("tp", {"tp": 2, "dp": 2})
def test_a_lora_of_peft_on_the_head_needs_no_full_logits(layout):
    import peft

    config = peft.LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(models.transformer("llama"), config)
    model = sharded(plain, loss_parallel=True, **layout)
    with never_gathered():
        assert_steps_alike(model, plain, labelled_loss)


@pytest.mark.thorough
@on_cpu_ranks("hf", 2)
def test_a_compiled_model_trains_alike():
    plain = models.transformer("llama")
    model = sharded(plain, tp=2, loss_parallel=True)
    model.compile(backend="aot_eager")
    with never_gathered():
        assert_steps_alike(model, plain, labelled_loss)
        assert_steps_alike(model, plain)
