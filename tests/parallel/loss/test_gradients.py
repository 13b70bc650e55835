"""The gradient of lazy logits themselves is right or refused, and what saves nothing warns."""

import warnings

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.parallel.loss.test_logits import Model, V, entropy, sharded
from tests.support import models
from tests.support.ranks import on_cpu_ranks


def in_chunks(logits, ids):
    return entropy(logits.chunk(2)[0], ids.chunk(2)[0])


def partly_gathered(logits, ids):
    return entropy(logits, ids) + logits.softmax(-1).square().mean()


@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize("use", [entropy, in_chunks, partly_gathered])
def test_the_gradient_of_the_logits_is_right_if_asked_for_first_and_else_refused(use):
    plain, ids = Model(), models.batch(0, V)
    model = sharded(plain, tp=2)

    def in_the_model(_, logits, labels):
        return use(view := logits[:, 1:], ids[:, 1:]), view

    def in_the_model_whole(_, logits, labels):
        return use(logits, ids), logits

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pairs = [(use(z := model(ids), ids), z), model(ids, in_the_model_whole)]
        pairs += [] if use is partly_gathered else [model(ids, in_the_model)]
    for loss, logits in pairs:
        with pytest.raises(NotImplementedError, match=r"grad\(\) would miss"):
            torch.autograd.grad(loss, logits, allow_unused=True)
        with pytest.raises(NotImplementedError, match=r"retain_grad\(\) would miss"):
            logits.retain_grad()
    found = []
    for each in (model, plain):
        (logits := each(ids)).retain_grad()
        found.append(torch.autograd.grad(use(logits, ids), logits))
    assert_close(*found)


class ReadsTheWeight(Model):
    def forward(self, ids):
        return functional.linear(self.mix(self.embed(ids)), self.head.weight, self.head.bias)


@on_cpu_ranks("hf", 2)
def test_a_model_that_goes_round_its_head_warns():
    plain, ids = ReadsTheWeight(), models.batch(0, V)
    with pytest.warns(UserWarning, match="without calling its head"):
        assert_close(sharded(plain, dp=2)(ids), plain(ids))
