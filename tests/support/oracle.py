"""Comparing a model on a backend with the plain model in one process."""

import zlib

import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.model import traversal
from tests.support.models import batch, mine, net_loss
from tests.support.placements import local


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


def assert_same_gradients(model, plain, **tolerance):
    """Each rank's own gradient is that of the plain model, in all the boxes that it holds.

    The library names the boxes. They are true if the plain weight has this rank's values in them.
    """
    for name, parameter in model.named_parameters():
        expected = plain.get_parameter(name).grad
        assert (parameter.grad is None) == (expected is None), name
        if expected is None:
            continue
        piece = traversal.get_ref(model, name).piece()
        boxes = (*piece.parts, *piece._copies)
        assert sum(view.numel() for _, view in boxes) == parameter.numel(), name
        for box, view in boxes:
            assert_close(view, plain.get_parameter(name).detach()[box.index])
            offset = view.storage_offset() - parameter.storage_offset()
            offset += parameter.grad.storage_offset()  # Autograd may keep a view as the gradient.
            found = parameter.grad.as_strided(view.shape, view.stride(), offset)
            assert_close(found, expected[box.index], msg=lambda m, n=name: f"{n}: {m}", **tolerance)


def replica_share(tp):
    """Return what gives this rank's replica its share of a batch."""
    return lambda rows: rows.chunk(bm.world_size() // tp)[bm.rank() // tp]


def assert_layouts_are_true(model, plain):
    """All ranks give one layout, and each stores the plain model's values of its boxes in it."""
    said = []
    for name, expected in plain.named_parameters():
        ref = traversal.get_ref(model, name)
        if type(plain.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D":
            expected = expected.t()
        layout = bm.layout_of(ref.layer, ref.name)
        boxes = [expected.detach()[box.index].flatten() for box in layout.of_rank(bm.rank())]
        stored = local(ref.raw).detach().flatten()
        claimed = torch.cat([stored.new_empty(0), *boxes])
        assert_close(stored.sort().values, claimed.sort().values, msg=name)
        said.append(repr(layout))
    checksum = zlib.crc32(repr(said).encode())
    assert bm.average(torch.tensor(checksum, dtype=torch.float64)).round() == checksum
