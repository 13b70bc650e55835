"""Every language model of the two lists at tp=2 with `loss_parallel`, on its own loss."""

import copy
import warnings

import pytest
from torch.testing import assert_close

from backendmap.parallel import parallelize
from tests.support import zoo
from tests.support.logits import never_gathered
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks

LANGUAGE_MODELS = {
    name: entry
    for name, entry in (zoo.ZOO | zoo.OTHERS).items()
    if entry["auto_class"].endswith("LM")
}
# The first multiplies by its head's weight itself, and the head of the second is no plain linear.
BUILT_IN_FULL = {"mobilebert", "dory"}


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_loss_logits_and_gradients_are_those_of_one_process(name):
    warnings.simplefilter("ignore")
    plain, inputs = zoo.build(LANGUAGE_MODELS[name]), zoo.inputs_for(LANGUAGE_MODELS[name])
    model = parallelize(copy.deepcopy(plain), tp=2, example_inputs=inputs, loss_parallel=True)
    ids = inputs.get("decoder_input_ids", inputs["input_ids"])
    expected = plain(**inputs, labels=(labels := ids.masked_fill(ids < 50, -100)))
    with never_gathered():
        found = model(**inputs, labels=labels)
        found.loss.backward()
    expected.loss.backward()
    assert_close(found.loss, expected.loss)
    assert (type(found.logits).__name__ == "LazyLogits") != (name in BUILT_IN_FULL)
    tolerance = 1e-4 * expected.logits.abs().mean().item()
    assert_close(found.logits, expected.logits, rtol=1e-4, atol=tolerance)
    gradients = [p.grad for p in plain.parameters() if p.grad is not None and p.numel()]
    largest = max(gradient.abs().max().item() for gradient in gradients)
    assert_same_gradients(model, plain, rtol=1e-3, atol=1e-5 * largest)
