"""Comparing a model on a backend with the plain model in one process."""

import zlib

import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.model import tree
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


def assert_same_gradients(model, plain, **tolerance):
    """Each rank's own gradient is that of the plain model, in all the boxes that it holds."""
    for name, parameter in model.named_parameters():
        expected = plain.get_parameter(name).grad
        assert (parameter.grad is None) == (expected is None), name
        if expected is None:
            continue
        piece = tree.slot_at(model, name).piece()
        for box, view in (*piece.parts, *piece._copies):
            found = parameter.grad.as_strided(view.shape, view.stride(), view.storage_offset())
            assert_close(found, expected[box.index], msg=lambda m, n=name: f"{n}: {m}", **tolerance)


def replica_share(tp):
    """Return what gives this rank's replica its share of a batch."""
    return lambda rows: rows.chunk(bm.world_size() // tp)[bm.rank() // tp]


def assert_layouts_are_true(model):
    """What each rank says of all ranks' boxes is what those ranks hold."""
    said = []
    for slot in tree.parameters(model):
        piece = slot.piece()
        held = sorted(
            box.shard_offsets + box.shard_sizes for box, _ in (*piece.parts, *piece._copies)
        )
        if piece.boxes is not None:
            boxes = {
                r: sorted(b.shard_offsets + b.shard_sizes for b in own)
                for r, own in piece.boxes().items()
            }
            assert boxes[bm.rank()] == held, slot.path
            said.append(sorted(boxes.items()))
    checksum = zlib.crc32(repr(said).encode())
    assert bm.average(torch.tensor(checksum, dtype=torch.float64)).round() == checksum
