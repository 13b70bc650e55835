"""Of several named adapters, a resumed run trains the one that was active."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.parallel import parallelize
from tests.support.habits import on_layouts

X = torch.arange(15.0).view(3, 5).sin()


def adapted(*names):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    for name in names:
        adapters.add_lora(model, "linear", r=2, adapter_name=name)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter)
    return model


def step(model, optimizer):
    model(X.to(bm.device())).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@on_layouts("dp", "tp")
@pytest.mark.thorough
def test_a_sharded_run_goes_on_with_its_adapter(tmp_path, layout):
    def start(model):
        return model, bm.optimizer(model, torch.optim.SGD, lr=0.1, momentum=0.9)

    def sharded():
        inputs = X.to(bm.device())
        return parallelize(adapted("a", "b").to(bm.device()), example_inputs=inputs, **layout)

    plain = adapters.set_adapter(adapted("a", "b").to(bm.device()), "b")
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    step(plain, optimizer)
    step(plain, optimizer)
    step(*(first := start(adapters.set_adapter(sharded(), "b"))))
    checkpoint.save(tmp_path, *first)
    checkpoint.load(tmp_path, *(resumed := start(sharded())))
    step(*resumed)
    assert_close(bm.full_state_dict(resumed[0]), plain.cpu().state_dict())


def test_each_layer_gets_the_adapter_that_it_had(tmp_path):
    saved, loaded = adapted("a", "b"), adapted("a", "b")
    adapters.set_adapter(saved[2], "b")
    assert not loaded(X).allclose(saved(X))
    checkpoint.save(tmp_path, saved)
    checkpoint.load(tmp_path, loaded)
    assert_close(loaded(X), saved(X))


def test_a_model_with_a_further_adapter_keeps_its_own_choice(tmp_path):
    checkpoint.save(tmp_path, adapters.set_adapter(adapted("a", "b"), "b"))
    model = adapters.set_adapter(adapted("a", "b", "new"), "new")
    before = model(X)
    checkpoint.load(tmp_path, model, strict=False)
    assert_close(model(X), before)


def test_a_further_layer_follows_the_saved_ones(tmp_path):
    checkpoint.save(tmp_path, adapters.set_adapter(adapted("a", "b")[:2], "b"))
    model = adapted("a", "b")
    checkpoint.load(tmp_path, model, strict=False)
    assert_close(model(X), adapters.set_adapter(adapted("a", "b"), "b")(X))
