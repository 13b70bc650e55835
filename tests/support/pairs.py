"""A split model beside the plain one."""

import copy

import torch
import torch.distributed as dist

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support.oracle import assert_same_state


def pair(plain, tp=None, **options):
    tp = tp or bm.world_size()
    return parallelize(copy.deepcopy(plain), tp=tp, dp=bm.world_size() // tp, **options), plain


def of_all(tensor):
    found = [torch.empty_like(tensor) for _ in range(bm.world_size())]
    dist.all_gather(found, tensor.detach().contiguous())
    return found


def same_batch(rows):
    return rows


def assert_replicas_generate_alike(plain, tp):
    """The first replica ends its sequence at once, and the others go on."""
    model = pair(plain, tp)[0]
    replica = bm.rank() // tp
    ids = torch.arange(5, 12, device=bm.device())[None] + replica
    options = {"max_new_tokens": 5, "pad_token_id": 0, "eos_token_id": None}
    if replica == 0:
        options["eos_token_id"] = int(plain.generate(ids, **options)[0, -5])
    for way in ({}, {"num_beams": 2}):
        assert torch.equal(*(each.generate(ids, **options, **way) for each in (model, plain)))
    for each in (model, plain):
        each(ids, labels=ids).loss.backward()
    assert_same_state(model, plain)
