"""Comparing a model on a backend with the plain model in one process."""

import torch
from torch.testing import assert_close

import backendmap as bm
from tests.support.models import batch, mine, net_loss


def assert_same_state(model, plain, **tolerance):
    state, expected = bm.full_state_dict(model), plain.state_dict()
    assert list(state) == list(expected)
    assert_close(state, dict(expected), check_device=False, **tolerance)


def assert_trains_alike(
    model, plain, loss=net_loss, cls=torch.optim.AdamW, clip=None, share=mine, **options
):
    """Take three steps: the model on its share of each batch, the plain one on all of it."""
    options = options or {"lr": 0.01, "weight_decay": 0.1}
    ours, theirs = bm.optimizer(model, cls, **options), cls(plain.parameters(), **options)
    for step in range(3):
        found, expected = loss(model, share(batch(step))), loss(plain, batch(step))
        assert_close(bm.average(found), expected.detach())
        found.backward()
        expected.backward()
        if clip is not None:
            norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), *clip)
            assert norm > clip[0]
            assert_close(bm.clip_grad_norm_(model, *clip), norm)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        assert_same_state(model, plain)


def assert_descends_alike(model, plain, loss=net_loss, **options):
    """Plain SGD, which unlike Adam shows a gradient of the wrong scale."""
    assert_trains_alike(model, plain, loss, torch.optim.SGD, lr=0.1, **options)
