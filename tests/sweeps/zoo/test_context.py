"""Every causal language model of the two lists at cp=2: it is exact, or it is refused."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from tests.support import zoo
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks
from tests.support.sequences import split

DECODERS = {
    name: entry
    for name, entry in (zoo.ZOO | zoo.OTHERS).items()
    if entry["auto_class"] == "AutoModelForCausalLM"
}
CAUSES = {
    "has no attention by scaled_dot_product_attention": """
        bloom deepseek_v4 flint gemma2 gpt_oss granite_swa granitemoe_swa hy_v4 mimo_v2_flash mpt
        trocr vaultgemma xglm
    """,
    "is a convolution": "falcon_h1 inkling_text lara_mini lfm3 nemotron_h olmo_hybrid",
    "has no cp_plan": "ctrl gpt_neox_japanese openai-gpt xlnet",
    "cannot run": "axk2 deepseek_v32 dots3_note_text glm_moe_dsa jetmoe minimax",
}
REFUSED = {name: cause for cause, names in CAUSES.items() for name in names.split()}


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", DECODERS)
def test_logits_loss_and_gradients_are_those_of_one_process(name):
    warnings.simplefilter("ignore")
    plain, ids = zoo.build(DECODERS[name]), zoo.inputs_for(DECODERS[name])["input_ids"]
    if name in REFUSED:
        with pytest.raises((ValueError, NotImplementedError), match=REFUSED[name]):
            split(plain)(input_ids=ids)
        return
    model, mask = split(plain), torch.ones_like(ids)
    mask[0, :3] = mask[1, -2:] = 0
    expected = plain(input_ids=ids).logits
    within = {"rtol": 1e-4, "atol": 1e-4 * expected.abs().mean().item()}
    assert_close(model(input_ids=ids).logits, expected, **within)
    losses = [each(input_ids=ids, attention_mask=mask, labels=ids).loss for each in (model, plain)]
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    gradients = [p.grad for p in plain.parameters() if p.grad is not None and p.numel()]
    largest = max(gradient.abs().max().item() for gradient in gradients)
    assert_same_gradients(model, plain, rtol=1e-3, atol=1e-5 * largest)
    assert bm.average(losses[0]) == losses[0]
