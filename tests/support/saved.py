"""Models that have trained, and the folders that they are saved in."""

import copy

import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from tests.support import models
from tests.support.oracle import assert_same_state


def with_adam(model, cls=torch.optim.AdamW, **options):
    return model, bm.optimizer(model, cls, **{"lr": 0.01, **options})


def take_steps(model, optimizer, steps, loss=models.net_loss, share=lambda rows: rows):
    for step in steps:
        loss(model, share(models.batch(step))).backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(build, steps, loss=models.net_loss, cls=torch.optim.AdamW):
    """Return the unsharded model and its optimizer, as one process trains them."""
    model = build()
    optimizer = cls(model.parameters(), lr=0.01)
    take_steps(model, optimizer, range(steps), loss)
    return model, optimizer


def scrambled(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape))
    return model


def assert_resumes(folder, build, shard, loss=models.net_loss, share=models.mine, **options):
    """Unsharded, sharded and unsharded again, two steps each, equal six steps in one process."""
    cls = options.pop("cls", torch.optim.AdamW)
    checkpoint.save(folder, *trained(build, 2, loss, cls))
    sharded = with_adam(shard(scrambled(build())), cls, lr=7.0)
    checkpoint.load(folder, *sharded)
    take_steps(*sharded, (2, 3), loss, share)
    checkpoint.save(folder, *sharded)
    unsharded = with_adam(scrambled(build()), cls, lr=7.0)
    checkpoint.load(folder, *unsharded)
    take_steps(*unsharded, (4, 5), loss)
    assert_same_state(unsharded[0], trained(build, 6, loss, cls)[0], **options)


def snapshot(model, optimizer=None):
    groups = optimizer and [dict(group, params=None) for group in optimizer.param_groups]
    state = optimizer and list(optimizer.state.values())
    return copy.deepcopy((bm.full_state_dict(model), repr(groups), repr(state)))


def assert_unchanged(before, model, optimizer=None):
    after = snapshot(model, optimizer)
    assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]


def data_files(folder):
    return sorted(folder.glob("*.safetensors"))


def on_first_rank(change):
    bm.average(0)
    if bm.rank() == 0:
        change()
    bm.average(0)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)
