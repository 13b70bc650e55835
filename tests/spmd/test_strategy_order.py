"""DTensor is patched while a global view or its backward pass runs, and at no other time."""

import pytest
import torch
from torch.distributed.tensor._decompositions import DecompShardingStrategy

import backendmap as bm
from tests.support.placements import world_mesh
from tests.support.ranks import on_ranks


def is_patched():
    return DecompShardingStrategy._get_candidate_placements.__module__.startswith("backendmap.")


def sharded():
    x = torch.arange(6.0, device=bm.device()).requires_grad_()
    return x, bm.redistribute_replica_to_shard(x, world_mesh(), 0)


@on_ranks("hf", 2)
@pytest.mark.parametrize("is_returned", [True, False])
def test_the_patch_covers_the_view_and_its_backward_pass_alone(is_returned):
    seen, kept = [], []

    def kernel(x):
        seen.append(is_patched())
        (y := x * 2).register_hook(lambda _: seen.append(is_patched()))
        kept.append(y.sin().sum())
        return kept[0]

    result = bm.call_global_view(kernel, sharded()[1])
    seen.append(is_patched())
    (result if is_returned else kept[0]).backward()
    assert [*seen, is_patched()] == [True, False, True, False]


@on_ranks("hf", 2)
def test_an_error_takes_the_patch_off():
    def fail(_):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        bm.call_global_view(fail, sharded()[1])
    assert not is_patched()
    x, shard = sharded()
    x.register_hook(fail)
    with pytest.raises(KeyError, match="mine"):
        bm.call_global_view(lambda x: x.sin().sum(), shard).backward()
    assert not is_patched()
