"""Every causal language model of the two lists at cp=2: it is exact, or it is refused."""

import warnings
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel.context import hooks
from tests.support import zoo
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks
from tests.support.sequences import split

DECODERS = {
    name: entry
    for name, entry in (zoo.ZOO | zoo.OTHERS).items()
    if entry["auto_class"] == "AutoModelForCausalLM"
}
REFUSED = {
    "deepseek_v4": r"in DeepseekV4Compressor\.forward.*mixes the positions",
    "jetmoe": r"in JetMoeTopKGating\.forward.*mixes the positions",
    "xlnet": "has no cp_plan",
}


def test_all_but_a_few_run():
    assert REFUSED.keys() <= DECODERS.keys()
    assert (len(DECODERS), len(DECODERS) - len(REFUSED)) == (121, 118)


def assert_is_sharded(model, ids):
    stop = patch.object(hooks, "shard_tensor", side_effect=InterruptedError)
    with stop, pytest.raises(InterruptedError):
        model(input_ids=ids)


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
    assert_is_sharded(model, ids)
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
