"""A model whose adapter is disabled computes what the base model does."""

import copy

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from tests.support import adapted, models
from tests.support.habits import on_layouts
from tests.support.planning import parallelize


def add_both(model):
    return adapted.add_lora(adapters.add_bitfit(model), ["linear", "embedding"])


def assert_disables(model, base):
    """The loss of DPO has a call of the base model between a forward and a backward pass."""
    frozen = copy.deepcopy(base)

    def loss(each, ids):
        logits = each(ids).logits
        with torch.no_grad():
            reference = frozen(ids).logits
            if each is model:
                with adapters.disable_adapter(model):
                    assert_close(model(ids).logits, reference)
        return (logits - reference).square().mean()

    dims = bm.parallel_dims(model)
    adapted.assert_trains_alike(
        model, base, loss, lambda rows: rows.chunk(dims.size("dp"))[dims.rank("dp")]
    )


def add_lora(model):
    return adapted.add_lora(model, ["linear", "embedding"])


@on_layouts({"tp": 2, "dp": 2})
def test_a_lora_is_disabled_between_a_forward_and_a_backward_pass(layout):
    base = models.transformer("llama")
    assert_disables(add_lora(parallelize(copy.deepcopy(base), **layout)), base)


@pytest.mark.thorough
@on_layouts("tp", "cp", "dp")
@pytest.mark.parametrize("add", [add_lora, adapters.add_bitfit])
def test_an_adapter_from_before_the_sharding_is_disabled(layout, add):
    base = models.transformer("llama")
    assert_disables(parallelize(add(copy.deepcopy(base)), **layout), base)


def test_the_context_nests_and_ends_with_an_error():
    base, ids = models.transformer("llama"), models.batch(0)
    model = adapted.stirred(add_both(copy.deepcopy(base)))
    before = model(ids).logits
    with pytest.raises(KeyError), adapters.disable_adapter(model):  # noqa: PT012
        with adapters.disable_adapter(model):
            pass
        assert model(ids).logits.equal(base(ids).logits)
        raise KeyError
    assert model(ids).logits.equal(before)
    assert not before.allclose(base(ids).logits)


def test_an_adapter_that_trains_weights_of_the_base_is_refused():
    model = adapted.add_lora(models.net(), also_train="norm")
    with pytest.raises(NotImplementedError, match=r"norm\.weight"), adapters.disable_adapter(model):
        pass
    with pytest.raises(ValueError, match="no adapter"), adapters.disable_adapter(models.net()):
        pass
