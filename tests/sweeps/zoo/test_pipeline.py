"""Every model of the two lists at pp=2, in two micro-batches."""

import copy
import warnings

import pytest
import torch

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support import zoo
from tests.support.pipelines import assert_same_grads
from tests.support.ranks import on_ranks

MODELS = zoo.ZOO | zoo.OTHERS


def labelled(entry):
    """Two rows, of which the first is padded and has fewer labels."""
    inputs = zoo.inputs_for(entry)
    if "pixel_values" in inputs:
        return inputs | {"labels": torch.tensor([0, 1], device=bm.device())}
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, -3:] = 0
    labels = inputs.get("decoder_input_ids", inputs["input_ids"]).clone()
    labels[0, :2] = labels[0, -3:] = -100
    return inputs | {"attention_mask": mask, "labels": labels}


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_are_those_of_one_process(name):
    warnings.simplefilter("ignore")
    plain, batch = zoo.build(MODELS[name]), labelled(MODELS[name])
    model = parallelize(copy.deepcopy(plain), pp=2)
    held = sum(param.numel() for param in model.parameters())
    assert 0 < held < sum(param.numel() for param in plain.parameters())
    expected = plain(**batch).loss
    expected.backward()
    torch.testing.assert_close(bm.forward_backward(model, batch, microbatches=2), expected.detach())
    gradients = [p.grad for p in plain.parameters() if p.grad is not None and p.numel()]
    largest = max(gradient.abs().max().item() for gradient in gradients)
    assert_same_grads(model, plain, rtol=1e-3, atol=1e-5 * largest)
