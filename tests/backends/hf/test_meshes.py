"""torch takes equal meshes for one, even where they were sliced from different roots."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import backendmap as bm
from tests.support.habits import sgd, sharded
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_ranks


@on_ranks("hf", 4)
def test_a_users_equal_mesh_does_not_make_tensor_parallel_ranks_pass_for_replicas():
    theirs = init_device_mesh(bm.device().type, (2, 2), mesh_dim_names=("dp", "other"))["dp"]
    fully_shard(nn.Linear(17, 23).to(bm.device()), mesh=theirs)  # The shape of our first shards.
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(17, 46), nn.Tanh(), nn.Linear(46, 17)).to(bm.device())
    model, x = sharded(plain, tp=2, dp=2), torch.randn(4, 17).to(bm.device())
    model(x.chunk(2)[bm.parallel_dims(model).rank("dp")]).square().mean().backward()
    plain(x).square().mean().backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    assert_close(bm.clip_grad_norm_(model, 0.1), expected)
    for optimizer in sgd(model, plain):
        optimizer.step()
    assert_same_state(model, plain)
